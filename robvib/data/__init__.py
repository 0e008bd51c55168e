"""Named data sets and users' files, as images in [0, 1] with fixed splits."""

from pathlib import Path

from robvib.data.dataset import Dataset, Split
from robvib.data.image_directory import ImageDirectory
from robvib.data.labeled_directory import TABLE_SUFFIXES, open_image_directory, open_label_file
from robvib.data.npz import read_npz
from robvib.data.preprocessing import build_stretch_preprocessing, parse_preprocessing
from robvib.utils.errors import RobvibError
from robvib.utils.registry import DATASETS

__all__ = ["Dataset", "Split", "load_dataset"]


def load_dataset(
    source: str | Path | Dataset, image_shape: str | None = None, preprocess: str | None = None
) -> Dataset:
    """Load `source`: a registered name, an `.npz` file, an image directory or a label CSV file.

    Image files are stretched to `image_shape`, such as "3x32x32", or resized and cropped as
    `preprocess` names, such as "Res256Crop224". Without either, they keep their stored size.
    """
    data = open_data(source)
    if image_shape and preprocess:
        raise RobvibError("--image-shape and --preprocess both set the size; give one of them")
    if isinstance(data, ImageDirectory):
        preprocessing = parse_preprocessing(preprocess) if preprocess else None
        preprocessing = build_stretch_preprocessing(image_shape) if image_shape else preprocessing
        return data.build_dataset(preprocessing)
    if image_shape or preprocess:
        option = "--image-shape" if image_shape else "preprocess"
        raise RobvibError(f"{option} applies to image directories only")
    return data


def open_data(source: str | Path | Dataset) -> Dataset | ImageDirectory:
    """Open `source` without decoding it; an `ImageDirectory` still needs a preprocessing."""
    if isinstance(source, Dataset):
        return source
    if not isinstance(source, str | Path):
        raise RobvibError("a data set is a name, a path or a Dataset; save arrays to an .npz file")
    path = Path(source).expanduser()
    is_registered = isinstance(source, str) and source in DATASETS.locations
    if not is_registered and path.is_dir():
        return open_image_directory(path)
    if not is_registered and path.is_file():
        return open_label_file(path) if path.suffix.lower() in TABLE_SUFFIXES else read_npz(path)
    if not is_registered and (path.suffix or len(path.parts) > 1):
        raise RobvibError(f"no file or directory at {path}")
    return DATASETS.load(str(source))()
