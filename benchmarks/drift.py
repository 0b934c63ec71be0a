"""Measure the false alarm rate, detection rate and cost of drift detection.

    python -m benchmarks.drift RUN...

Each run's test images are measured once for each condition, and batches of 100 are drawn from them.
"""

import argparse
import csv
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import visionkit
from visionkit.deploy.drift import evaluate_drift, measure_images
from visionkit.evaluation.drift import ImageMeasurements
from visionkit.images import prepare

BATCH_SIZE = 100
BATCH_COUNT = 100
MAX_IMAGE_COUNT = 240
MAX_CORRUPTED_COUNT = 120


def compress_image(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=20)
    return Image.open(buffer).convert("RGB")


CORRUPTIONS = {
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "jpeg_20": compress_image,
}


def measure(predictor, images):
    batches = []
    for start in range(0, len(images), 16):
        chunk = images[start : start + 16]
        pixels = np.stack([prepare(image, predictor.preprocessing) for image in chunk])
        sizes = [image.size for image in chunk]
        batches.append(measure_images(predictor.card, pixels, sizes, *predictor.backend(pixels)))
    return ImageMeasurements(*map(np.concatenate, zip(*batches, strict=True)))


def measure_run(run):
    """Return the predictor, the test rows, and the measurements of each condition."""
    with open(Path(run) / "split.csv", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:MAX_IMAGE_COUNT]]
    images = [Image.open(row["path"]).convert("RGB") for row in rows]
    predictor = visionkit.load(run)
    measurements = {"unchanged": measure(predictor, images)}
    for name, corrupt_image in CORRUPTIONS.items():
        measurements[name] = measure(predictor, [*map(corrupt_image, images[:MAX_CORRUPTED_COUNT])])
    return predictor, rows, measurements


def evaluate_batches(model_card, rows, measurements):
    """Return the results of `BATCH_COUNT` batches for each condition."""
    rng = np.random.default_rng(0)
    groups = np.unique([row["group"] or row["path"] for row in rows], return_inverse=True)[1]
    labels = np.array([model_card.classes.index(row["label"]) for row in rows])

    def draw_random(count):
        return rng.permutation(count)[:BATCH_SIZE]

    def draw_class_mix(count):
        class_mask = rng.permutation(labels.max() + 1) % 2 == 0
        return rng.permutation(np.flatnonzero(class_mask[labels]))[:BATCH_SIZE]

    samplers = {
        "whole_groups": lambda count: np.argsort(rng.permutation(count)[groups])[:BATCH_SIZE],
        "10_bursts": lambda count: rng.permutation(count)[:10].repeat(10),
        "class_mix": draw_class_mix,
    }
    results = {}
    for name in ["unchanged", *samplers, *CORRUPTIONS]:
        images = measurements.get(name, measurements["unchanged"])
        batches = (samplers.get(name, draw_random)(len(images.statistics)) for _ in range(BATCH_COUNT))
        results[name] = [
            evaluate_drift(model_card, [ImageMeasurements(*(values[batch] for values in images))])
            for batch in batches
            if len(batch) >= 10
        ]
    return results


def measure_cost(predictor, paths):
    """Return the CPU time of `detect_drift` relative to `predict`."""
    seconds = {}
    for function in (predictor.predict, predictor.detect_drift) * 2:
        start_time = time.process_time()
        function(paths)
        seconds[function] = time.process_time() - start_time
    return seconds[predictor.detect_drift] / seconds[predictor.predict]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="Multi-class runs whose images are files.")
    for run in parser.parse_args().runs:
        predictor, rows, measurements = measure_run(run)
        results = evaluate_batches(predictor.card, rows, measurements)
        rates = {name: np.mean([result.drifted for result in items]) for name, items in results.items()}
        rates["class_mix_as_appearance"] = np.mean(
            [item.kind == "appearance" for item in results["class_mix"]]
        )
        cost = measure_cost(predictor, [row["path"] for row in rows[:BATCH_SIZE]])
        print(run, *(f"{name} {rate:.0%}," for name, rate in rates.items()), f"cost {cost:.2f}", flush=True)


if __name__ == "__main__":
    main()
