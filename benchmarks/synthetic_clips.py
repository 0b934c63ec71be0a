"""Generators of synthetic clips, bursts and slice stacks, and of distinct images with a shared background."""

from collections.abc import Iterator

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

CLIP_KINDS = (
    "still", "pan", "stop and go", "zoom", "exposure drift", "moving object", "burst", "burst with motion",
    "slices",
)  # fmt: skip


def generate_image(rng: np.random.Generator, image_size: int = 224) -> Image.Image:
    """Generate an RGB image of multi-scale noise, which has structure at every scale as a photo does."""
    layers = [
        Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).resize((image_size, image_size))
        for size in (3, 5, 12, 40)
    ]
    return Image.fromarray(np.average(layers, axis=0, weights=(3, 3, 2, 1)).astype(np.uint8))


def generate_clip(
    scene: np.ndarray, kind: str, frame_count: int, rng: np.random.Generator, image_size: int = 224
) -> np.ndarray:
    """Generate uint8 frames of an RGB `scene`, of shape (frame_count, image_size, image_size, 3).

    The frames have sensor noise with a standard deviation of 1 to 6 grey levels.
    """
    if kind == "slices":
        frames = _generate_slices(frame_count, rng)
    else:
        frames = _generate_frames(scene, kind, frame_count, rng)
    sigma = rng.uniform(1, 6)
    clip = np.empty((frame_count, image_size, image_size, 3), np.uint8)
    # Sampling new noise for each frame would dominate the run time, so the frames slice one buffer.
    noise_buffer = sigma * rng.standard_normal(8 * clip[0].size, np.float32)
    for index, frame in enumerate(frames):
        start = rng.integers(7 * clip[0].size)
        noise = noise_buffer[start : start + clip[0].size].reshape(image_size, image_size, 3)
        resized = cv2.resize(frame, (image_size, image_size), interpolation=cv2.INTER_AREA)
        clip[index] = (resized + noise).clip(0, 255)
    return clip


def paste_objects(background: np.ndarray, objects: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Paste each of `objects` near the centre of a copy of `background`, at a third of its size.

    Simulates a fixed camera. The result has shape (num_objects, height, width, 3).
    """
    size = len(background) // 3
    frames = np.repeat(background[None], len(objects), axis=0)
    for frame, image in zip(frames, objects, strict=True):
        top, left = rng.integers(size * 4 // 5, size * 6 // 5, 2)
        resized = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
        frame[top : top + size, left : left + size] = resized
        frame[:] = (frame + 2 * rng.standard_normal(frame.shape, np.float32)).clip(0, 255)
    return frames


def _generate_frames(
    scene: np.ndarray, kind: str, frame_count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield crops of shape (224, 224, 3) from `scene`, which is first resized to 352 px."""
    scene = cv2.resize(scene, (352, 352), interpolation=cv2.INTER_CUBIC)
    sprite_size = int(rng.integers(20, 70))
    heading = rng.uniform(0, 2 * np.pi)
    sprite = cv2.resize(rng.integers(0, 256, (3, 3, 3), np.uint8), (sprite_size, sprite_size))
    direction = np.array([np.cos(heading), np.sin(heading)])
    for time in np.linspace(-1, 1, frame_count):
        source = scene
        offset = np.zeros(2)
        angle = 0.0
        scale = 1.0
        if kind == "pan":
            offset = 60 * time * direction
        if kind == "stop and go":
            offset = 5 * np.round(4 * time) * direction
        if kind == "zoom":
            scale = 1.3**time
        if kind.startswith("burst"):
            offset = rng.normal(0, 3, 2)
            angle = rng.normal(0, 1)
            scale = rng.normal(1, 0.01)
        if kind in ("moving object", "burst with motion"):
            source = scene.copy()
            top, left = (176 - sprite_size / 2 + 70 * time * direction).astype(int)
            source[top : top + sprite_size, left : left + sprite_size] = sprite
        transform = cv2.getRotationMatrix2D((176, 176), angle, scale)
        transform[:, 2] += offset - 64
        frame = cv2.warpAffine(source, transform, (224, 224))
        yield cv2.convertScaleAbs(frame, alpha=1.4**time) if kind == "exposure drift" else frame


def _generate_slices(slice_count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield slices of shape (224, 224, 3) through a random volume.

    All volumes share one circular mask. The first and last slices are uncorrelated.
    """
    depth = 32
    sigmas = rng.uniform(0.7, 1.4) * np.array([1, 3])
    layers = [
        gaussian_filter(rng.standard_normal((depth, 56, 56), np.float32), (2.5, sigma, sigma))
        for sigma in sigmas
    ]
    volume = 128 + 28 * sum(layer / layer.std() for layer in layers)
    radius = np.hypot(*(np.indices((224, 224)) - 112))
    for position in np.linspace(0, depth - 1.001, slice_count):
        index = int(position)
        fraction = float(position % 1)
        interpolated = (1 - fraction) * volume[index] + fraction * volume[index + 1]
        resized = cv2.resize(interpolated, (224, 224), interpolation=cv2.INTER_CUBIC)
        yield cv2.cvtColor((resized * (radius < 100)).clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)
