"""Conventional torchvision data loaders."""

import gzip
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.baselines import common

WORKER_COUNT = min(os.cpu_count() or 1, 8)


class ImageListDataset(Dataset[Any]):
    def __init__(self, samples: list[Any], transform: Any) -> None:
        self.samples = samples
        self.transform = transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        source, label = self.samples[index]
        image = Image.open(source).convert("RGB") if isinstance(source, Path) else Image.fromarray(source)
        return self.transform(image), label


def build_manifest_loaders(manifest: Path) -> tuple[int, dict[str, DataLoader[Any]]]:
    """Return the class count and a loader for each split, with the transforms of the recipe `busi_resnet`."""
    classes, splits = common.read_splits(manifest)
    resizing = [transforms.Resize(256), transforms.CenterCrop(224)]
    augmentations = [
        transforms.RandomHorizontalFlip(0.9),
        transforms.RandomRotation(15),
        transforms.ColorJitter(0.2, 0.2, 0.2, 0.1),
    ]
    normalization = [transforms.ToTensor(), transforms.Normalize(*common.IMAGENET_MEAN_STD)]
    loaders = {}
    for name, samples in splits.items():
        random_transforms = [transforms.RandomApply(augmentations, 0.5)] if name == "train" else []
        dataset = ImageListDataset(samples, transforms.Compose(resizing + random_transforms + normalization))
        loaders[name] = DataLoader(
            dataset, 32, shuffle=name == "train", num_workers=WORKER_COUNT, persistent_workers=True
        )
    return len(classes), loaders


def build_fashion_loaders(root: Path) -> dict[str, DataLoader[Any]]:
    def read_idx(name: str, header_size: int) -> np.ndarray:
        content = gzip.decompress((root / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    def read_samples(prefix: str) -> list[Any]:
        images = read_idx(f"{prefix}-images-idx3", 16).reshape(-1, 28, 28)
        labels = read_idx(f"{prefix}-labels-idx1", 8).tolist()
        return list(zip(images, labels, strict=True))

    train_samples = read_samples("train")
    splits = {"train": train_samples[:48_000], "val": train_samples[48_000:], "test": read_samples("t10k")}
    return {
        name: DataLoader(ImageListDataset(samples, transforms.ToTensor()), 64, shuffle=name == "train")
        for name, samples in splits.items()
    }
