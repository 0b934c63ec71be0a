"""Compare anomaly detection with anomalib's PatchCore by ROC AUC and CPU seconds.

    python -m benchmarks.anomaly DATA_DIRECTORY/suite/magnetic_tile.csv Free

Both use the same samples of the normal training images and of the test split. Each runs in a new process
with an empty data cache. anomalib must be importable, for example through PYTHONPATH.
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path

from benchmarks.multilabel import measure_cpu_time


def write_manifest(source: Path, normal_class: str, counts: list[int], destination: Path) -> None:
    with source.open(newline="") as file:
        rows = [row | {"path": (source.parent / row["path"]).resolve()} for row in csv.DictReader(file)]
    train_rows = [row for row in rows if row["split"] != "test" and row["label"] == normal_class]
    test_rows = [row for row in rows if row["split"] == "test"]
    with destination.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for split_rows, count in zip((train_rows, test_rows), counts, strict=True):
            writer.writerows(random.Random(0).sample(split_rows, min(count, len(split_rows))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("normal_class")
    parser.add_argument("--counts", type=int, nargs=2, default=[200, 240], metavar=("TRAIN", "TEST"))
    parser.add_argument("--methods", default="auto,patchcore", help="Plans, and patchcore.")
    arguments = parser.parse_args()
    for method in arguments.methods.split(","):
        with tempfile.TemporaryDirectory() as directory:
            manifest = Path(directory, "data.csv")
            write_manifest(arguments.manifest, arguments.normal_class, arguments.counts, manifest)
            command = [
                "visionkit",
                "train",
                f"--recipe={method}",
                f"--out={directory}/run",
                str(manifest),
                "--normal",
            ]
            if method == "patchcore":
                command = ["benchmarks.baselines.patchcore", str(manifest)]
            user_time, system_time, output = measure_cpu_time([*command, arguments.normal_class], directory)
            if method == "patchcore":
                scores = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
            else:
                scores = json.loads(Path(directory, "run/metrics.json").read_text())["test"]
        print(f"{method}: {scores} in {user_time:.0f} + {system_time:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
