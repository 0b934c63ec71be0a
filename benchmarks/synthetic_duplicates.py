"""Generators of near-duplicate images, for measuring the recall of the duplicate search."""

import io

import numpy as np
from PIL import Image, ImageDraw

ALTERATIONS = ("re-saved", "resized", "slightly cropped", "annotated", "differently exposed")


def alter_image(image: Image.Image, alteration: str, rng: np.random.Generator) -> Image.Image:
    """Return an RGB copy of `image` with one of `ALTERATIONS` applied at a strength drawn from `rng`."""
    functions = (_recompress_image, _resize_image, _crop_image, _annotate_image, _adjust_exposure)
    return dict(zip(ALTERATIONS, functions, strict=True))[alteration](image.convert("RGB"), rng)


def reorient_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return `image` in one of its seven other orientations (flips and 90-degree rotations)."""
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def _recompress_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=int(rng.integers(30, 91)))
    return Image.open(buffer).convert("RGB")


def _resize_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    scale = rng.uniform(0.35, 1.5)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC)


def _crop_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Crop up to 10% from each edge, independently."""
    left, top, right, bottom = (rng.uniform(0, 0.1, 4) * (image.size * 2)).round().astype(int).tolist()
    return image.crop((left, top, image.width - right, image.height - bottom))


def _annotate_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Draw a bounding box, a measurement line and a caption on a copy of `image`."""
    annotated = image.copy()
    image_size = min(image.size)
    draw = ImageDraw.Draw(annotated)
    colour = ("white", "yellow", "red", "lime")[rng.integers(4)]
    width = max(1, image_size // 100)
    corner = rng.uniform(0.05, 0.5, 2) * image.size
    draw.rectangle([*corner, *(corner + rng.uniform(0.2, 0.45, 2) * image.size)], outline=colour, width=width)
    draw.line(list(rng.uniform(0.1, 0.9, 4) * (image.size * 2)), fill=colour, width=width)
    x, y = rng.uniform(0, (0.5, 0.9)) * image.size
    draw.text((x, y), f"Case {rng.integers(10_000)}", fill=colour, font_size=max(6, image_size // 12))
    return annotated


def _adjust_exposure(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply a gain of 0.6 to 1.4, which may clip highlights, and a gamma of 0.75 to 1.33."""
    gain = rng.uniform(0.6, 1.4)
    gamma = np.exp(rng.uniform(-0.29, 0.29))
    curve = np.clip(255 * gain * np.linspace(0, 1, 256) ** gamma, 0, 255).round().astype(int)
    return image.point(curve.tolist() * 3)
