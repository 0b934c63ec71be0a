"""Measure the accuracy and scaling of the duplicate search on real and synthetic data.

    python -m benchmarks.audit DATA_DIRECTORY [--fashion DIRECTORY] [--only SECTION ...]

The pixels and features of the real datasets stay in visionkit's cache, so a second run only repeats the
search. Times are CPU seconds of that search. Its thresholds were tuned on these same datasets and generators,
so the results are not an independent test.

BUSI's published groups include neighbouring frames of a scan. The exposure series of the magnetic tiles are
inferred from file names, and many pairs across series show the same tile. The other real datasets have no
ground truth.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import visionkit
from benchmarks.synthetic_clips import CLIP_KINDS, generate_clip, paste_objects
from benchmarks.synthetic_duplicates import ALTERATIONS, alter_image, reorient_image
from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.duplicates import find_duplicates
from visionkit.utils.csv_files import read_csv

SUITE = ("beans", "chest_xray", "commutators", "flowers", "land_use", "solar_cells")
SECTIONS = ("real", "small", "duplicates", "clips", "scaling", "labels")


def count_grouped_pairs(*groupings: Any) -> int:
    """Count the pairs of images that share a group in all `groupings`, each of shape (num_images,)."""
    return sum(size * (size - 1) // 2 for size in Counter(zip(*groupings, strict=True)).values())


def measure_search(name: str, images: ImageDataset | np.ndarray, true_groups: Any = None) -> None:
    """Search a dataset as the audit does, or an array by pixels only, and print the result."""
    if isinstance(images, ImageDataset):
        images.duplicate_index.get_features("near")  # Fill the cache, so that the timing excludes it.
    start_time = time.process_time()
    duplicates = (
        images.duplicate_index.find_duplicates("near")
        if isinstance(images, ImageDataset)
        else find_duplicates(images, None)
    )
    seconds = time.process_time() - start_time
    groups = duplicates.groups
    text = f"{name}: {len(groups):,} images, {groups.max() + 1:,} groups of up to {np.bincount(groups).max()}"
    if true_groups is not None:
        true_positives = count_grouped_pairs(groups, true_groups)
        true_sizes = Counter(true_groups)
        overlaps = Counter(zip(groups, true_groups, strict=True))
        complete_count = sum(1 < size == true_sizes[group] for (_, group), size in overlaps.items())
        text += f"; {complete_count} of {sum(size > 1 for size in true_sizes.values())} true groups complete"
        text += f", {true_positives:,} of {count_grouped_pairs(true_groups):,} true pairs"
        text += f" and {count_grouped_pairs(groups) - true_positives} other pairs"
    print(f"{text}; {len(duplicates.pairs):,} pairs stored, {seconds:.1f} s", flush=True)


def resize_images(images: Any, size: int) -> np.ndarray:
    return np.stack(
        [Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR) for image in images]
    )


def measure_real_datasets(data_directory: Path, photos: ImageDataset) -> None:
    busi = open_data(data_directory / "busi/fold0.csv")
    measure_search("BUSI", busi, busi.user_groups)
    paths, series = list_tile_series(data_directory / "magnetic_tile")
    measure_search("Magnetic tile series", ImageDataset(paths, [path.parent.name for path in paths]), series)
    measure_search("Cats and dogs", photos)
    for name in SUITE:
        measure_search(name, open_data(data_directory / f"suite/{name}.csv"))


def measure_small_images(fashion_root: Path, scenes: np.ndarray) -> None:
    from sklearn.datasets import load_digits

    digits = (load_digits().images * 255 / 16).astype(np.uint8)[..., None]
    fashion = np.asarray(open_data("fashion_mnist", root=fashion_root).store.images).reshape(-1, 28, 28, 1)
    for name, images in (("Digits", digits), ("Fashion-MNIST", fashion[:7000]), ("Fashion-MNIST", fashion)):
        measure_search(name, images)
    datasets = {"Digits": digits, "Fashion-MNIST": fashion[:2000], "Photos": resize_images(scenes, 32)}
    alterations = ("re-saved", "resized", "differently exposed")
    for (name, images), alteration, reorient in itertools.product(
        datasets.items(), alterations, (False, True)
    ):
        rng = np.random.default_rng(1)
        size = images.shape[1]
        duplicates = [
            alter_image(Image.fromarray(image.squeeze()), alteration, rng) for image in images[:200]
        ]
        title = f"{name}, {size} px, {alteration}"
        if reorient:
            duplicates = [reorient_image(image, rng) for image in duplicates]
            title += ", reoriented"
        pixels = resize_images(map(np.asarray, duplicates), size)
        combined = np.concatenate([images, pixels[..., : images.shape[3]]])
        measure_search(title, combined, [*range(len(images)), *range(200)])


def measure_synthetic_duplicates(photos: ImageDataset, temporary_directory: Path) -> None:
    for reorient in (False, True):
        rng = np.random.default_rng(1)
        source_indices = rng.permutation(len(photos))[:500].tolist()
        paths = list(photos.paths)
        for number, index in enumerate(source_indices):
            duplicate = alter_image(Image.open(paths[index]), ALTERATIONS[number % len(ALTERATIONS)], rng)
            paths.append(str(temporary_directory / f"{reorient}{number}.jpg"))
            (reorient_image(duplicate, rng) if reorient else duplicate).save(paths[-1], quality=95)
        dataset = ImageDataset(paths, np.arange(len(paths)) % 2)
        true_groups = [*range(len(photos)), *source_indices]
        title = "Synthetic duplicates, reoriented" if reorient else "Synthetic duplicates"
        measure_search(title, dataset, true_groups)
        pixels = np.asarray(dataset.store.get_pixels(dataset.store.audit_preprocessing))
        measure_search(f"{title}, pixels only", pixels, true_groups)


def measure_clips(name: str, clips: list[np.ndarray]) -> None:
    true_groups = np.repeat(range(len(clips)), [len(frames) for frames in clips])
    order = np.random.default_rng(0).permutation(len(true_groups))
    measure_search(name, np.concatenate(clips)[order], true_groups[order].tolist())


def measure_synthetic_clips(scenes: np.ndarray) -> None:
    rng = np.random.default_rng(7)
    for size, kind in itertools.product((224, 32), CLIP_KINDS):
        indices = rng.choice(len(scenes), 20, replace=False)
        measure_clips(f"{kind}, {size} px", [generate_clip(scenes[i], kind, 25, rng, size) for i in indices])
    for background_count in (1, 3, 20):
        batches = np.split(scenes[-600:], background_count)
        images = [paste_objects(scene, batch, rng) for scene, batch in zip(scenes, batches, strict=False)]
        measure_search(f"Different objects on {background_count} backgrounds", np.concatenate(images))


def measure_scaling(scenes: np.ndarray) -> None:
    for frame_count in (25, 100, 250):
        rng = np.random.default_rng(8)
        kinds = itertools.cycle(CLIP_KINDS)
        clips = [generate_clip(scene, next(kinds), frame_count, rng) for scene in scenes[:20]]
        measure_clips("20 clips of all kinds", clips)


def measure_label_noise(photos: ImageDataset, temporary_directory: Path) -> None:
    flipped_indices = np.random.default_rng(0).permutation(len(photos))[: len(photos) // 20]
    labels = photos.labels.copy()
    labels[flipped_indices] = 1 - labels[flipped_indices]
    run = visionkit.train((photos.paths, labels), temporary_directory / "run")
    top_paths = {row["path"] for row in read_csv(run.folder / "suspect_labels.csv")[: len(photos) * 6 // 100]}
    detected_count = sum(photos.paths[index] in top_paths for index in flipped_indices)
    print(f"Flipped labels: {detected_count} of {len(flipped_indices)} rank in the top 6%")


def list_tile_series(directory: Path) -> tuple[list[Path], list[int]]:
    """Return the image paths and the exposure series index of each.

    Within a class, a series ends where the exposure number in the file name stops increasing.
    """
    paths = sorted(directory.glob("*/*.jpg"), key=lambda path: (path.parent, int(path.stem.split("_")[-1])))
    series = [0]
    for previous, path in itertools.pairwise(paths):
        starts_series = path.parent != previous.parent or path.name[3] <= previous.name[3]
        series.append(series[-1] + 1 if starts_series else series[-1])
    return paths, series


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    photos = open_data(options.data / "cats_and_dogs_filtered")
    scenes = np.asarray(photos.store.get_pixels(photos.store.audit_preprocessing))[1000:]
    with tempfile.TemporaryDirectory() as directory:
        sections = {
            "real": lambda: measure_real_datasets(options.data, photos),
            "small": lambda: measure_small_images(options.fashion, scenes),
            "duplicates": lambda: measure_synthetic_duplicates(photos, Path(directory)),
            "clips": lambda: measure_synthetic_clips(scenes),
            "scaling": lambda: measure_scaling(scenes),
            "labels": lambda: measure_label_noise(photos, Path(directory)),
        }
        for name in options.only:
            sections[name]()


if __name__ == "__main__":
    main()
