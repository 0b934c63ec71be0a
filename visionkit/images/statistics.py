"""Photometric statistics of an image, which reveal a change of camera, lighting or encoding."""

import math

import numpy as np

from visionkit.images.preprocessing import Preprocessing

# The property that each value of `compute_image_statistics` measures.
STATISTIC_NAMES = (
    "brightness", "brightness", "contrast", "color", "color", "sharpness", "compression", "size", "size",
)  # fmt: skip
_JPEG_BLOCK_SIZE = 8
# In gray levels. It keeps rounding errors in a flat region from counting as steps.
_GRADIENT_FLOOR = 2
# The `asinh` of the scaled blockiness has about the range of the logarithms, since they share one tolerance.
_BLOCKINESS_SCALE = 16
_SAMPLE_STRIDE = 3


def compute_image_statistics(
    pixels: np.ndarray, original_size: tuple[int, int], preprocessing: Preprocessing
) -> list[float]:
    """Return the `STATISTIC_NAMES` of the uint8 model input `pixels`, of shape (height, width, channels).

    All but `compression` are logarithms, so that a gain changes those of every image by the same amount.
    """
    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    gray = planes.sum(axis=0) / len(planes)
    sample = np.sort(gray[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE], axis=None) + 1
    brightness = sample.mean()
    highlights = sample[int(0.995 * len(sample))]
    channel_means = planes[:, ::_SAMPLE_STRIDE].mean(axis=(1, 2)) + 1
    energies = np.full(2, 1e-3)
    blockiness = 0.0
    # Each direction is measured along a sample of the lines, which is enough for a mean and much faster.
    line_samples = (gray[::_SAMPLE_STRIDE].T.copy(), gray[:, ::_SAMPLE_STRIDE].copy())
    for rows, original_length in zip(line_samples, original_size, strict=True):
        scale = original_length / len(rows)
        if preprocessing.crop_from:
            scale = min(original_size) / preprocessing.crop_from
        # An upscaled image is compared at its original resolution, or only the interpolation is measured.
        lag = max(1, min(int(1 / scale), len(rows) // 3))
        gradients = rows[lag:] - rows[:-lag]
        curvatures = gradients[lag:] - gradients[:-lag]
        energies += [np.einsum("ij,ij->", values, values) / rows.size for values in (gradients, curvatures)]
        blockiness += _measure_blockiness(rows, scale, original_length)
    return [
        math.log(brightness),
        math.log(highlights),
        math.log(sample.std() / brightness + 0.01),
        *np.log(channel_means[[0, -1]] / channel_means.mean()).tolist(),
        math.log(energies[1] / energies[0]),
        math.asinh(_BLOCKINESS_SCALE * blockiness),
        *map(math.log, original_size),
    ]


def _measure_blockiness(rows: np.ndarray, scale: float, original_length: int) -> float:
    """Return how much the steps between the (num_rows, length) `rows` concentrate on JPEG block edges."""
    gradients = np.diff(rows, axis=0)
    magnitudes = np.abs(gradients)
    # A step is a gradient that its neighbors do not predict. Relative to them, it shows in texture too.
    residuals = np.abs(2 * gradients[1:-1] - gradients[:-2] - gradients[2:])
    steps = (residuals / (magnitudes[:-2] + magnitudes[1:-1] + magnitudes[2:] + _GRADIENT_FLOOR)).mean(axis=1)
    offsets = np.arange(len(steps)) - (len(steps) - 1) / 2
    positions = offsets * scale + original_length / 2
    total = float(steps.sum())
    waves = np.cos(2 * np.pi / _JPEG_BLOCK_SIZE * positions)
    centered_steps = steps - total / max(len(steps), 1)
    return float(centered_steps @ waves) / (total + 1e-3)
