"""Each row's weakest images, encoded for the page within a size limit."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.plots.examples import Example, ExampleRow, collect_examples
from robvib.utils.notation import format_distance

# Of all data URLs on a page. Past it, the remaining examples are listed without pictures.
MAX_PICTURE_BYTES = 2_000_000
# A picture with longer sides is compressed with loss, and a smaller one shows its pixels.
MAX_LOSSLESS_SIDE = 64
WEBP_QUALITY = 60


@dataclass(frozen=True)
class GalleryItem:
    example: Example
    distance_text: str
    # The data URLs of the image, the perturbation and the adversarial example, or none.
    urls: list[str]

    @property
    def is_lossless(self) -> bool:
        return self.example.clean is not None and _is_small(self.example.clean)


@dataclass(frozen=True)
class GalleryRow:
    name: str
    description: str
    items: list[GalleryItem]


def build_galleries(leaderboards: Sequence[Leaderboard]) -> list[list[GalleryRow]]:
    """One gallery for each of `leaderboards`."""
    galleries = [[_build_row(each, row) for row in collect_examples(each)] for each in leaderboards]
    items = [pair for gallery in galleries for row in gallery for pair in enumerate(row.items)]
    byte_count = 0
    # Every row gets pictures of its weakest image before any row gets those of its second.
    for _, item in sorted(items, key=lambda pair: pair[0]):
        pictures = item.example.clean, item.example.perturbation, item.example.adversarial
        urls = [_encode_picture(picture) for picture in pictures if picture is not None]
        byte_count += sum(map(len, urls))
        if byte_count > MAX_PICTURE_BYTES:
            break
        item.urls.extend(urls)
    return galleries


def _build_row(leaderboard: Leaderboard, row: ExampleRow) -> GalleryRow:
    denominator = leaderboard.get_denominator(row.norm)
    items = [GalleryItem(e, format_distance(e.distance, denominator), []) for e in row.examples]
    seed = f", seed {row.seed}" * (len(leaderboard.rows[row.name]) > 1)
    return GalleryRow(row.name, row.attack_description + seed, items)


def _is_small(picture: np.ndarray) -> bool:
    return max(picture.shape[:2]) <= MAX_LOSSLESS_SIDE


def _encode_picture(picture: np.ndarray) -> str:
    buffer, image_format = io.BytesIO(), "png" if _is_small(picture) else "webp"
    Image.fromarray(picture).save(buffer, image_format, quality=WEBP_QUALITY)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
