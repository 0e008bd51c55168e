"""Images in class directories, alone or inside `test/`, `train/` and `holdout/`."""

import copy
import re
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import ExifTags

from robvib.data import listing
from robvib.data.arrays import check_size, to_labels
from robvib.data.custom import SPLITS, TEST_FALLBACKS
from robvib.data.dataset import Dataset, Split
from robvib.data.files import ImageFiles
from robvib.data.image_file import convert_to_8_bits, has_high_bit_depth, is_grayscale, open_image
from robvib.data.listing import decode_file_name, list_subdirectories
from robvib.data.named import THREAT_DEFAULTS
from robvib.data.preprocessing import Preprocessing, build_stretch_preprocessing, to_channels_first
from robvib.data.sources import SourceFiles
from robvib.data.wordnet import are_wordnet_ids
from robvib.utils.errors import RobvibError
from robvib.utils.files import hash_values
from robvib.utils.progress import track_progress

# An empty directory of such a name is no placeholder for a class.
OUTPUT_DIRECTORY_NAME = re.compile(
    r"(results?|out|outputs?|logs?|runs|checkpoints?|cache|te?mp|(new|untitled) folder)[\W\d_]*",
    re.IGNORECASE,
)
# What the brightest 12-bit value becomes when it is read as a 16-bit one.
WHITE_OF_12_BITS = 16
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
DEFAULT_SHAPE = (3, 224, 224)


class MixedSizesError(RobvibError):
    """The images cannot be used as they are stored."""


class LayoutError(RobvibError):
    """The directory does not consist of class directories."""


class ImageDirectory:
    """The files and their classes. They become a `Dataset` once a preprocessing is chosen."""

    apply_exif_orientation = True
    _empty_classes = frozenset[str]()

    def __init__(self, root: Path) -> None:
        self.name, self.root = decode_file_name(root.resolve().name), root
        self._split_directories = self.find_split_directories(root)
        self._labels_by_split = {"test": _list_images(self._split_directories["test"])}
        names, empty_names = {}, {}
        for split, directory in self._split_directories.items():
            names[split], empty_names[split] = _list_classes(directory)
        populated = set(chain(*names.values()))
        # An empty class directory still has an index.
        self._empty_classes = frozenset(
            name for name in chain(*empty_names.values()) if _is_placeholder(name, populated)
        )
        known = populated | self._empty_classes
        self._number_classes({split: names[split] | empty_names[split] & known for split in names})

    def _number_classes(self, names: dict[str, set[str]]) -> None:
        """`names` has the class names of each split."""
        test_names = set(self.get_labels("test").values())
        if "train" in names and (extra := sorted(test_names - names["train"])):
            raise RobvibError(f"{self.name} has test classes that train/ lacks: {', '.join(extra)}")
        all_names = list(chain(*names.values()))
        indices, self.classes = to_labels({"the class directories": all_names})
        self._class_indices = dict(zip(all_names, indices["the class directories"], strict=True))
        if len(self.classes) < 2:
            raise LayoutError(f"{self.name} has only one class")

    def drop_empty_classes(self) -> ImageDirectory:
        """A copy without the classes that have no image in any split; itself if there are none."""
        names = self._class_indices.keys() - self._empty_classes
        if not self._empty_classes or len(names) < 2:
            return self
        reduced = copy.copy(self)
        reduced._empty_classes = frozenset()
        reduced._number_classes({"test": names})
        return reduced

    def build_dataset(self, preprocessing: Preprocessing | None = None) -> Dataset:
        read_split = partial(self._read_split, preprocessing or self._stored_preprocessing)
        return Dataset(
            self.name,
            len(self.classes),
            read_split("test"),
            partial(read_split, "train") if "train" in self._split_directories else None,
            read_split("holdout") if "holdout" in self._split_directories else None,
            threat_defaults=THREAT_DEFAULTS["imagenet"] if are_wordnet_ids(self.classes) else None,
            class_names=self.classes if isinstance(self.classes[0], str) else None,
            preprocessing=preprocessing,
        )

    def get_stored_preprocessing(self, channel_count: int) -> Preprocessing | None:
        """Decodes at the stored size to at most `channel_count` channels; None is the default."""
        stored_channel_count, height, width = self._stored_preprocessing.shape
        if stored_channel_count <= channel_count:
            return None
        return build_stretch_preprocessing(f"{channel_count}x{height}x{width}")

    def fits_within(self, shape: tuple[int, ...]) -> bool:
        """Whether the test images have one size, which is no larger than `shape`."""
        files = list(self.get_labels("test"))
        height, width = _read_size(files[0])
        return height <= shape[1] and width <= shape[2] and _have_one_size(files)

    def find_split_directories(self, root: Path) -> dict[str, Path]:
        subdirectories = {entry.name.lower(): entry for entry in list_subdirectories(root)}
        if test_names := [name for name in ("test", *TEST_FALLBACKS) if name in subdirectories]:
            by_split = subdirectories | {"test": subdirectories[test_names[0]]}
            return {split: by_split[split] for split in ("test", *SPLITS) if split in by_split}
        # "train" may also be a class, beside "car" and "boat".
        is_train_split = "train" in subdirectories and list_subdirectories(subdirectories["train"])
        if not subdirectories or is_train_split:
            raise LayoutError(
                f"{root} has no test/ directory, nor val/, with a subdirectory for each class"
            )
        return {"test": root}

    def compute_order(self, split: str, files: list[Path], labels: np.ndarray) -> np.ndarray:
        return Split.of(np.empty(0), labels).ids

    def get_labels(self, split: str) -> dict[Path, str]:
        """Each image of the split, and the name of its class."""
        if split not in self._labels_by_split:
            self._labels_by_split[split] = _list_images(self._split_directories[split])
        return self._labels_by_split[split]

    def _read_split(self, preprocessing: Preprocessing, split: str) -> Split:
        files, names = list(self.get_labels(split)), self.get_labels(split).values()
        _refuse_12_bits(files)
        labels = np.array([self._class_indices[name] for name in names], np.int64)
        order = self.compute_order(split, files, labels)
        sources = SourceFiles(files, self.root)
        images = ImageFiles(
            sources, order, preprocessing, apply_exif_orientation=self.apply_exif_orientation
        )
        return Split(images, labels, order, sources)

    @cached_property
    def _stored_preprocessing(self) -> Preprocessing:
        files = (file for split in self._split_directories for file in self.get_labels(split))
        return Preprocessing("as stored", _infer_common_shape(files), to_channels_first)


def compute_test_set_id(dataset: Dataset, test: Split, is_size_independent: bool) -> str:
    """Equal for the same files and labels. Only under Linf is eps independent of the image size."""
    images = test.source_pixels
    if not isinstance(images, ImageFiles):
        return test.fingerprint
    # The default shape is omitted, so that runs in all norms share a leaderboard.
    omits_shape = is_size_independent or dataset.preprocessing is None
    if not omits_shape and test.shape == DEFAULT_SHAPE:
        omits_shape = not _have_one_size([images.files[index] for index in test.ids])
    classes = dataset.labels
    labels = [classes[index] for index in test.y.tolist()]
    return hash_values(images.hash_files(test.ids), labels, None if omits_shape else test.shape)


def _list_classes(split_directory: Path) -> tuple[set[str], set[str]]:
    """The names of the subdirectories that hold images, and of those that are empty."""
    populated, empty = set[str](), set[str]()
    for directory in list_subdirectories(split_directory):
        if listing.contains_images(directory):
            populated.add(decode_file_name(directory.name))
        elif not listing.list_entries(directory):
            empty.add(decode_file_name(directory.name))
    return populated, empty


def _is_placeholder(name: str, class_names: set[str]) -> bool:
    """Whether an empty directory stands for a further class beside `class_names`."""
    if name in class_names or OUTPUT_DIRECTORY_NAME.fullmatch(name):
        return False
    if all(map(str.isdecimal, class_names)):
        return name.isdecimal()
    return are_wordnet_ids([name]) or not are_wordnet_ids(list(class_names))


def _list_images(directory: Path) -> dict[Path, str]:
    """Each image and the name of its class."""
    files = listing.iterate_image_files(directory)
    relative_paths = {file: file.relative_to(directory).parts for file in files}
    if unlabeled := [file for file, components in relative_paths.items() if len(components) == 1]:
        raise LayoutError(f"{unlabeled[0]} is in no class directory")
    if not relative_paths:
        raise LayoutError(f"{directory} has no images in class directories")
    return {file: decode_file_name(components[0]) for file, components in relative_paths.items()}


def _read_size(file: Path) -> tuple[int, int]:
    """Height and width, after the EXIF orientation is applied."""
    with open_image(file) as image:
        # Pillow gives a TIFF's size with the orientation applied.
        orientation = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        return image.size if orientation in TRANSPOSED_ORIENTATIONS else (image.height, image.width)


def _have_one_size(files: list[Path]) -> bool:
    first = _read_size(files[0])
    return all(_read_size(file) == first for file in files)


def _infer_common_shape(files: Iterator[Path]) -> tuple[int, ...]:
    first = next(files)
    size, color_files, has_grayscale_files = _read_size(first), [], False
    for file in track_progress(chain([first], files), "reading image sizes", "file"):
        if (other_size := _read_size(file)) != size:
            raise MixedSizesError(
                f"{file} is {other_size[0]} x {other_size[1]}, unlike {first}; crop them all, "
                "as with --preprocess Res256Crop224, or stretch them, as with "
                f"--image-shape 3x{size[0]}x{size[1]}"
            )
        with open_image(file) as image:
            has_grayscale_files |= is_grayscale(image)
            color_files += [] if is_grayscale(image) else [file]
    check_size(*size, f"{first} (--preprocess or --image-shape would shrink it)")
    # A grayscale data set keeps one channel if a few of its files were saved in a color mode.
    return (1 if has_grayscale_files and not any(map(_has_color, color_files)) else 3, *size)


def _has_color(file: Path) -> bool:
    with open_image(file) as image:
        return bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).any())


def _refuse_12_bits(files: list[Path]) -> None:
    for file in files:
        with open_image(file) as image:
            if not has_high_bit_depth(image):
                return
            if np.asarray(convert_to_8_bits(image, file).convert("RGB")).max() > WHITE_OF_12_BITS:
                return
    raise RobvibError(
        f"{files[0]} and the 16-bit images beside it use 12 bits at most, so their white level "
        "is unknown; scale them so that white is 65,535"
    )
