"""Compare visionkit with fastai, Lightning and plain PyTorch by wall time, peak memory and accuracy.

    python -m benchmarks.training DATA_DIRECTORY [--baseline CHECKOUT] [--only PATTERN] [--device cuda]

Every run is a new process with an empty data cache. Each result is appended to `--results`, so an interrupted
benchmark resumes, and the table and the plot are generated from that file. The run directories are saved in
the same directory as that file.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
from matplotlib.figure import Figure
from sklearn.metrics import accuracy_score, f1_score

from visionkit.utils.csv_files import read_csv

FASTAI_MODULE = "benchmarks.baselines.train_fastai"
LIGHTNING_MODULE = "benchmarks.baselines.train_lightning"
PYTORCH_MODULE = "benchmarks.baselines.train_pytorch"
SUITE = (
    "beans", "chest_xray", "coffee_severity", "commutators", "flowers", "land_use", "magnetic_tile", "radar",
    "solar_cells", "sperm_heads",
)  # fmt: skip
BASELINES_BY_DATASET = {
    **{name: {"fastai": [FASTAI_MODULE, "--epochs=4"]} for name in SUITE},
    "busi": {
        "fastai": [FASTAI_MODULE, "--epochs=4"],
        "fastai, tuned": [FASTAI_MODULE, "--epochs=10", "--variant=tuned"],
        "Lightning": [LIGHTNING_MODULE, "--epochs=3"],
        "plain script": [PYTORCH_MODULE, "--epochs=20"],
    },
    "cats_and_dogs": {"fastai": [FASTAI_MODULE, "--epochs=1"]},
    "fashion_mnist": {"plain script": [PYTORCH_MODULE, "--epochs=25", "--variant=fashion"]},
}
CHECKOUT_METHOD = "baseline auto"  # the recipe `auto`, run from the checkout at `--baseline`


def resolve_data_path(name: str, repeat: int, options: argparse.Namespace) -> Path:
    """Return the manifest or directory that all methods train on. For BUSI, `repeat` is the fold index."""
    if name == "cats_and_dogs":
        from visionkit.datasets import open_data

        if not (path := options.results.with_name(f"{name}.csv")).exists():
            open_data(options.data / "cats_and_dogs_filtered").write_split(path)
        return path
    paths = {"busi": options.data / "busi" / f"fold{repeat}.csv", "fashion_mnist": options.fashion}
    return paths.get(name, options.data / "suite" / f"{name}.csv")


def run_process(
    arguments: list[str], cache_directory: Path, checkout: Path | None = None
) -> tuple[float, float, str]:
    """Run a Python module, and return its wall time in seconds, peak memory in GB and output.

    The memory includes child processes, and counts shared pages once.
    """
    environment = os.environ | {"VISIONKIT_CACHE": str(cache_directory)}
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        peak_bytes = 0
        process = psutil.Popen(
            [sys.executable, "-m", *arguments], stdout=output, stderr=output, env=environment, cwd=checkout
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                sizes = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
                peak_bytes = max(peak_bytes, sum(getattr(size, "pss", size.uss) for size in sizes))
                process.wait(0.5)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        return seconds, peak_bytes / 1e9, output.read()


def measure_method(name: str, method: str, repeat: int, options: argparse.Namespace) -> dict[str, Any]:
    """Train `method` on the dataset `name`, and return its record for the results file."""
    data_path = str(resolve_data_path(name, repeat, options))
    device_flag = f"--device={options.device}"
    with tempfile.TemporaryDirectory() as cache_directory:
        if method in BASELINES_BY_DATASET[name]:
            command = [*BASELINES_BY_DATASET[name][method], data_path, device_flag]
            seconds, peak_gb, output = run_process(command, Path(cache_directory))
            match = re.search(r'\{"labels.*', output)
            result = json.loads(match[0]) if match else None
        else:
            source = ["fashion_mnist", "--root", data_path] if name == "fashion_mnist" else [data_path]
            run = options.results.with_name(f"{name}-{method.replace(' ', '-')}-{repeat}")
            shutil.rmtree(run, ignore_errors=True)
            recipe = method.split()[1]
            command = ["visionkit", "train", *source, f"--out={run}", f"--recipe={recipe}", device_flag]
            checkout = options.baseline if method == CHECKOUT_METHOD else None
            seconds, peak_gb, output = run_process(command, Path(cache_directory), checkout)
            rows = read_csv(run / "predictions.csv") if (run / "metrics.json").exists() else []
            result = rows and {
                "labels": [row["label"] for row in rows],
                "predicted": [row["predicted"] for row in rows],
            }
    if not result:
        sys.exit(f"{method} failed on {name}:\n{output}")
    scores = {
        "accuracy": accuracy_score(result["labels"], result["predicted"]),
        "macro_f1": f1_score(result["labels"], result["predicted"], average="macro"),
    }
    return {"data": name, "entrant": method, "repeat": repeat, "seconds": seconds, "peak": peak_gb, **scores}


def report_results(records: list[dict[str, Any]], plot_path: Path) -> None:
    """Print and plot the mean scores over the repeats, with the time and memory of the first repeat."""
    runs: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    dataset_names = list(BASELINES_BY_DATASET)
    for record in sorted(records, key=lambda record: (dataset_names.index(record["data"]), record["repeat"])):
        runs[record["data"]][record["entrant"]].append(record)
    methods = list(dict.fromkeys(method for runs_by_method in runs.values() for method in runs_by_method))
    print("| Data | Method | Runs | Accuracy | Macro F1 | Seconds | Peak GB |\n" + "|---" * 7 + "|")
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    for index, (name, runs_by_method) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(2, (len(runs) + 1) // 2, index)
        for method, repeats in runs_by_method.items():
            accuracy, f1 = (mean(record[key] for record in repeats) for key in ("accuracy", "macro_f1"))
            seconds = repeats[0]["seconds"]
            columns = f"{len(repeats)} | {accuracy:.1%} | {f1:.1%} | {seconds:.0f} | {repeats[0]['peak']:.1f}"
            print(f"| {name} | {method} | {columns} |")
            axes.scatter(seconds, 100 * f1, color=f"C{methods.index(method)}", label=method, zorder=2)
        axes.margins(0.15, 0.2)
        axes.set(title=name, xlim=(0, None))
        axes.grid(alpha=0.3)
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handles.values(), handles, loc="outside upper center", ncols=len(handles) or 1, frameon=False
    )
    figure.supxlabel("seconds")
    figure.supylabel("test macro F1, %")
    figure.savefig(plot_path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=lambda text: Path(text).resolve(), help="see benchmarks/README.md")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="regex for 'DATASET/METHOD/REPEAT', such as 'busi/.*/0'")
    parser.add_argument("--baseline", type=Path, help="another visionkit checkout to compare `auto` with")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmark/results.jsonl"))
    options = parser.parse_args()
    options.results = options.results.resolve()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    fetch_command = [sys.executable, "-m", "visionkit", "fetch", "auto", "best", "resnet18"]
    subprocess.run(fetch_command, check=True, stdout=sys.stderr)
    records = [json.loads(line) for line in options.results.read_text().splitlines()]
    completed = {(record["data"], record["entrant"], record["repeat"]) for record in records}
    auto_methods = ["visionkit auto", CHECKOUT_METHOD] if options.baseline else ["visionkit auto"]
    for name, baselines in BASELINES_BY_DATASET.items():
        for repeat in range(5 if name == "busi" else 1):
            for method in (*auto_methods, *baselines, "visionkit best", "visionkit small"):
                is_selected = re.search(options.only, f"{name}/{method}/{repeat}")
                if is_selected and (name, method, repeat) not in completed:
                    records.append(measure_method(name, method, repeat, options))
                    with options.results.open("a") as file:
                        print(json.dumps(records[-1]), file=file)
                    print(records[-1], file=sys.stderr)
    report_results(records, options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
