"""A small PGD-trained net, with full AutoAttack's result on each of its test images.

Run this file to train it and attack it again, which takes some minutes.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import robvib

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples/robust-net"
IMAGE_COUNT = 200
EPSILONS = {"Linf": 0.3, "L2": 1.5}


def build_untrained_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, 10)),
    )


def load_robust_net():
    net = build_untrained_net()
    net.load_state_dict(load_file(SAMPLE_DIRECTORY / "weights.safetensors"))
    return net.eval()


def load_autoattack_survivors(norm):
    outcomes = json.loads((SAMPLE_DIRECTORY / "autoattack.json").read_text())
    return torch.tensor([digit == "1" for digit in outcomes[norm]])


class SmallPGDAT(robvib.PGDAT):
    def build(self):
        return build_untrained_net()


if __name__ == "__main__":
    from pyautoattack import AutoAttack

    data = robvib.load_dataset("mnist5k")
    settings = {"epochs": 100, "steps": 10, "step_size": 0.06, "lr": 0.003, "augment": "shift"}
    save_file(
        SmallPGDAT(**settings).fit(data).module.state_dict(),
        SAMPLE_DIRECTORY / "weights.safetensors",
    )
    test, outcomes = data.test[:IMAGE_COUNT], {}
    for norm, eps in EPSILONS.items():
        attack = AutoAttack(load_robust_net(), norm=norm, eps=eps, seed=0)
        _, predicted = attack.run_standard_evaluation(test.x, test.y, batch_size=IMAGE_COUNT)
        outcomes[norm] = "".join(map(str, (predicted == test.y).int().tolist()))
    (SAMPLE_DIRECTORY / "autoattack.json").write_text(json.dumps(outcomes, indent=2) + "\n")
