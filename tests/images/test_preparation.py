import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image

from visionkit.errors import ImageError, OptionError
from visionkit.images import Preprocessing, prepare, read_image

NOISE = np.random.default_rng(0).integers(0, 256, (60, 90, 5), np.uint8)
SMALL_PREPROCESSING = Preprocessing(size=32)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("pixels", [NOISE[..., 0], NOISE[..., :3]], ids=["grayscale", "rgb"])
@pytest.mark.parametrize("options", [{}, {"channels": 1}, {"crop_from": 40}, {"clahe": True}])
def test_prepare_is_identical_across_source_types(tmp_path, name, pixels, options):
    path = tmp_path / name
    preprocessing = replace(SMALL_PREPROCESSING, **options)
    Image.fromarray(pixels).save(path)
    expected = prepare(path, preprocessing)
    assert (expected.shape, expected.dtype) == ((32, 32, preprocessing.channels), np.uint8)
    with Image.open(path) as image:
        for source in (path.read_bytes(), read_image(path), read_image(path) / 255, image, np.array(image)):
            assert np.array_equal(prepare(source, preprocessing), expected)


def test_jpeg_draft_mode_is_identical_for_paths_and_bytes(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(NOISE[..., :3]).save(path)
    draft_preprocessing = Preprocessing(size=15)
    full_preprocessing = Preprocessing(size=16)
    assert np.array_equal(prepare(path, draft_preprocessing), prepare(path.read_bytes(), draft_preprocessing))
    assert (
        0
        < np.abs(
            prepare(path, draft_preprocessing) - prepare(read_image(path), draft_preprocessing).astype(int)
        ).mean()
        < 3
    )
    assert np.array_equal(prepare(path, full_preprocessing), prepare(read_image(path), full_preprocessing))


def test_prepare_keeps_border_unless_cropping():
    pixels = np.zeros((64, 128), np.uint8)
    pixels[:, :8] = 255
    assert prepare(pixels, SMALL_PREPROCESSING).max() == 255
    assert prepare(pixels, replace(SMALL_PREPROCESSING, crop_from=36)).max() == 0


def test_crop_from_resizes_then_center_crops():
    resized = np.array(Image.fromarray(NOISE[..., :3]).resize((60, 40), Image.Resampling.BILINEAR))
    cropped = prepare(NOISE[..., :3], replace(SMALL_PREPROCESSING, crop_from=40))
    assert np.abs(cropped.astype(int) - resized[4:36, 14:46]).max() <= 1


@pytest.mark.parametrize("channels", [2, 4, 5])
def test_prepare_preserves_non_rgb_channels(channels):
    preprocessing = replace(SMALL_PREPROCESSING, channels=channels, clahe=True)
    last_channel = prepare(NOISE[..., channels - 1], replace(preprocessing, channels=1))
    assert np.array_equal(prepare(NOISE[..., :channels], preprocessing)[..., -1:], last_channel)
    with pytest.raises(ImageError, match=rf"shape \(height, width, {channels}\)"):
        prepare(NOISE[..., :3], preprocessing)


def test_clahe_increases_contrast_deterministically():
    low_contrast = NOISE[..., :3] // 16 + 100
    clahe_preprocessing = Preprocessing(clahe=True)
    assert (
        prepare(low_contrast, clahe_preprocessing).std() > 1.5 * prepare(low_contrast, Preprocessing()).std()
    )
    assert np.array_equal(
        prepare(low_contrast, clahe_preprocessing), prepare(low_contrast, clahe_preprocessing)
    )


def test_mask_blend_requires_mask(tmp_path):
    path = tmp_path / "a.png"
    blend_preprocessing = replace(SMALL_PREPROCESSING, mask_blend=0.5)
    Image.new("L", (64, 64), 101).save(path)
    for source in (path, path.read_bytes(), NOISE[..., 0]):
        with pytest.raises(ImageError, match="requires a mask"):
            prepare(source, blend_preprocessing)
    Image.fromarray(np.array([[True, False]])).save(tmp_path / "a_mask.png")
    assert prepare(path, blend_preprocessing)[0, [0, 15, 16, 31], 2].tolist() == [178, 178, 50, 50]


def test_preprocessing_round_trips_through_json():
    original = Preprocessing(size=np.int64(64), mean=[0.5], std=0.25, crop_from=72)
    assert {Preprocessing(**json.loads(json.dumps(asdict(original))))} == {original}
    assert [values.tolist() for values in original.statistics()] == [[0.5] * 3, [0.25] * 3]


def test_normalization_statistics_are_averaged_for_grayscale_and_not_in_cache_key():
    assert Preprocessing(channels=1).statistics()[0] == pytest.approx([0.449])
    assert (
        replace(SMALL_PREPROCESSING, mean=(0,)).get_pixel_settings()
        == SMALL_PREPROCESSING.get_pixel_settings()
    )
    assert (
        replace(SMALL_PREPROCESSING, clahe=True).get_pixel_settings()
        != SMALL_PREPROCESSING.get_pixel_settings()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 10**6},
        {"size": "224"},
        {"size": 4096, "channels": 500},
        {"crop_from": 100},
        {"std": (0,)},
        {"mean": (0, 1)},
        {"mean": (float("nan"),)},
        {"clahe": "no"},
        {"mask_blend": 2},
    ],
)
def test_preprocessing_rejects_invalid_options(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Preprocessing(**options)
