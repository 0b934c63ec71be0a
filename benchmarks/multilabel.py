"""Compare multi-label classification with fastai by mean average precision and CPU seconds.

    python -m benchmarks.multilabel DATA_DIRECTORY/suite/land_use_multilabel.csv

Each method runs in a new process with an empty data cache. Set OMP_NUM_THREADS=1 on a busy machine.
"""

import argparse
import json
import os
import re
import tempfile
from pathlib import Path

from sklearn.metrics import average_precision_score

from benchmarks.training import FASTAI_MODULE, run_process


def measure_cpu_time(arguments: list[str], cache_directory: str) -> tuple[float, float, str]:
    """Run a process, and return its user CPU seconds, system CPU seconds and output."""
    before = os.times()
    _, _, output = run_process(arguments, Path(cache_directory))
    after = os.times()
    return after.children_user - before.children_user, after.children_system - before.children_system, output


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manifest")
    manifest = parser.parse_args().manifest
    with tempfile.TemporaryDirectory() as directory:
        command = ["visionkit", "train", manifest, f"--out={directory}/run"]
        user_time, system_time, _ = measure_cpu_time(command, directory)
        score = json.loads(Path(directory, "run/metrics.json").read_text())["test"]["mean_average_precision"]
        print(f"visionkit: {score:.3f} in {user_time:.0f} + {system_time:.0f} CPU seconds", flush=True)
        user_time, system_time, output = measure_cpu_time([FASTAI_MODULE, manifest, "--epochs=4"], directory)
    result = json.loads(re.findall(r'\{"labels.*', output)[0])
    score = average_precision_score(result["labels"], result["predicted"])
    print(f"fastai: {score:.3f} in {user_time:.0f} + {system_time:.0f} CPU seconds")


if __name__ == "__main__":
    main()
