import io

import numpy as np
from PIL import Image

from benchmarks.synthetic_clips import generate_clip, generate_image
from visionkit.images import Preprocessing, find_images, prepare
from visionkit.runs.perceptual_hash import compute_perceptual_hashes, match_perceptual_hashes


def test_perceptual_hash_matches_stored_format():
    pixels = (np.arange(24 * 24, dtype=np.int64) ** 3 % 251).reshape(1, 24, 24, 1).astype(np.uint8)
    assert (
        compute_perceptual_hashes(pixels)
        == compute_perceptual_hashes(pixels.repeat(3, axis=3))
        == ["a535a2ee4d15e55e279bd5ed3ade1266aac01d803d305886728fbe0d45f77388"]
    )


def test_blank_images_have_no_matches():
    hashes = compute_perceptual_hashes(np.full((2, 32, 32, 3), 77, np.uint8))
    assert (hashes, match_perceptual_hashes(hashes, hashes)) == (["", ""], [[], []])


def test_shared_background_causes_no_false_matches():
    rng = np.random.default_rng(0)
    pixels = np.tile(rng.integers(0, 200, (8, 8, 1), np.uint8).repeat(8, 0).repeat(8, 1), (200, 1, 1, 1))
    pixels += rng.integers(0, 8, pixels.shape, np.uint8)
    assert not any(
        match_perceptual_hashes(
            compute_perceptual_hashes(pixels[:100]), compute_perceptual_hashes(pixels[100:])
        )
    )


def test_video_frame_matches_only_same_clip():
    rng = np.random.default_rng(0)
    clips = [generate_clip(np.asarray(generate_image(rng)), "still", 41, rng, 64) for _ in range(9)]
    reference_hashes = compute_perceptual_hashes(np.concatenate([frames[1:] for frames in clips[:8]]))
    matches = match_perceptual_hashes(
        compute_perceptual_hashes(np.stack([frames[0] for frames in clips])), reference_hashes
    )
    assert [{row // 40 for row in rows} for rows in matches] == [*({index} for index in range(8)), set()]


def test_reencoded_images_match_and_unrelated_images_do_not(shared_data):
    files = find_images(shared_data / "cats_and_dogs_filtered" / "validation")[::3]

    def downscale_to_jpeg(path):
        image = Image.open(path)
        buffer = io.BytesIO()
        image.resize((image.width // 2, image.height // 2)).save(buffer, "JPEG", quality=60)
        return buffer.getvalue()

    def hash_images(images, size):
        return compute_perceptual_hashes(np.stack([prepare(image, Preprocessing(size)) for image in images]))

    reference_hashes = hash_images(files[:200], 224)
    assert match_perceptual_hashes(
        hash_images(map(downscale_to_jpeg, files[:200]), 96), reference_hashes
    ) == [[index] for index in range(200)]
    assert not any(match_perceptual_hashes(hash_images(files[200:], 224), reference_hashes))
