"""Measure the time and private memory of `visionkit train --epochs 1` by dataset size (Linux only).

python -m benchmarks.scale [--images 10000 100000] [--device cpu]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

IMAGE_SIZE = 16


def write_images(root: Path, image_count: int, class_count: int) -> None:
    """Write one directory per class. Each image is its class's random pattern plus strong noise."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 96, (class_count, 4, 4, 3), np.uint8)
    patterns = patterns.repeat(IMAGE_SIZE // 4, 1).repeat(IMAGE_SIZE // 4, 2)
    shape = image_count // class_count, IMAGE_SIZE, IMAGE_SIZE, 3
    for label, pattern in enumerate(patterns):
        (root / str(label)).mkdir(parents=True)
        for index, noise in enumerate(rng.integers(0, 160, shape, np.uint8)):
            Image.fromarray(pattern + noise).save(root / str(label) / f"{index}.png", compress_level=0)


def get_private_bytes(process: psutil.Process) -> int:
    """Return the resident memory excluding mapped files, whose pages the kernel can evict at any time."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure_training(image_count: int, class_count: int, use_cache: bool, device: str) -> str:
    """Train on generated images, and return the measurements as a Markdown table row."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_images(root / "data", image_count, class_count)
        variables = {"VISIONKIT_CACHE": str(root / "cache"), "VISIONKIT_CACHE_GB": "20" if use_cache else "0"}
        command = ["train", root / "data", "--out", root / "run", "--epochs", "1", "--device", device]
        start_time = time.perf_counter()
        peak_bytes = 0
        cpu_seconds = 0.0
        process = psutil.Popen(
            [sys.executable, "-m", "visionkit", *command],
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, get_private_bytes(process))
                cpu_seconds = sum(process.cpu_times()[:2])
            time.sleep(0.05)
        seconds = time.perf_counter() - start_time
        accuracy = json.loads((root / "run" / "metrics.json").read_text())["test"]["accuracy"]
    return (
        f"| {image_count:,} | {class_count:,} | {'cached' if use_cache else 'streamed'} | {seconds:.0f} "
        f"| {cpu_seconds:.0f} | {1000 * cpu_seconds / image_count:.2f} | {peak_bytes / 1e9:.2f} "
        f"| {accuracy:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print("| Images | Classes | Pixels | Seconds | CPU seconds | CPU ms per image | Private GB | Accuracy |")
    print("|--:|--:|---|--:|--:|--:|--:|--:|")
    cases = [(image_count, 10, True) for image_count in options.images]
    cases += [(options.images[0], 10, False), (2 * options.images[0], 1000, True)]
    for case in cases:
        print(measure_training(*case, options.device), flush=True)


if __name__ == "__main__":
    main()
