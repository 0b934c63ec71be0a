"""Measure the HTTP latency of `review` after its images are embedded.

    python -m benchmarks.review_latency MANIFEST [--images 10000]

The manifest's embeddings are repeated with added noise until there are `--images` of them.
Saving is timed while the linear probe is being refitted, as on the review page.
"""

import argparse
import contextlib
import dataclasses
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import uvicorn

from visionkit.annotation.api import build_review_api
from visionkit.annotation.image_pool import ImagePool, build_image_pool
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.annotation.session import ReviewSession
from visionkit.annotation.sources import read_dataset_rows
from visionkit.datasets.duplicates.neighbors import normalize_rows
from visionkit.datasets.options import DatasetOptions

PAGE_COUNT = 5
PAGE_SIZE = 24
NOISE_STD = 0.01


def build_enlarged_pool(manifest: Path, image_count: int) -> tuple[ImagePool, list[ManifestRow], bool]:
    """Return a pool of `image_count` images, its rows, and whether the dataset is multi-label."""
    source_rows, is_multilabel = read_dataset_rows(manifest, DatasetOptions())
    source_pool = build_image_pool(source_rows, "cpu")
    row_by_id = {row.id: row for row in source_rows}
    source_indices = np.arange(image_count) % len(source_pool)
    repeated_rows = [row_by_id[source_pool.row_ids[index]] for index in source_indices]
    rows = [
        ManifestRow(row.path, row.annotation, {"group": str(index)}, index // len(source_pool))
        for index, row in enumerate(repeated_rows)
    ]
    shape = image_count, source_pool.embeddings.shape[1]
    noise = NOISE_STD * np.random.default_rng(0).standard_normal(shape, np.float32)
    embeddings = normalize_rows(source_pool.embeddings[source_indices] + noise)
    groups = np.arange(image_count)  # one group per image
    pool = ImagePool(
        [row.id for row in rows], [], embeddings, groups, source_pool.duplicate_pairs, groups, {}
    )
    return pool, rows, is_multilabel


@contextlib.contextmanager
def serve_session(session: ReviewSession) -> Iterator[httpx2.Client]:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(build_review_api(session), log_level="warning"))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def label_pages(client: httpx2.Client, labels_by_id: dict[str, Any]) -> tuple[list[float], list[float]]:
    """Return the seconds to save each label, and to load each subsequent page with updated predictions."""
    save_times = []
    page_times = []

    def post_timed(times: list[float], route: str, body: Any) -> Any:
        start_time = time.perf_counter()
        response = client.post(route, json=body).raise_for_status().json()
        times.append(time.perf_counter() - start_time)
        return response

    with ThreadPoolExecutor(1) as executor:
        summary = executor.submit(client.get, "/summary")
        for _ in range(PAGE_COUNT):
            for item in post_timed(page_times, "/queue", {"queue": "next", "count": PAGE_SIZE})["items"]:
                summary = executor.submit(client.get, "/summary") if summary.done() else summary
                edit = {"id": item["id"], "before": item["annotation"], "action": labels_by_id[item["id"]]}
                post_timed(save_times, "/labels", [edit])
    return save_times, page_times[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    options = parser.parse_args()
    image_pool, rows, is_multilabel = build_enlarged_pool(options.manifest, options.images)
    labels_by_id = {row.id: row.annotation.labels for row in rows}
    classes = sorted({name for labels in labels_by_id.values() for name in labels or ()})
    print("| Labelled | Action, ms: median | 95th percentile | Maximum | Update, s: median | Maximum |")
    for labelled_count in (options.images // 100, options.images // 10, options.images * 9 // 10):
        with tempfile.TemporaryDirectory() as directory:
            manifest = ReviewManifest(Path(directory) / "labels.csv")
            unlabelled = (dataclasses.replace(row, annotation=Annotation()) for row in rows[labelled_count:])
            manifest.save([*rows[:labelled_count], *unlabelled], is_multilabel=is_multilabel, classes=classes)
            with serve_session(ReviewSession(manifest, image_pool)) as client:
                save_times, page_times = label_pages(client, labels_by_id)
        columns = [f"{1000 * seconds:.0f}" for seconds in np.quantile(save_times, [0.5, 0.95, 1])]
        columns += [f"{seconds:.2f}" for seconds in np.quantile(page_times, [0.5, 1])]
        print(f"| {labelled_count:,} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
