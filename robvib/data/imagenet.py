"""The user's own copy of ImageNet and ImageNet-C, in RobustBench's order."""

from pathlib import Path

import numpy as np

from robvib.data.dataset import Split
from robvib.data.files import ImageFiles
from robvib.data.image_directory import ImageDirectory
from robvib.data.preprocessing import Preprocessing, to_channels_first
from robvib.data.sources import SourceFiles
from robvib.utils.errors import RobvibError
from robvib.utils.extras import find_robustbench_distribution
from robvib.utils.files import get_data_directory

CORRUPTED_SHAPE = (3, 224, 224)


def list_robustbench_images() -> list[str]:
    """Each as `<WordNet id>/<file name>`."""
    package = find_robustbench_distribution("the images of imagenet, in RobustBench's order,")
    listing = package.locate_file("robustbench/helper_files/imagenet_test_image_ids.txt")
    return listing.read_text().split()


class ImageNet(ImageDirectory):
    """Your own copy of ImageNet's validation set, with RobustBench's 5,000 images first."""

    # RobustBench ignores it too.
    apply_exif_orientation = False

    def __init__(self) -> None:
        root = get_data_directory() / "imagenet"
        if not (root / "val").is_dir():
            raise RobvibError(
                f"ImageNet cannot be downloaded; put your copy at {root}/val/<WordNet id>/, or "
                "point ROBVIB_DATA at a directory that has imagenet/val"
            )
        super().__init__(root)
        self.name = "imagenet"

    def find_split_directories(self, root: Path) -> dict[str, Path]:
        """ImageNet's own test/ has no labels."""
        directories = {"test": root / "val", "train": root / "train"}
        return {split: directory for split, directory in directories.items() if directory.is_dir()}

    def compute_order(self, split: str, files: list[Path], labels: np.ndarray) -> np.ndarray:
        shuffled = super().compute_order(split, files, labels)
        if split != "test":
            return shuffled
        indices = {f"{file.parent.name}/{file.name}": index for index, file in enumerate(files)}
        expected = list_robustbench_images()
        if missing := [name for name in expected if name not in indices]:
            raise RobvibError(
                f"imagenet/val lacks {len(missing):,} of RobustBench's images, such as "
                f"{missing[0]}; to use a part of ImageNet, give its path as --dataset"
            )
        first = np.array([indices[name] for name in expected])
        return np.r_[first, shuffled[~np.isin(shuffled, first)]]


class ImageNetC:
    """The corrupted copies of the test images, which are not resized again."""

    def __init__(self) -> None:
        self.directory = get_data_directory() / "ImageNet-C"
        if not self.directory.is_dir():
            raise RobvibError(
                f"put ImageNet-C at {self.directory}/<corruption>/<severity>/<WordNet id>/, or ask "
                "for generated corruptions with --set corruption.generated=true"
            )

    def load_split(self, test: Split, corruption: str, severity: int) -> Split:
        originals, directory = test.source_pixels, self.directory / corruption / str(severity)
        assert isinstance(originals, ImageFiles)
        files = [directory.joinpath(*originals.files[index].parts[-2:]) for index in test.ids]
        if missing := next((file for file in files if not file.is_file()), None):
            raise RobvibError(f"ImageNet-C lacks {missing}")
        if test.shape != CORRUPTED_SHAPE:
            raise RobvibError(
                f"ImageNet-C has 224 x 224 pixels and is not resized, but the model is given "
                f"{test.shape[1]} x {test.shape[2]}; use --preprocess Res256Crop224"
            )
        indices = np.arange(len(files))
        preprocessing = Preprocessing("", test.shape, to_channels_first)
        # Decoded copies of all 75 sets would take 56 GB.
        sources = SourceFiles(files, directory)
        images = ImageFiles(
            sources, indices, preprocessing, apply_exif_orientation=False, use_cache=False
        )
        return Split(images, test.y.numpy(), indices)
