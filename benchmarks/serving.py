"""Load-test the server with concurrent valid and invalid uploads, and track its memory.

    python -m benchmarks.serving [MODEL] [--clients 32] [--requests 2000]

Without MODEL, a small model is trained on scikit-learn's digits dataset.
"""

import argparse
import contextlib
import io
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import psutil
from PIL import Image

MAX_UPLOAD_MEGABYTES = 2
_ROUND_COUNT = 10


@dataclass(frozen=True)
class LoadResult:
    """Measurements of one load test.

    Attributes:
        status_counts: The number of responses for each (request name, status code).
        unexpected: The (request name, status code) of each response with an unexpected status code.
        memory_megabytes: The server's resident memory after each tenth of the requests.
    """

    status_counts: Counter[tuple[str, int]]
    unexpected: list[tuple[str, int]]
    memory_megabytes: list[float]
    latencies: list[float]
    seconds: float


@contextlib.contextmanager
def run_server(model: Any, *options: Any) -> Iterator[tuple[str, psutil.Process]]:
    """Run `visionkit serve` on a free loopback port, and yield its URL and process."""
    command = [sys.executable, "-m", "visionkit", "serve", model, "--port", "0", *map(str, options)]
    with tempfile.TemporaryDirectory() as directory, open(log_path := Path(directory, "log"), "w") as log:
        server = subprocess.Popen(command, stderr=log)
        try:
            while not (match := re.search(r"Serving on (\S+) ", log_path.read_text())):
                if server.poll() is not None:
                    raise RuntimeError(log_path.read_text())
                time.sleep(0.05)
            yield match[1], psutil.Process(server.pid)
        finally:
            server.terminate()
            server.wait()


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def _build_requests() -> list[tuple[str, int, dict[str, Any]]]:
    """Return 20 requests, 6 of them invalid, as (name, expected status code, POST arguments)."""
    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    image = Image.fromarray(pixels).resize((640, 480), Image.Resampling.BICUBIC)
    jpeg = _encode_image(image, "JPEG")
    uploads = [
        *[("JPEG, 640 x 480", 200, jpeg)] * 12,
        *[("PNG, 320 x 240", 200, _encode_image(image.reduce(2), "PNG"))] * 2,
        ("empty", 422, b""),
        ("not an image", 422, b"path,label\n" * 100),
        ("truncated", 422, jpeg[: len(jpeg) // 2]),
        ("too many pixels", 413, _encode_image(Image.new("1", (9000, 9000)), "PNG")),
        ("too many bytes", 413, bytes(MAX_UPLOAD_MEGABYTES * 1_100_000)),
    ]
    requests = [(name, status, {"files": {"file": ("a.jpg", content)}}) for name, status, content in uploads]
    return [*requests, ("wrong field", 422, {"files": {"image": ("a.jpg", jpeg)}})]


def apply_load(url: str, server: psutil.Process, client_count: int, request_count: int) -> LoadResult:
    requests = _build_requests()
    order = np.random.default_rng(0).permutation(request_count) % len(requests)
    limits = httpx2.Limits(
        max_connections=client_count, max_keepalive_connections=client_count, keepalive_expiry=2
    )
    results: list[tuple[str, int, int, float]] = []
    memory_megabytes = []
    start_time = time.perf_counter()
    with (
        httpx2.Client(base_url=url, limits=limits, timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(client_count) as pool,
    ):

        def send_request(index: int) -> tuple[str, int, int, float]:
            name, expected_status, arguments = requests[index]
            send_time = time.perf_counter()
            status = client.post("/predict", **arguments).status_code
            return name, expected_status, status, time.perf_counter() - send_time

        for round_indices in np.array_split(order, _ROUND_COUNT):
            results += pool.map(send_request, round_indices)
            memory_megabytes.append(server.memory_info().rss / 1e6)
    return LoadResult(
        Counter((name, status) for name, _, status, _ in results),
        [(name, status) for name, expected_status, status, _ in results if status != expected_status],
        memory_megabytes,
        [seconds for *_, seconds in results],
        time.perf_counter() - start_time,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.model is None:
            import visionkit

            options.model = visionkit.train("digits", Path(directory, "run"), epochs=1).folder
        with run_server(options.model, "--max-megabytes", MAX_UPLOAD_MEGABYTES) as (url, server):
            result = apply_load(url, server, options.clients, options.requests)
    print("| Upload | Status | Requests |\n|---|---|---|")
    for (name, status), count in sorted(result.status_counts.items(), key=lambda item: item[0][::-1]):
        print(f"| {name} | {status} | {count:,} |")
    median, p99 = 1000 * np.percentile(result.latencies, [50, 99])
    print(f"\n{options.clients} clients, {options.requests / result.seconds:.0f} requests per second.")
    print(f"Latency: median {median:.0f} ms, 99th percentile {p99:.0f} ms.")
    print(f"Unexpected status codes: {len(result.unexpected)}.")
    memory = ", ".join(f"{megabytes:.0f}" for megabytes in result.memory_megabytes)
    print(f"Memory after each tenth of the requests, in MB: {memory}.")


if __name__ == "__main__":
    main()
