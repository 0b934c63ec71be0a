"""Time the public functions that have no corresponding command, on a small and a large input.

    python -m benchmarks.functions

Each time is the minimum of two calls, so it excludes imports. A plot's time includes rendering it as a PNG.
"""

import io
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from visionkit import Engine, build, evaluation, plots, read_image
from visionkit.datasets import open_data
from visionkit.evaluation.arrays import softmax
from visionkit.images import Preprocessing, image_size, prepare
from visionkit.models import grad_cam


class Workload(NamedTuple):
    prediction_count: int
    class_count: int
    jpeg_size: tuple[int, int]
    array_count: int
    batch_size: int


SMALL_WORKLOAD = Workload(200, 3, (500, 375), 200, 8)
LARGE_WORKLOAD = Workload(50_000, 100, (4000, 3000), 20_000, 64)


def build_calls(workload: Workload) -> dict[str, Callable[[], Any]]:
    prediction_count, class_count, jpeg_size, array_count, batch_size = workload
    rng = np.random.default_rng(0)
    classes = [*map(str, range(class_count))]
    labels = rng.integers(class_count, size=prediction_count)
    logits = rng.standard_normal((prediction_count, class_count)) + 3 * np.eye(class_count)[labels]
    probabilities = softmax(logits)
    predictions = logits.argmax(1)
    groups = np.arange(prediction_count) // 3
    confusion = evaluation.score(labels, probabilities, classes).confusion
    buffer = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize(jpeg_size).save(
        buffer, "JPEG"
    )
    jpeg = buffer.getvalue()
    images = np.stack([prepare(jpeg, Preprocessing())] * batch_size)
    arrays = rng.integers(256, size=(array_count, 32, 32, 3), dtype=np.uint8)
    engine = Engine(build("model", "compact_convnet", num_classes=2), progress=False)
    resnet = build("model", "resnet18", num_classes=2)
    inputs = torch.rand(batch_size, 3, 224, 224)
    return {
        "read_image": lambda: read_image(jpeg),
        "image_size": lambda: image_size(jpeg),
        "prepare": lambda: prepare(jpeg, Preprocessing()),
        "open_data, with its split": lambda: open_data((arrays, labels[:array_count] % 2)).splits,
        "Engine.predict": lambda: engine.predict(arrays),
        "grad_cam": lambda: grad_cam(resnet, inputs),
        "score": lambda: evaluation.score(labels, probabilities, classes, groups=groups),
        "paired_difference": lambda: evaluation.paired_difference(
            labels, predictions, np.roll(predictions, 1), class_count, groups
        ),
        "fit_temperature": lambda: evaluation.fit_temperature(logits, labels),
        "reliability": lambda: evaluation.reliability(labels, probabilities),
        "choose_threshold": lambda: evaluation.choose_threshold(
            probabilities[:, 0], labels == 0, sensitivity=0.9
        ),
        "rank_label_errors": lambda: evaluation.rank_label_errors(labels, probabilities),
        "plots.confusion_matrix": lambda: plots.confusion_matrix(confusion, classes),
        "plots.roc_curves": lambda: plots.roc_curves(labels, probabilities, classes),
        "plots.calibration": lambda: plots.calibration(labels, probabilities),
        "plots.prediction_grid": lambda: plots.prediction_grid(images, ["0"] * batch_size),
    }


def time_call(call: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    if isinstance(result := call(), Figure):
        result.savefig(io.BytesIO(), format="png")
    return time.perf_counter() - start_time


def main() -> None:
    small_calls = build_calls(SMALL_WORKLOAD)
    large_calls = build_calls(LARGE_WORKLOAD)
    print(f"Small: {SMALL_WORKLOAD}\nLarge: {LARGE_WORKLOAD}\n")
    print("| Function | Small, ms | Large, ms |\n|---|--:|--:|")
    for name in small_calls:
        times = (min(time_call(call), time_call(call)) for call in (small_calls[name], large_calls[name]))
        print(f"| {name} | {' | '.join(f'{1000 * seconds:,.1f}' for seconds in times)} |", flush=True)


if __name__ == "__main__":
    main()
