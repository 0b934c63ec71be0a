import csv
import io
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

from benchmarks.audit import count_grouped_pairs
from benchmarks.synthetic_clips import generate_image
from benchmarks.synthetic_duplicates import ALTERATIONS, alter_image, reorient_image
from visionkit.datasets.duplicates import find_duplicates
from visionkit.datasets.duplicates.grouping import find_dense_groups
from visionkit.datasets.duplicates.neighbors import MAX_EXHAUSTIVE_COUNT, find_nearest_neighbors
from visionkit.datasets.duplicates.orientations import INVERSE_ORIENTATIONS, ORIENTATION_COUNT, orient_image


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def stack_images(images, image_size=224):
    return np.stack(
        [image.convert("RGB").resize((image_size, image_size), Image.Resampling.BILINEAR) for image in images]
    )


def compress_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG")
    return Image.open(buffer)


def add_noise(image, sigma, rng):
    return np.clip(rng.normal(np.asarray(image), sigma), 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("alteration", "image_count", "image_size"),
    [
        *product(ALTERATIONS, [8, 30], [160, 224]),
        # With too few images for a control set, the stricter threshold rejects annotated duplicates.
        *product([alteration for alteration in ALTERATIONS if alteration != "annotated"], [1, 4], [224]),
    ],
)
def test_altered_duplicate_is_only_match(alteration, image_count, image_size, rng):
    images = [generate_image(rng) for _ in range(image_count)]
    duplicates = find_duplicates(
        stack_images([*images, alter_image(images[0], alteration, rng)], image_size), None
    )
    assert duplicates.pairs.tolist() == [[0, image_count]]
    assert 0 < duplicates.similarity[0] <= 1
    assert duplicates.groups.tolist() == [*range(image_count), 0]


def test_orientations_are_distinct_and_invertible():
    image = np.arange(6).reshape(2, 3)
    assert len({orient_image(image, orientation).tobytes() for orientation in range(ORIENTATION_COUNT)}) == 8
    assert all(
        np.array_equal(
            orient_image(orient_image(image, orientation), INVERSE_ORIENTATIONS[orientation]), image
        )
        for orientation in range(ORIENTATION_COUNT)
    )


@pytest.mark.parametrize("image_size", [28, 64, 160])
@pytest.mark.parametrize("distractor_count", [0, 20])
def test_resized_reencoded_duplicates_match_in_all_orientations(image_size, distractor_count, rng):
    originals = [generate_image(rng).resize((200, 130)) for _ in range(7 + distractor_count)]
    duplicate_images = [
        alter_image(alter_image(image.transpose(orientation), "resized", rng), "re-saved", rng)
        for image, orientation in zip(originals, Image.Transpose, strict=False)
    ]
    groups = find_duplicates(stack_images([*originals, *duplicate_images], image_size), None).groups
    assert groups.tolist() == [*range(len(originals)), *range(7)]


@pytest.mark.parametrize("shape", [(20, 32), (160, 120)])
def test_flipped_duplicate_matches_among_few_non_square_images(shape, rng):
    first, second = (np.asarray(generate_image(rng).resize(shape)) for _ in range(2))
    assert find_duplicates(np.stack([first, second, first[::-1]]), None).pairs.tolist() == [[0, 2]]


@pytest.mark.parametrize("image_size", [32, 128])
def test_repeated_reoriented_duplicates_are_grouped_by_original(image_size, rng):
    originals = [generate_image(rng) for _ in range(6)]
    duplicate_images = [
        alter_image(reorient_image(original, rng), "re-saved", rng)
        for original in originals
        for _ in range(24)
    ]
    assert (
        find_duplicates(stack_images(duplicate_images, image_size), None).groups.tolist()
        == np.arange(6).repeat(24).tolist()
    )


def test_rotated_six_does_not_match_nine():
    digits = load_digits()
    sixes, nines = ((digits.images[digits.target == digit][:60] * 15).astype(np.uint8) for digit in (6, 9))
    pixels = np.concatenate([nines, sixes, sixes[:, ::-1, ::-1]])[..., None]
    assert find_duplicates(pixels, None).groups.tolist() == [*range(120), *range(60, 120)]


@pytest.mark.parametrize("alteration", ["smaller", "JPEG"])
def test_low_resolution_duplicate_matches_after_downscaling_or_jpeg(alteration, rng):
    images = [generate_image(rng).resize((32, 32)) for _ in range(30)]
    duplicate_images = [
        image.resize((20, 20)) if alteration == "smaller" else compress_jpeg(image) for image in images[:10]
    ]
    assert find_duplicates(stack_images([*images, *duplicate_images], 32), None).groups.tolist() == [
        *range(30),
        *range(10),
    ]


def test_features_find_duplicate_missed_by_thumbnails(rng):
    images = [generate_image(rng) for _ in range(40)]
    brightness_gradient = np.linspace(0, 150, 224)[:, None, None]
    images.append(Image.fromarray((0.4 * np.asarray(images[0]) + brightness_gradient).astype(np.uint8)))
    features = rng.normal(size=(41, 1280)).astype(np.float32)
    features[40] = features[0]
    assert len(find_duplicates(stack_images(images), None).pairs) == 0
    assert find_duplicates(stack_images(images), features).pairs.tolist() == [[0, 40]]


def test_equal_features_require_pixel_verification(rng):
    features = np.repeat(rng.normal(size=(10, 1280)).astype(np.float32), 2, axis=0)
    assert len(find_duplicates(stack_images(generate_image(rng) for _ in range(20)), features).pairs) == 0


@pytest.mark.parametrize("image_count", [0, 1])
def test_fewer_than_two_images_yield_no_pairs(image_count):
    duplicates = find_duplicates(
        np.zeros((image_count, 224, 224, 3), np.uint8), np.zeros((image_count, 1280), np.float32)
    )
    assert duplicates.pairs.shape == (0, 2)
    assert duplicates.groups.tolist() == list(range(image_count))


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 20, 3), (224, 224, 1)])
def test_constant_images_match_only_when_identical(shape):
    intensities = np.arange(200, dtype=np.uint8) % 10
    duplicates = find_duplicates(intensities.reshape(-1, 1, 1, 1) * np.ones(shape, np.uint8), None)
    assert duplicates.groups.tolist() == intensities.tolist()
    assert len(duplicates.pairs) == 190


def test_exact_and_near_duplicates_are_grouped_from_read_only_memmap(rng, tmp_path):
    original = generate_image(rng)
    images = [original] * 40 + [generate_image(rng), alter_image(original, "re-saved", rng)]
    np.save(tmp_path / "pixels.npy", stack_images(images))
    duplicates = find_duplicates(np.load(tmp_path / "pixels.npy", mmap_mode="r"), None)
    assert duplicates.groups.tolist() == [0] * 40 + [1, 0]


def draw_flat_color(image_size, rng):
    return add_noise(np.full((image_size, image_size, 3), (200, 40, 40)), 10, rng)


def draw_square(image_size, rng, jitter=0.0, sigma=5):
    image = Image.new("RGB", (image_size, image_size), "gray")
    ImageDraw.Draw(image).rectangle(
        list(image_size * (rng.uniform(0, jitter, 4) + np.repeat([0.1, 0.6], 2))), "red"
    )
    return add_noise(image, sigma, rng)


def draw_noiseless_rectangle(image_size, rng):
    return draw_square(image_size, rng, jitter=0.3, sigma=0)


def draw_checkerboard(image_size, rng):
    rows, columns = np.sin(np.linspace(0, rng.uniform(35, 45), image_size) + rng.uniform(0, 6, (2, 1)))
    return add_noise(128 + 80 * np.sign(np.outer(rows, columns))[..., None], 3, rng)


@pytest.mark.parametrize("image_count", [2, 6, 30])
@pytest.mark.parametrize(
    ("draw_image", "image_size"),
    [*product([draw_flat_color, draw_square, draw_noiseless_rectangle], [32, 224]), (draw_checkerboard, 224)],
)
def test_same_class_synthetic_shapes_are_not_duplicates(draw_image, image_size, image_count, rng):
    assert (
        len(find_duplicates(np.stack([draw_image(image_size, rng) for _ in range(image_count)]), None).pairs)
        == 0
    )


def test_objects_on_shared_background_are_not_duplicates(rng):
    background = generate_image(rng)
    frames = []
    for _ in range(40):
        frame = background.copy()
        frame.paste(generate_image(rng, 70), tuple(rng.integers(60, 90, 2).tolist()))
        frames.append(add_noise(frame, 2, rng))
    assert len(find_duplicates(np.stack(frames), None).pairs) == 0


def test_long_pan_sequence_is_divided_into_bounded_groups(rng):
    scene = np.hstack([generate_image(rng) for _ in range(4)])
    duplicates = find_duplicates(np.stack([scene[:, left : left + 224] for left in range(0, 600, 4)]), None)
    assert len(duplicates.pairs) >= 149
    assert np.bincount(duplicates.groups).max() <= 30


def test_find_dense_groups_splits_chain_and_preserves_clique():
    chain = np.column_stack([np.arange(99), np.arange(1, 100)])
    assert np.bincount(find_dense_groups(100, chain, np.ones(99))).max() == 7
    clique = np.column_stack(np.triu_indices(20, 1))
    assert len(set(find_dense_groups(20, clique, np.ones(len(clique))))) == 1


def test_digits_match_only_their_duplicates(rng):
    digits = (load_digits().images * 255 / 16).astype(np.uint8)
    alterations = ["differently exposed"] * 50 + ["re-saved"] * 50
    duplicate_images = [
        alter_image(Image.fromarray(digits[index]), alteration, rng).convert("L")
        for index, alteration in enumerate(alterations)
    ]
    groups = find_duplicates(np.concatenate([digits, np.stack(duplicate_images)])[..., None], None).groups
    assert len(set(groups[: len(digits)])) == len(digits)
    matched_mask = groups[:100] == groups[len(digits) :]
    assert matched_mask[:50].all()
    assert matched_mask[50:].mean() > 0.4


def test_approximate_neighbor_search_is_accurate_and_deterministic(rng):
    vectors = np.tile(rng.normal(size=(MAX_EXHAUSTIVE_COUNT, 32)), (2, 1))
    vectors += rng.normal(0, 0.1, vectors.shape)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    neighbors, distances = find_nearest_neighbors(vectors, 4)
    assert np.mean(neighbors[:, 0] == np.roll(np.arange(len(vectors)), MAX_EXHAUSTIVE_COUNT)) > 0.99
    assert np.allclose(distances, np.linalg.norm(vectors[:, None] - vectors[neighbors], axis=2), atol=1e-4)
    assert np.array_equal(neighbors, find_nearest_neighbors(vectors, 4)[0])


def test_pixel_search_recovers_published_busi_groups(shared_data):
    rows = list(csv.DictReader((shared_data / "busi/fold0.csv").read_text().splitlines()))
    groups = find_duplicates(
        stack_images(Image.open(shared_data / "busi" / row["path"]) for row in rows), None
    ).groups
    expected_groups = [row["group"] for row in rows]
    assert count_grouped_pairs(groups, expected_groups) >= 0.97 * count_grouped_pairs(expected_groups)
    assert count_grouped_pairs(groups, expected_groups) >= 0.99 * count_grouped_pairs(groups)
    groups_by_filename = {row["path"].split("/")[-1]: group for row, group in zip(rows, groups, strict=True)}
    assert groups_by_filename["benign (433).png"] == groups_by_filename["malignant (145).png"]
