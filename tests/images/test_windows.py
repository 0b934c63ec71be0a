import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from visionkit.datasets import ImageDataset
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.errors import OptionError
from visionkit.images import Preprocessing, prepare, read_image
from visionkit.images.preparation import prepare_with_range_check
from visionkit.model_card import ModelCard

GRAYSCALE_PREPROCESSING = Preprocessing(24, channels=1)
LABELS = np.arange(60) % 2


def make_textures(image_count=60, seed=0):
    low_resolution = np.random.default_rng(seed).integers(0, 256, (image_count, 6, 6), np.uint8)
    return (
        np.array(
            [Image.fromarray(image).resize((24, 24), Image.Resampling.BILINEAR) for image in low_resolution]
        )
        / 255
    )


def make_thermal_images(labels=LABELS):
    return 29_500 + 2000 * labels[:, None, None] + 600 * make_textures(len(labels))


def fit_window(images, labels=LABELS, preprocessing=GRAYSCALE_PREPROCESSING):
    return resolve_auto_window(preprocessing, ImageDataset(list(images), labels), np.arange(len(labels)))


def prepare_images(images, preprocessing):
    pixels, out_of_range = zip(
        *(prepare_with_range_check(image, preprocessing) for image in images), strict=True
    )
    assert not any(out_of_range)
    return np.array(pixels)


def is_separable_by_intensity(pixels, labels=LABELS):
    means = pixels.mean(axis=(1, 2, 3))
    return means[labels == 0].max() + 20 < means[labels == 1].min()


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [
        ("u2", 1, 0),
        ("i2", 1, -31_000),
        ("f4", 0.01, -273),
        ("f8", 1e-6, 0),
        ("i4", 1000, 0),
        ("f4", 1e-12, -1e-8),
    ],
)
def test_auto_window_preserves_class_intensities_in_any_unit(dtype, gain, offset):
    images = (make_thermal_images() * gain + offset).astype(dtype)
    pixels = prepare_images(images, fit_window(images))
    assert is_separable_by_intensity(pixels)
    assert np.ptp(pixels, axis=(1, 2, 3)).min() > 30


@pytest.mark.parametrize("labels", [np.arange(6) % 2, np.arange(60) // 57, np.arange(60) % 6])
def test_small_imbalanced_and_many_class_datasets_use_one_window(labels):
    assert len(fit_window(make_thermal_images(labels), labels).window) == 1


def test_class_dependent_gain_uses_one_window():
    images = make_textures() * np.where(LABELS, 40_000, 2500)[:, None, None]
    assert is_separable_by_intensity(prepare_images(images, fit_window(images)))


def test_auto_window_ignores_hot_dead_and_nan_pixels():
    images = make_thermal_images()
    expected = prepare_images(images, fit_window(images))
    images[:, 0, 0] = 65535
    images[:, 5:7, 5:7] = 65535
    images[:, :, 12] = 0
    images[:, 20, 3] = np.nan
    images[:, ::2, 12] = make_thermal_images()[:, ::2, 12]
    assert np.median(np.abs(prepare_images(images, fit_window(images)).astype(int) - expected)) <= 1
    assert read_image(images[0])[10:].std() > 30


@pytest.mark.parametrize(
    "scales", [[(0, 4095), (0, 65535)], [(0, 700), (20_000, 700)], [(0, 1), (0, 1023), (0, 16383)]]
)
@pytest.mark.parametrize("has_class_offset", [False, True])
def test_auto_window_fits_one_window_per_scanner(scales, has_class_offset):
    unit_images = 0.4 * make_textures() + 0.6 * LABELS[:, None, None] if has_class_offset else make_textures()
    offsets, gains = np.array(scales)[np.arange(60) // 2 % len(scales)].T[..., None, None]
    images = offsets + gains * unit_images
    pixels = prepare_images(images, fit_window(images))
    assert np.abs(pixels[..., 0] - 255 * unit_images).mean() < 4


def test_8_12_and_16_bit_images_produce_same_pixels():
    expected = np.rint(40 + 120 * make_textures())
    images = [
        np.rint(image * (1, 4095 / 255, 257)[index % 3]).astype("u2" if index % 3 else "u1")
        for index, image in enumerate(expected)
    ]
    assert np.array_equal(prepare_images(images, fit_window(images))[..., 0], expected)


def test_wide_gain_range_preserves_contrast():
    images = make_textures() * np.geomspace(300, 60_000, 60)[:, None, None]
    assert np.ptp(prepare_images(images, fit_window(images)), axis=(1, 2, 3)).min() > 20


def test_outlier_image_does_not_reduce_contrast():
    images = make_thermal_images()
    images[7] = 65535 * make_textures(1)[0]
    assert np.ptp(prepare_images(images, fit_window(images)), axis=(1, 2, 3)).min() > 30


def test_bands_use_separate_ranges_and_rgb_shares_one():
    images = np.stack([make_textures() * gain for gain in (3000, 1500, 300, 0.5, 40_000)], axis=3)
    pixels = prepare_images(images, fit_window(images, preprocessing=Preprocessing(24, 5)))
    assert np.ptp(pixels, axis=(1, 2)).min() > 120
    rgb_pixels = prepare_images(images[..., :3], fit_window(images[..., :3], preprocessing=Preprocessing(24)))
    assert rgb_pixels.max(axis=(0, 1, 2)).tolist() == pytest.approx([255, 128, 26], abs=2)


@pytest.mark.parametrize(
    ("training_scale", "input_scale"), [(4095, 65535), (65535, 4095), (4095, 1), (1023, -500)]
)
def test_mismatched_bit_depth_is_rescaled_and_flagged(training_scale, input_scale):
    image = make_textures(1, seed=1)[0] * input_scale
    pixels, out_of_range = prepare_with_range_check(image, fit_window(make_textures() * training_scale))
    assert out_of_range
    assert pixels.std() > 20


@pytest.mark.parametrize(
    ("intensity", "low", "high"), [(32_300, 190, 250), (50_000, 190, 250), (20_000, 5, 60)]
)
def test_out_of_range_intensity_maps_to_nearest_window_end(intensity, low, high):
    image = intensity + 600 * make_textures(1)[0]
    pixels, out_of_range = prepare_with_range_check(image, fit_window(make_thermal_images()))
    assert out_of_range
    assert low < pixels.mean() < high


def test_constant_images_preserve_intensity_order():
    images = np.broadcast_to(1000 + 50 * LABELS[:, None, None], (60, 24, 24))
    assert prepare_images(images[:2], fit_window(images)).mean(axis=(1, 2, 3)).tolist() == [0, 255]


@pytest.mark.parametrize("convert", [np.uint8, np.int64, lambda values: values / 255])
def test_auto_window_reuses_pixel_cache_for_8_bit_data(convert):
    dataset = ImageDataset(list(convert(np.rint(40 * make_textures()))), LABELS)
    preprocessing = resolve_auto_window(GRAYSCALE_PREPROCESSING, dataset, np.arange(60))
    assert isinstance(preprocessing.window, str)
    assert dataset.store.compute_pixel_key(preprocessing) == dataset.store.compute_pixel_key(
        GRAYSCALE_PREPROCESSING
    )


def test_model_card_stores_windows_and_defaults_to_min_max_scaling():
    model_card = ModelCard(["a", "b"], fit_window(make_thermal_images()))
    assert ModelCard.from_json(model_card.to_json(), "") == model_card
    fields = json.loads(model_card.to_json())
    del fields["preprocessing"]["window"]
    image = make_thermal_images()[0]
    image[3, 3] = 40_000
    stretched = np.rint((image - image.min()) * 255 / np.ptp(image))
    assert np.array_equal(
        prepare(image, ModelCard.from_json(json.dumps(fields), "").preprocessing)[..., 0], stretched
    )


@pytest.mark.parametrize(
    "window", ["wide", 5, (), (3, 1), (0, np.inf), (1, 2, 3), [(0, 1), (0, 2)], [{"a": 1}]]
)
def test_preprocessing_rejects_invalid_window(window):
    with pytest.raises(OptionError, match="`window` must be"):
        dataclasses.replace(GRAYSCALE_PREPROCESSING, window=window)


def test_scanners_are_separated_despite_larger_class_offset():
    gains = np.where(np.arange(60) // 2 % 2, 16, 1)[:, None, None]
    images = (2000 * LABELS[:, None, None] + 400 * make_textures()) * gains
    assert is_separable_by_intensity(prepare_images(images, fit_window(images)))


def test_small_bright_objects_are_not_hot_pixels():
    labels = LABELS[:8]
    images = np.random.default_rng(0).normal(300, 10, (8, 1024, 1024)).astype("u2")
    images[:, 99:103, 99:103] = np.where(labels, 4000, 1500)[:, None, None]
    [window] = fit_window(images, labels).window
    assert window.white[0] >= 4000


def test_intensity_correlated_with_class_subset_uses_one_window():
    label_matrix = np.random.default_rng(0).random((120, 4)) < [0.5, 0.4, 0.4, 0.4]
    intensity_labels = label_matrix[:, 0].astype(int)
    multiclass_labels = np.where(np.arange(120) < 20, intensity_labels, 2 + np.arange(120) % 4)
    for labels in (label_matrix.astype(int), multiclass_labels):
        images = make_thermal_images(intensity_labels)
        assert is_separable_by_intensity(prepare_images(images, fit_window(images, labels)), intensity_labels)


def test_single_scanner_class_does_not_merge_bit_depths():
    labels = np.arange(120) // 15
    is_16_bit = (np.arange(120) % 2 == 0) | (np.arange(120) < 15)
    images = make_textures(120) * np.where(is_16_bit, 65_535, 4095)[:, None, None]
    assert len(fit_window(images, labels).window) == 2


def test_nan_band_does_not_affect_other_windows():
    images = np.stack([make_thermal_images()] * 4 + [np.full((60, 24, 24), np.nan)], axis=-1)
    preprocessing = fit_window(images, preprocessing=Preprocessing(24, channels=5))
    assert is_separable_by_intensity(prepare_images(images, preprocessing))


@pytest.mark.parametrize("fill_value", [0, -9999, -3.4e38, 9.97e36, 65_535])
def test_auto_window_ignores_undeclared_fill_value(fill_value):
    images = make_thermal_images().astype("f4")
    expected_windows = fit_window(images).window
    images[3::8, :14] = fill_value
    [window] = (preprocessing := fit_window(images)).window
    assert window.black + window.white == pytest.approx(
        expected_windows[0].black + expected_windows[0].white, abs=30
    )
    assert is_separable_by_intensity(prepare_images(images, preprocessing)[:, 14:])
