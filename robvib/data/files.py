"""Image files that act as one array. Only what is read gets decoded, in parallel and once."""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np
import PIL
import torch
from PIL import Image

from robvib.data.arrays import Allocate
from robvib.data.custom import load_or_decode
from robvib.data.image_file import convert_to_8_bits, open_image
from robvib.data.preprocessing import Preprocessing
from robvib.data.sources import SourceFiles
from robvib.utils.errors import RobvibError
from robvib.utils.files import hash_values

# Images are stored in blocks of this many values: 16 images of 3 x 224 x 224.
BLOCK_VALUES = 16 * 3 * 224 * 224
# Pillow's mode for each channel count.
IMAGE_MODES = {1: "L", 3: "RGB"}


class ImageFiles:
    """Indexes `sources`. Files that are adjacent in `order` are decoded and cached together."""

    def __init__(
        self,
        sources: SourceFiles,
        order: np.ndarray,
        preprocessing: Preprocessing,
        *,
        apply_exif_orientation: bool = True,
        use_cache: bool = True,
    ) -> None:
        if (channel_count := preprocessing.shape[0]) not in IMAGE_MODES:
            raise RobvibError(
                f"the model takes {channel_count} channels, but image files are decoded to 1 or 3; "
                "save the images in an .npz file"
            )
        self.sources, self.files, self.preprocessing = sources, sources.paths, preprocessing
        self.shape = (len(self.files), *preprocessing.shape)
        self._order, self._positions = order, order.argsort()
        self._apply_exif_orientation, self._use_cache = apply_exif_orientation, use_cache
        self._block_size = max(1, BLOCK_VALUES // prod(preprocessing.shape))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, indices: Any) -> np.ndarray:
        if np.ndim(indices) == 0:
            return self[np.array([indices])][0]
        if not self._use_cache:
            return self._decode_images(indices, np.empty)
        images = np.empty((len(indices), *self.shape[1:]), np.uint8)
        blocks, offsets = np.divmod(self._positions[indices], self._block_size)
        for block in np.unique(blocks):
            images[blocks == block] = self._load_block(block)[offsets[blocks == block]]
        return images

    def hash_files(self, indices: np.ndarray) -> str:
        """A hash of the content of the files at `indices`."""
        return hash_values(self.sources.list_hashes(indices))

    def _load_block(self, block_index: int) -> Any:
        indices = self._order[block_index * self._block_size :][: self._block_size]
        config = self.preprocessing.key, self.shape[1:], self._apply_exif_orientation
        key = [[*config, PIL.__version__], self.hash_files(indices)]
        return load_or_decode(key, lambda allocate: self._decode_images(indices, allocate))

    def _decode_images(self, indices: np.ndarray, allocate: Allocate) -> np.ndarray:
        images = allocate((len(indices), *self.shape[1:]), np.uint8)
        # Pillow releases the interpreter's lock while it decodes and resizes.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for position, image in enumerate(pool.map(self._read_image, indices)):
                images[position] = image
        return images

    def _read_image(self, index: int) -> np.ndarray:
        image = decode_image(self.files[index], self.shape[1], self._apply_exif_orientation)
        return np.asarray(self.preprocessing.apply(image))


def decode_image(file: Any, channel_count: int, apply_exif_orientation: bool = True) -> Image.Image:
    """Read `file`, a path or a binary stream, as an 8-bit image before any resize or crop."""
    with open_image(file) as original:
        image = convert_to_8_bits(original, file) if apply_exif_orientation else original
        return image.convert(IMAGE_MODES[channel_count])
