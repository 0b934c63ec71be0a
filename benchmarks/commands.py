"""Time each command as a new process with an empty data cache, on a small and a large input.

    python -m benchmarks.commands DATA_DIRECTORY [--only PATTERN]

The inputs are 60 and 3,000 photos of cats and dogs; `masks` takes 78 and 780 BUSI images. Commands that
need a run use the output of `train`, and `update` adds 20 photos. `benchmarks.serving` covers `serve`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageOps

from visionkit.images import find_images, find_masks, without_masks

COMMANDS = {
    "train": "train photos --out run",
    "audit": "audit photos --out audit.html",
    "preview": "preview photos --out preview.png",
    "masks": "masks scans --sheet grid.png --blend blends",
    "export, fp32": "export run --out fp32.onnx",
    "export, int8": "export run --out int8.onnx --precision int8",
    "predict, run": "predict run photos --csv predictions.csv",
    "predict, export": "predict fp32.onnx photos --csv predictions.csv",
    "evaluate, run": "evaluate run photos",
    "evaluate, export": "evaluate fp32.onnx photos",
    "update": "update run new_photos --out updated",
    "compare": "compare run updated",
    "prune": "prune run --out pruned --epochs 1",
    "summary": "summary resnet18",
    "cache": "cache",
}


def copy_to_class_directories(paths: Iterable[Path], root: Path) -> None:
    for path in paths:
        (root / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.parent.name)


def write_inputs(data_directory: Path, output_directory: Path, *, is_small: bool) -> None:
    photos = find_images(data_directory / "cats_and_dogs_filtered")
    copy_to_class_directories(photos[:: 50 if is_small else 1], output_directory / "photos")
    scans = without_masks(find_images(data_directory / "busi"))[:: 10 if is_small else 1]
    scans_and_masks = (path for scan in scans for path in (scan, *find_masks(scan)))
    copy_to_class_directories(scans_and_masks, output_directory / "scans")
    for photo in photos[1::150]:
        class_directory = output_directory / "new_photos" / photo.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(Image.open(photo)).save(class_directory / photo.name)


def time_command(command: str, working_directory: Path) -> float:
    with tempfile.TemporaryDirectory() as cache_directory:
        start_time = time.perf_counter()
        result = subprocess.run(
            [sys.executable, "-m", "visionkit", *command.split()],
            cwd=working_directory,
            env=os.environ | {"VISIONKIT_CACHE": cache_directory},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            sys.exit(f"`{command}` failed:\n{result.stderr}")
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="directory that contains busi and cats_and_dogs_filtered")
    parser.add_argument("--only", default="", help="regular expression for row names, such as 'train|export'")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as small_directory, tempfile.TemporaryDirectory() as large_directory:
        directories = Path(small_directory), Path(large_directory)
        write_inputs(options.data, directories[0], is_small=True)
        write_inputs(options.data, directories[1], is_small=False)
        print("| Command | Small, s | Large, s |\n|---|--:|--:|")
        for name, command in COMMANDS.items():
            if re.search(options.only, name):
                times = (f"{time_command(command, directory):.1f}" for directory in directories)
                print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
