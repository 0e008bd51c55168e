"""A CSV file of image names and labels gives what class directories give, or names its fault."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robvib
from helpers.synthetic import build_linear_model, get_value, make_synthetic_data
from robvib import RobvibError

X, Y = make_synthetic_data(12)
NAMES = ["ant", "bee", "chèvre", "train"]
ROW = "{stem}.png,{name}"


def write_images(template, images=X, labels=Y):
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        path = Path(template.format(index=index, stem=f"img{index:02}", name=NAMES[label]))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0]).save(path)


def format_rows(template, labels=Y):
    return [
        template.format(
            index=index,
            stem=f"img{index:02}",
            name=NAMES[label],
            number=label,
            parity=index % 2,
            one_hot=",".join(map(str, np.eye(4)[label])),
        )
        for index, label in enumerate(labels)
    ]


def write_table(*lines, path="set/labels.csv", encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n", encoding)


def assert_pairs(split, images=X, labels=Y):
    def sort_pairs(pixels, numbers):
        return sorted(zip(map(np.ndarray.tobytes, pixels), numbers.tolist(), strict=True))

    assert sort_pairs(split.pixels.numpy(), split.y) == sort_pairs(images, labels)


@pytest.mark.parametrize("image_directory", ["set", "set/images", "set/images/{name}"])
def test_table_gives_the_results_of_class_directories(image_directory):
    write_images("classes/{name}/{stem}.png")
    write_images(image_directory + "/{stem}.png")
    write_table("filename,label", *reversed(format_rows(ROW)))
    sources = ["classes", "set", "set/labels.csv"]
    assert len({robvib.load_dataset(source).test.fingerprint for source in sources}) == 1
    results = [
        robvib.bench(build_linear_model(), source, attacks="none", out=f"out{index}")
        for index, source in enumerate(sources)
    ]
    assert len({each.data[0] for each in results}) == 1 and get_value(results[1], "clean") == 100


@pytest.mark.parametrize(
    "header, template",
    [
        ([], ROW),
        ([], "{name}\t{stem}"),
        ([], "{stem}.png {number}"),
        ([], "{index},{stem}.png,{name},camera"),
        (["sep=;", "Export, March 2026", ";", "Datei;Tierart"], "{stem}.png;{name}"),
        (["# file,label"], ROW),
        (["Title,Pets", " File Name , LABEL "], ' "{stem}.PNG" , {name} ,,\r\n,,'),
        (["note;label;path"], "a, b;{number},0;images/{stem}.png"),
        ([",label,size,image"], "{index},{number}.0,{parity},.\\images\\{stem}.png"),
        (["path|class"], "C:\\Users\\me\\photos\\{stem}.png|{number}.000000e+00"),
        ([], "{stem}.png,{number}E+00"),
        (["id,class_name,class_id"], "{stem},{name},{number}"),
        (["image,ant,bee,chèvre,train"], "{stem},{one_hot}"),
        (["file,label"], "{index}," + ROW),
        (["file,label"], f"{ROW}\n{ROW}\nfile,label"),
    ],
)
def test_table_formats_are_equivalent(header, template):
    write_images("set/images/{stem}.png")
    write_table(*header, *format_rows(template), "", "Total: 12")
    assert_pairs(robvib.load_dataset("set").test)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_encodings_are_equivalent(encoding):
    write_images(unicodedata.normalize("NFD", "set/é{stem}.png"))
    write_table(*format_rows("é" + ROW), encoding=encoding)
    dataset = robvib.load_dataset("set")
    assert dataset.labels == NAMES
    assert_pairs(dataset.test)


def test_numbered_files_are_told_from_index_and_label_columns():
    write_images("set/{index:03}.png")
    rows = [f"{index},{11 - index}.0,{Y[11 - index]}" for index in range(12)]
    write_table(",id,label", *rows)
    assert_pairs(robvib.load_dataset("set").test)
    write_table(*rows)
    with pytest.raises(RobvibError, match="columns 1 and 2 both name image files"):
        robvib.load_dataset("set")


@pytest.mark.parametrize(
    "image_path, table_path, header, template",
    [
        ("SPLIT/{stem}.png", "SPLIT.csv", "file,label", ROW),
        ("SPLIT_images/{stem}.png", "SPLITLabels.csv", "file,label", ROW),
        ("SPLIT/images/{stem}.png", "SPLIT/labels.csv", "file,label", ROW),
        ("SPLIT/{stem}.png", "labels.csv", "file,label", "SPLIT/" + ROW),
        ("SPLIT/{stem}.png", "labels.csv", "file,label,split", ROW + ",SPLIT"),
        ("images/SPLIT{stem}.png", "annotations/all.csv", "", "SPLIT,SPLIT" + ROW),
        ("images/SPLIT{stem}.png", "labels.csv", "file,label,is_train", "SPLIT" + ROW + ",FLAG"),
    ],
)
@pytest.mark.parametrize("test_name", ["test", "valid"])
def test_splits_are_kept_apart(image_path, table_path, header, template, test_name):
    train = make_synthetic_data(8, seed=1)
    tables = {}
    for split, (images, labels) in {"train": train, test_name: (X, Y)}.items():
        write_images("set/" + image_path.replace("SPLIT", split), images, labels)
        row = template.replace("SPLIT", split).replace("FLAG", str(split == "train"))
        tables.setdefault(table_path.replace("SPLIT", split), []).extend(format_rows(row, labels))
    for path, rows in tables.items():
        write_table(header, *rows, path=f"set/{path}")
    dataset = robvib.load_dataset("set")
    assert_pairs(dataset.test)
    assert_pairs(dataset.train, *train)


def test_sample_submission_does_not_label_the_test_images():
    write_images("set/train/{stem}.png")
    write_images("set/test/new{stem}.png")
    write_table("file,label", *format_rows(ROW))
    write_table("file,label", *format_rows("new{stem}.png,ant"), path="set/sample_submission.csv")
    with pytest.raises(RobvibError, match="labels for its train images, but for no test"):
        robvib.load_dataset("set")
    assert_pairs(robvib.load_dataset("set/labels.csv").test)


ROWS, STEM_ROWS = format_rows(ROW), format_rows("{stem},{name}")
NUMBER_ROWS = format_rows("{stem}.png,{number}")


@pytest.mark.parametrize(
    "lines, message",
    [
        (["gone.png,ant", *ROWS], "line 1: there is no image file 'gone.png'"),
        (["gone,ant", *STEM_ROWS], "line 1: there is no image file 'gone'"),
        (["id,label", *STEM_ROWS, "gone,ant"], "line 14: there is no image file 'gone'"),
        ([*ROWS[1:], "test/" + ROWS[0]], "no image file 'test/img00.png'"),
        (ROWS[:-2], r"no row in set/labels.csv for set/images/img10.png and 1 more"),
        ([*ROWS, "img00.png,zebra"], r"line 13: img00.png has the label 'zebra', but .* line 1"),
        (["img00.png,", *ROWS[1:]], "line 1: 'img00.png' has no label"),
        (["img00.png,N/A", *NUMBER_ROWS[1:]], "line 1: 'img00.png' has no label"),
        (["img00.png,2.5", *NUMBER_ROWS[1:]], "line 1: .* whole numbers from 0, got '2.5'"),
        (["img00.png,-1", *NUMBER_ROWS[1:]], "line 1: .* whole numbers from 0, got '-1'"),
        (["img00.png,about 2", *NUMBER_ROWS[1:]], "line 1: .* from 0, got 'about 2'"),
        (["img00.png,ant.", *ROWS[1:]], "differs only in case or punctuation"),
        (["img00.png,ANT", *ROWS[1:]], "differs only in case"),
        (["file,label", *ROWS[1:], "img00.png,ant, red"], "line 13: it has 3 cells under 2"),
        (["file,kind,sex", *format_rows(ROW + ",{parity}")], "any of the columns 'kind', 'sex'"),
        (["file,label,split", *format_rows(ROW + ",{parity}")], "line 2: the split must be"),
        (["file", *format_rows("{stem}.png")], "no column of labels"),
        (["file,label", "other.png,ant"], "labels.csv names none of the image files"),
        ([], "labels.csv names none of the image files"),
    ],
)
def test_faulty_table_gets_one_message(lines, message):
    write_images("set/images/{stem}.png")
    write_table(*lines)
    with pytest.raises(RobvibError, match=message):
        robvib.load_dataset("set")


def test_name_of_two_files_is_refused():
    write_images("set/images/{stem}.png")
    write_images("set/images/{stem}.bmp")
    write_table(*STEM_ROWS)
    with pytest.raises(RobvibError, match=r"'img00' may be .*img00.bmp or .*img00.png"):
        robvib.load_dataset("set")


def test_table_passed_as_dataset_selects_its_images():
    write_images("set/images/{stem}.png")
    write_table(*NUMBER_ROWS[:6])
    assert_pairs(robvib.load_dataset("set/labels.csv").test, X[:6], Y[:6])


def test_class_directories_apply_unless_a_label_table_contradicts_them():
    write_images("set/{name}/{stem}.png")
    write_table("file,camera", *format_rows("{stem}.png,{parity}"), path="set/metadata.csv")
    write_table(*NUMBER_ROWS)
    assert robvib.load_dataset("set").labels == NAMES
    write_table(*format_rows("{stem}.png,{index}"))
    with pytest.raises(RobvibError, match=r"give set/labels.csv as --dataset"):
        robvib.load_dataset("set")


def test_image_directories_of_one_data_set_are_no_classes():
    write_images("set/images_part_1/{stem}.png")
    Path("set/images_part_2").mkdir()
    Path("set/images_part_1/img00.png").rename("set/images_part_2/img00.png")
    write_table(*ROWS)
    assert_pairs(robvib.load_dataset("set").test)
