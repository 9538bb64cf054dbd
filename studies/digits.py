from numpy import ndarray
from sklearn.datasets import load_digits
from torch import nn


def network(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, channels, 3),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(channels * 6 * 6, 10),
    )


def images(split: str) -> tuple[ndarray, ndarray]:
    digits = load_digits()
    rows = slice(1400, None) if split == "test" else slice(1400)
    return digits.images[rows, None] / 16, digits.target[rows]
