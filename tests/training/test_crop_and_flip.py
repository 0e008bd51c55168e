"""The crop-and-flip augmentation, against an enumeration of its valid outputs."""

import torch

from robvib.training.augment import augment_batch


def test_augmentation_only_shifts_and_mirrors():
    torch.manual_seed(0)
    x = torch.rand(1, 3, 10, 12)
    padded = torch.nn.functional.pad(x[0], [4] * 4)
    crops = [padded[:, i : i + 10, j : j + 12] for i in range(9) for j in range(9)]
    valid_images = torch.stack(crops + [crop.flip(2) for crop in crops])
    actual = augment_batch(x.expand(200, -1, -1, -1), "crop_flip")
    matches = (actual[:, None] == valid_images).flatten(2).all(2)
    assert matches.any(1).all() and matches.any(0).sum() > 90
