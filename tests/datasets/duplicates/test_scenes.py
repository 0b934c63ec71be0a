from itertools import product

import numpy as np
import pytest
from PIL import Image

from benchmarks.synthetic_clips import CLIP_KINDS, generate_clip, generate_image, paste_objects
from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.duplicates import find_duplicates
from visionkit.datasets.duplicates.orientations import ORIENTATION_COUNT, orient_image


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_scenes(count, rng, image_size=224):
    return np.stack([generate_image(rng, image_size) for _ in range(count)])


def assert_one_group_per_clip(clips, rng):
    expected_groups = np.repeat(range(len(clips)), [len(frames) for frames in clips])
    permutation = rng.permutation(len(expected_groups))
    duplicates = find_duplicates(np.concatenate(clips)[permutation], None)
    assert (
        len(set(duplicates.groups))
        == len(set(zip(duplicates.groups, expected_groups[permutation], strict=True)))
        == len(clips)
    )
    assert (duplicates.pairs[:, 0] < duplicates.pairs[:, 1]).all()
    assert ((duplicates.similarity > 0) & (duplicates.similarity <= 1)).all()
    return duplicates


# At 32 px, alignment can fail when a large moving object is combined with camera jitter.
@pytest.mark.parametrize(
    ("clip_kind", "image_size"), sorted({*product(CLIP_KINDS, [32, 96])} - {("burst with motion", 32)})
)
def test_each_clip_forms_one_group(clip_kind, image_size, rng):
    assert_one_group_per_clip(
        [generate_clip(scene, clip_kind, 25, rng, image_size) for scene in generate_scenes(6, rng)], rng
    )


def test_pair_count_is_linear_in_frame_count(rng):
    clips = []
    # Odd clips pan by 1 px every 10 frames; even clips are static.
    for scene_index, scene in enumerate(generate_scenes(20, rng, 57)):
        x_offsets = np.arange(250) // 10 if scene_index % 2 else np.zeros(250, int)
        frames = np.stack([scene[:32, x_offset : x_offset + 32] for x_offset in x_offsets])
        clips.append(frames + rng.integers(0, 6, frames.shape, np.uint8))
    assert len(assert_one_group_per_clip(clips, rng).pairs) < 5500


def test_two_clips_form_two_groups(rng):
    assert_one_group_per_clip(
        [generate_clip(scene, "pan", 40, rng, 96) for scene in generate_scenes(2, rng)], rng
    )


def test_variable_length_clips_are_grouped_among_single_images(rng):
    frame_counts = (200, 17, 8, 3, 2, *[1] * 20)
    clips = [
        generate_clip(scene, "still", frame_count, rng, 96)
        for scene, frame_count in zip(generate_scenes(25, rng), frame_counts, strict=True)
    ]
    assert_one_group_per_clip(clips, rng)


def test_reoriented_frames_are_grouped_by_clip(rng):
    clips = [generate_clip(scene, "zoom", 30, rng, 48) for scene in generate_scenes(6, rng)]
    assert_one_group_per_clip(
        [
            np.stack([orient_image(frame, rng.integers(ORIENTATION_COUNT)) for frame in frames])
            for frames in clips
        ],
        rng,
    )


def test_fast_pan_is_tracked_beyond_first_frame(rng):
    panoramas = [np.hstack(list(generate_scenes(4, rng, 64))) for _ in range(4)]
    assert_one_group_per_clip(
        [np.stack([panorama[:, x : x + 64] for x in range(0, 190, 4)]) for panorama in panoramas], rng
    )


@pytest.mark.parametrize("image_size", [48, 128])
@pytest.mark.parametrize("background_count", [2, 6])
def test_objects_on_shared_backgrounds_are_not_duplicates(background_count, image_size, rng):
    image_batches = [
        paste_objects(background, generate_scenes(20, rng, 48), rng)
        for background in generate_scenes(background_count, rng, image_size)
    ]
    assert len(find_duplicates(np.concatenate(image_batches), None).pairs) == 0


def test_defect_free_objects_are_not_grouped_as_clip(rng):
    images = np.repeat(generate_scenes(1, rng, 96), 60, axis=0) + rng.integers(
        0, 8, (60, 96, 96, 3), np.uint8
    )
    for image in images[30:]:
        top, left = rng.integers(0, 84, 2)
        image[top : top + 12, left : left + 12] = 0
    assert np.bincount(find_duplicates(images, None).groups).max() <= 2


@pytest.mark.parametrize("image_size", [32, 96])
def test_noisy_stripe_classes_are_not_grouped_as_clips(image_size, rng):
    rows, columns = np.indices((image_size, image_size, 3))[:2] * 25 / image_size
    angles = np.repeat(np.arange(6) * np.pi / 6, 20)
    waves = np.stack(
        [np.sin(rows * np.sin(angle) + columns * np.cos(angle) + rng.uniform(0, 7)) for angle in angles]
    )
    assert len(find_duplicates(rng.normal(128 + 70 * waves, 10).astype(np.uint8), None).pairs) == 0


def test_clips_and_reoriented_duplicates_do_not_span_splits(rng, tmp_path):
    scenes_by_path = {}
    for scene_index, scene in enumerate(generate_scenes(10, rng)):
        (directory := tmp_path / "ab"[scene_index % 2]).mkdir(exist_ok=True)
        reoriented_images = [orient_image(scene[:100, :150], orientation) for orientation in (0, 1, 5)]
        for image in generate_clip(scene, "still", 20, rng, 160) if scene_index < 6 else reoriented_images:
            Image.fromarray(image).save(path := directory / f"{rng.integers(1 << 40):x}.jpg")
            scenes_by_path[str(path)] = scene_index
    dataset = open_data(tmp_path).resplit(duplicates="pixels")
    expected_groups = [scenes_by_path[path] for path in dataset.paths]
    assert (
        len(set(dataset.groups))
        == len(set(zip(expected_groups, dataset.partition.split_names, strict=True)))
        == 10
    )


def test_match_originals_finds_frames_and_reoriented_duplicates(rng):
    clips = [generate_clip(scene, "pan", 40, rng, 48) for scene in generate_scenes(8, rng)]
    still_images = generate_scenes(20, rng, 48)
    training_images = np.concatenate([*(frames[:20] for frames in clips[:6]), still_images[:10]])
    new_images = np.concatenate(
        [clips[0][20:], [orient_image(image, 6) for image in still_images[:3]], *clips[6:], still_images[10:]]
    )
    training_dataset, new_dataset = (
        ImageDataset(images, np.arange(len(images)) % 2) for images in (training_images, new_images)
    )
    assert np.flatnonzero(
        new_dataset.duplicate_index.match_originals(training_dataset.store, np.arange(len(training_dataset)))
    ).tolist() == list(range(23))
