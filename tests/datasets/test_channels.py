"""Tests for datasets whose channel count is neither 1 nor 3."""

import numpy as np
import pytest
import tifffile

from benchmarks.synthetic_clips import generate_image
from visionkit.annotation.image_pool import build_image_pool
from visionkit.annotation.rows import ManifestRow
from visionkit.datasets import ImageDataset


def write_last_channel_images(directory, channel_count, image_size):
    """Write 12 distinct images and a flip of the first, with content only in the last channel."""
    rng = np.random.default_rng(0)
    gray_images = [
        np.asarray(generate_image(rng).convert("L").resize((image_size, image_size))) for _ in range(12)
    ]
    paths = [directory / f"{index}.tif" for index in range(13)]
    for path, gray_image in zip(paths, [*gray_images, gray_images[0][:, ::-1]], strict=True):
        pixels = np.dstack([*[np.zeros_like(gray_image)] * (channel_count - 1), gray_image])
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    return paths


@pytest.mark.parametrize(("channel_count", "image_size"), [(2, 48), (2, 128), (5, 128)])
def test_duplicate_search_uses_all_channels(tmp_path, channel_count, image_size):
    dataset = ImageDataset(write_last_channel_images(tmp_path, channel_count, image_size), [0] * 13)
    assert dataset.duplicate_index.find_duplicates("near").pairs.tolist() == [[0, 12]]


def test_image_pool_duplicate_search_uses_all_channels(tmp_path):
    rows = [*map(ManifestRow, write_last_channel_images(tmp_path, 2, 128))]
    image_pool = build_image_pool(rows, "cpu")
    assert [{image_pool.row_ids[index] for index in pair} for pair in image_pool.duplicate_pairs] == [
        {rows[0].id, rows[12].id}
    ]
