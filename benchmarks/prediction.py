"""Compare the process time of `visionkit predict` with a plain PyTorch loop over ResNet-18.

    python -m benchmarks.prediction JPEG_DIRECTORY MODEL... [--count 1000]

Each MODEL is a run directory or an export. Every process is timed on one file and on `--count` files, which
gives its startup time, its time for each image, and from those its time for 1,000 files. The clock is CPU
time, which other jobs disturb less. Set OMP_NUM_THREADS=1 to measure one core.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision

from benchmarks.baselines import predict_pytorch


def measure_cpu_seconds(arguments: list[object], paths: list[Path]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, "-m", *map(str, [*arguments, *paths])], text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert len(output.splitlines()) == len(paths)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    paths = sorted(options.images.rglob("*.jpg"))[: options.count]
    print("| Model | One file, s | Each further file, ms | 1,000 files, s | Speed-up |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        weights_path = Path(directory, "baseline.pt")
        torch.save(torchvision.models.resnet18().state_dict(), weights_path)
        commands = {"plain loop": [predict_pytorch.__name__, weights_path]}
        commands |= {path: ["visionkit", "predict", path, "--device", "cpu"] for path in options.models}
        baseline_seconds = None
        for name, command in commands.items():
            startup_seconds = measure_cpu_seconds(command, paths[:1])
            image_seconds = (measure_cpu_seconds(command, paths) - startup_seconds) / (len(paths) - 1)
            seconds = startup_seconds + 999 * image_seconds
            baseline_seconds = baseline_seconds or seconds
            times = f"{startup_seconds:.1f} | {1000 * image_seconds:.1f} | {seconds:.1f}"
            print(f"| {name} | {times} | {baseline_seconds / seconds:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
