"""Compare the start-up time of the torch-free commands with `import torch`.

python -m benchmarks.startup [--repeats 9]
"""

import argparse
import statistics
import subprocess
import sys
import time

BASELINE = "import torch"
COMMANDS = {
    BASELINE: ["-c", "import torch"],
    "import visionkit": ["-c", "import visionkit"],
    "visionkit --help": ["-m", "visionkit", "--help"],
    "visionkit list": ["-m", "visionkit", "list"],
}


def time_process(arguments: list[str]) -> float:
    """Return the wall time of a new Python process in seconds, including interpreter start-up."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    # Interleave the commands, so that background load affects them equally. Round 0 warms the disk cache.
    _, *rounds = (
        {name: time_process(arguments) for name, arguments in COMMANDS.items()}
        for _ in range(parser.parse_args().repeats + 1)
    )
    medians = {name: statistics.median(times[name] for times in rounds) for name in COMMANDS}
    print(f"| Command | Seconds (median of {len(rounds)}) | Fraction of `{BASELINE}` |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| `{name}` | {median:.2f} | {median / medians[BASELINE]:.2f} |")


if __name__ == "__main__":
    main()
