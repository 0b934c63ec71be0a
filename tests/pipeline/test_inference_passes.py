"""Tests for the number of times that training runs the patch branch on each image."""

from collections import deque

import pytest
import torch

import visionkit
from visionkit.models.architectures.patch_classifier import PatchBranch


@pytest.mark.parametrize("folds", [None, 2])
def test_each_image_has_one_forward_pass(make_photos, tmp_path, monkeypatch, folds):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    dtypes = deque()  # the contents of a list would change the module digest
    forward = PatchBranch.forward

    def count_images(self, images):
        outputs = forward(self, images)
        if len(images) > 2:  # smaller batches validate cache entries or detect the memory format
            dtypes.extend([outputs.dtype] * len(images.unique(dim=0)))
        return outputs

    monkeypatch.setattr(PatchBranch, "forward", count_images)
    data_directory = make_photos(tmp_path / "data", size=32)
    options = {"model": "mobilenet_patches", "image_size": 32, "epochs": 1, "device": "cpu"}
    run = visionkit.train(
        data_directory, tmp_path / "run", folds=folds, settings={"review.accuracy": 0.9}, **options
    )
    split_sizes = [run.metrics["data"][split] for split in ("train", "test")]
    expected_counts = [0, sum(split_sizes)] if folds else split_sizes
    assert [dtypes.count(torch.float16), dtypes.count(torch.float32)] == expected_counts
