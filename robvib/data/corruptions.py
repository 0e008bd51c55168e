"""Corrupted test images: the official CIFAR-C files, or ones that a library generates."""

import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
lazy from imagecorruptions import corrupt
lazy from torchvision.datasets.utils import download_and_extract_archive

from robvib.data.arrays import Allocate
from robvib.data.custom import LazyMemmap, load_or_decode
from robvib.data.dataset import Split, to_uint8
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.extras import require_extra
from robvib.utils.files import create_lock, get_data_directory
from robvib.utils.progress import track_progress
from robvib.utils.seeding import fork_seeded_rng

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = (1, 2, 3, 4, 5)
# Hendrycks and Dietterich's archives: directory, URL and md5 sum.
ARCHIVES = {
    "cifar10": (
        "CIFAR-10-C",
        "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
        "56bf5dcef84df0e2308c6dcbcbbd8499",
    ),
    "cifar100": (
        "CIFAR-100-C",
        "https://zenodo.org/records/3555552/files/CIFAR-100-C.tar",
        "11f0ed0f1191edbf9fa23466ae6021d3",
    ),
}
GENERATOR = "imagecorruptions-imaug"
GENERATOR_MIN_SIDE = 32
GENERATION_HINT = "or ask for generated ones with --set corruption.generated=true"


def needs_download(dataset: str) -> bool:
    """Whether `OfficialCorruptions(dataset)` would download an archive."""
    return dataset in ARCHIVES and not (get_data_directory() / ARCHIVES[dataset][0]).is_dir()


class OfficialCorruptions:
    def __init__(self, dataset: str) -> None:
        if dataset not in ARCHIVES:
            raise RobvibError(
                f"{dataset} has no official corruptions; use cifar10, cifar100 or imagenet, "
                f"{GENERATION_HINT}"
            )
        name, url, md5 = ARCHIVES[dataset]
        directory = get_data_directory() / name
        if needs_download(dataset):
            _download_archive(directory, url, md5)
        self.labels = _load_array(directory / "labels.npy").astype(np.int64)
        self.files = {name: _load_array(directory / f"{name}.npy") for name in CORRUPTIONS}
        expected = (len(self.labels), 32, 32, 3)
        for name, images in self.files.items():
            if images.shape != expected or images.dtype != np.uint8 or len(images) % 5:
                raise RobvibError(
                    f"{directory / name}.npy holds {images.dtype} {images.shape}; expected uint8 "
                    f"{expected}, five severities of equal length"
                )

    def load_split(self, test: Split, corruption: str, severity: int) -> Split:
        image_count = len(self.labels) // len(SEVERITIES)
        indices = (severity - 1) * image_count + np.arange(min(image_count, len(test)))
        return Split(self.files[corruption].transpose(0, 3, 1, 2), self.labels, indices)


def _load_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise RobvibError(f"cannot read {path} ({format_error(error)}); unpack it again") from error


def _download_archive(directory: Path, url: str, md5: str) -> None:
    try:
        with create_lock(directory), TemporaryDirectory(dir=directory.parent) as download_directory:
            if not directory.is_dir():
                with redirect_stdout(sys.stderr):
                    download_and_extract_archive(url, download_directory, md5=md5)
                (Path(download_directory) / directory.name).rename(directory)
    except Exception as error:
        raise RobvibError(
            f"cannot get {directory.name} ({format_error(error)}); unpack {url} into "
            f"{directory.parent}, {GENERATION_HINT}"
        ) from error


class GeneratedCorruptions:
    def __init__(self) -> None:
        require_extra("corruptions", "imagecorruptions", "generated corruptions")
        self.version = version(GENERATOR)

    def load_split(self, test: Split, corruption: str, severity: int) -> Split:
        if test.shape[0] not in (1, 3):
            raise RobvibError(
                f"generated corruptions need grey or RGB images, got {test.shape[0]} channels"
            )

        def generate_images(allocate: Allocate) -> None:
            corrupted = allocate((len(test), *test.shape), np.uint8)
            images = (image for chunk in test.chunks() for image in to_uint8(chunk.pixels).numpy())
            label = f"generating {corruption}"
            with fork_seeded_rng(corruption, severity):
                for index, image in enumerate(track_progress(images, label, "image")):
                    corrupted[index] = _corrupt_image(image, corruption, severity)

        key = [self.version, test.fingerprint, corruption, severity]
        pixels = LazyMemmap(load_or_decode(key, generate_images))
        return Split(pixels, test.y.numpy(), np.arange(len(test)))


def _corrupt_image(image: np.ndarray, corruption: str, severity: int) -> np.ndarray:
    channels, height, width = image.shape
    top, left = (max(0, GENERATOR_MIN_SIDE + 1 - side) // 2 for side in (height, width))
    padded = np.pad(image.transpose(1, 2, 0), ((top, top), (left, left), (0, 0)), "edge")
    # These two ignore the global generator.
    needs_seed = corruption in ("impulse_noise", "glass_blur")
    options = {"seed": np.random.randint(2**31)} if needs_seed else {}
    corrupted = corrupt(padded, severity, corruption, **options)
    result = corrupted[top : top + height, left : left + width]
    return result.mean(2).round() if channels == 1 else result.transpose(2, 0, 1)
