import base64
import io

import numpy as np
import pytest
from PIL import Image

from visionkit.annotation.embedding import compute_record_keys
from visionkit.annotation.intensity_window import select_pool_scaling
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets.image_store import ImageStore
from visionkit.images import Preprocessing


def write_uint16_images(directory, intensity_ranges, count_per_class=6):
    rng = np.random.default_rng(0)
    paths = []
    for class_name, (low, high) in intensity_ranges.items():
        (directory / class_name).mkdir(parents=True)
        for index in range(count_per_class):
            paths.append(directory / class_name / f"{index}.png")
            Image.fromarray(rng.integers(low, high, (24, 24)).astype("u2")).save(paths[-1])
    return paths


def create_image_store(paths):
    return ImageStore(paths, [*map(str, paths)])


def test_shared_window_preserves_brightness_in_predictions_and_thumbnails(start_review, tmp_path):
    write_uint16_images(tmp_path / "high_bit_depth", {"cold": (29000, 29800), "hot": (30500, 31300)})
    client = start_review(tmp_path / "high_bit_depth")
    assert client.get_summary()["metrics"]["all"]["value"] == 1
    urls = (
        client.get(f"/images/{client.get_items('class', name)[0]['id']}").json() for name in ("cold", "hot")
    )
    cold_mean, hot_mean = (
        np.mean(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))) for url in urls
    )
    assert cold_mean < 64 < 192 < hot_mean


@pytest.mark.parametrize(
    ("intensity_ranges", "labelled_count", "expected_window_count"),
    [
        ({"cold": (29000, 29800), "hot": (30500, 31300)}, 0, 1),
        ({"12 bits": (0, 4096), "16 bits": (0, 65536)}, 0, 2),
        ({"dim": (0, 4096), "bright": (0, 65536)}, 6, 1),
    ],
)
def test_scaling_separates_bit_depths_unless_correlated_with_labels(
    tmp_path, intensity_ranges, labelled_count, expected_window_count
):
    paths = write_uint16_images(tmp_path, intensity_ranges, count_per_class=40)
    rows = [
        ManifestRow(path, Annotation((path.parent.name,), "given"))
        if int(path.stem) < labelled_count
        else ManifestRow(path)
        for path in paths
    ]
    assert len(select_pool_scaling(create_image_store(paths), rows, None)) == expected_window_count


def test_unlabelled_pool_with_different_bit_depth_gets_separate_window(tmp_path):
    paths = write_uint16_images(tmp_path, {"data": (0, 65536), "pool": (0, 4096)}, count_per_class=40)
    rows = [
        ManifestRow(path, Annotation(("ab"[index % 2],), "given")) if index < 40 else ManifestRow(path)
        for index, path in enumerate(paths)
    ]
    windows = select_pool_scaling(create_image_store(paths), rows, None)
    assert [window.white for window in windows] == [(4096,), (65536,)]


def test_model_window_takes_precedence_and_changes_only_high_bit_depth_cache_keys(workspace, tmp_path):
    paths = [workspace.data / "red/0.png", *write_uint16_images(tmp_path, {"high_bit_depth": (1000, 2000)})]
    store = create_image_store(paths)
    rows = [*map(ManifestRow, paths)]
    preprocessing = Preprocessing(window=(0, 5000))
    assert select_pool_scaling(store, rows, preprocessing) == preprocessing.window
    pool_scaling = select_pool_scaling(store, rows, Preprocessing())
    assert pool_scaling == select_pool_scaling(create_image_store(paths[:-2]), rows[:-2], None)
    key_matches = [
        pool_key == model_key
        for pool_key, model_key in zip(
            compute_record_keys(store, pool_scaling),
            compute_record_keys(store, preprocessing.window),
            strict=True,
        )
    ]
    assert key_matches == [True] + [False] * 6
