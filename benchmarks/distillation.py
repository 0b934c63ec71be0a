"""Compare the default run, its distilled student and the plan `small` on test macro F1.

    python -m benchmarks.distillation MANIFEST... [--runs runs/benchmark] [--labelled-fraction 0.3]

A run that exists under `--runs` is reused. With `--labelled-fraction`, the other training images lose their
labels, and only the student uses them.
"""

import argparse
import csv
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import visionkit
from visionkit.utils import progress
from visionkit.utils.csv_files import read_csv


def hide_labels(manifest: Path, output_path: Path, labelled_fraction: float) -> Path:
    """Write a copy of `manifest` in which only `labelled_fraction` of the non-test groups have labels."""
    rows = [*read_csv(manifest)]
    groups = sorted({row["group"] for row in rows if row["split"] != "test"})
    unlabelled_groups = set(
        np.random.default_rng(0).permutation(groups)[round(labelled_fraction * len(groups)) :]
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with output_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "group", "split"])
        for row in rows:
            is_hidden = row["split"] != "test" and row["group"] in unlabelled_groups
            path = manifest.resolve().parent / row["path"]
            writer.writerow([path, "" if is_hidden else row["label"], row["group"], row["split"]])
    return output_path


def measure_run(run_directory: Path, create_run: Callable[[Path], object]) -> str:
    """Return the test score of the run in `run_directory`, and its CPU time if it had to be created."""
    duration_text = ""
    if not run_directory.exists():
        start_seconds = time.process_time()
        with progress.enable_output(False):
            create_run(run_directory)
        duration_text = f" in {time.process_time() - start_seconds:.0f} CPU s"
    metrics = json.loads((run_directory / "metrics.json").read_bytes())
    return f"{100 * metrics['test']['macro_f1']:.1f}{duration_text}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--labelled-fraction", type=float)
    arguments = parser.parse_args()
    for manifest in arguments.manifests:
        directory = arguments.runs / manifest.stem
        if fraction := arguments.labelled_fraction:
            directory = arguments.runs / f"{manifest.stem}-{fraction}"
            manifest = hide_labels(manifest, directory / "labels.csv", fraction)
        train_run = partial(visionkit.train, manifest, settings={"unlabelled": False})
        distill_run = partial(visionkit.distill, directory / "teacher", settings={"unlabelled": None})
        factories = {
            "teacher": train_run,
            "student": distill_run,
            "small": partial(train_run, recipe="small"),
        }
        scores = (f"{name} {measure_run(directory / name, factory)}" for name, factory in factories.items())
        print(f"{directory.name}: {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
