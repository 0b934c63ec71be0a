"""Pairing of test images across runs, for paired comparisons."""

import dataclasses
import re
from collections import Counter
from dataclasses import dataclass

from visionkit.errors import DataError
from visionkit.provenance.prediction_tables import get_table_classes
from visionkit.runs import RunDirectory, RunImage
from visionkit.runs.migration import read_unindexed_hashes
from visionkit.runs.perceptual_hash import match_perceptual_hashes
from visionkit.tasks import Task, infer_stored_task
from visionkit.tasks.label_parsing import LABEL_SEPARATOR, UNKNOWN_SUFFIX
from visionkit.utils.formatting import format_count

_MIN_SHARED_IMAGE_COUNT = 2
_NAME_MATCH_CAVEAT = "paired by name, since the files differ"
_DUPLICATE_MATCH_CAVEAT = "tested on re-encoded duplicates of the same images"
_FORMAT_1_CAVEAT = "paired by name, since format 1 stored no content hashes"


@dataclass(frozen=True)
class RunPredictions:
    """The test images of a result directory, and their rows of `predictions.csv`."""

    directory: RunDirectory
    images: list[RunImage]
    prediction_rows: list[dict[str, str]]
    decision_rule: str
    caveats: list[str]


def select_shared_labels(runs: list[RunPredictions], task: Task) -> list[RunPredictions]:
    """Restrict the predictions of `runs` to the classes on which `task` compares them."""
    label_sets = [set(get_table_classes(run.prediction_rows)) for run in runs]
    shared_classes = task.select_comparable_classes(label_sets)

    def filter_row(row: dict[str, str]) -> dict[str, str]:
        filtered_row = {
            key: value for key, value in row.items() if not key.startswith("p_") or key[2:] in shared_classes
        }
        for key in (task.label_column, "predicted"):
            filtered_row[key] = LABEL_SEPARATOR.join(
                name
                for name in row[key].split(LABEL_SEPARATOR)
                if name.removesuffix(UNKNOWN_SUFFIX) in shared_classes
            )
        return filtered_row

    caveat = f"on the {format_count(len(shared_classes), 'label')} common to all runs"
    return [
        run
        if labels <= shared_classes
        else dataclasses.replace(
            run, prediction_rows=[*map(filter_row, run.prediction_rows)], caveats=[*run.caveats, caveat]
        )
        for run, labels in zip(runs, label_sets, strict=True)
    ]


def select_shared_images(runs: list[RunPredictions]) -> list[RunPredictions]:
    """Restrict each run to the images that all `runs` contain, in the order of the first run."""
    pairings = [_match_images(runs[0], run) for run in runs]
    shared_rows = sorted(set.intersection(*(set(pairs) for pairs, _ in pairings)))
    if len(shared_rows) < min(_MIN_SHARED_IMAGE_COUNT, max(len(run.images) for run in runs)):
        run_names = " and ".join(f"{run.directory} ({len(run.images)} images)" for run in runs)
        raise DataError(
            f"{run_names} were not tested on the same images and labels. "
            "Train one on the other's split.csv, or `evaluate` both on the same dataset."
        )
    return [
        dataclasses.replace(
            run,
            images=[run.images[pairs[row]] for row in shared_rows],
            prediction_rows=[run.prediction_rows[pairs[row]] for row in shared_rows],
            caveats=[*run.caveats, *caveats],
        )
        for run, (pairs, caveats) in zip(runs, pairings, strict=True)
    ]


def _match_images(reference: RunPredictions, run: RunPredictions) -> tuple[dict[int, int], list[str]]:
    """Pair rows by content hash, then perceptual hash, then consistent path. Return pairs and caveats."""
    runs = (reference, run)
    content_hashes = [[image.content_hash for image in result.images] for result in runs]
    relative_paths = [_get_relative_paths(result.images) for result in runs]
    if not (all(content_hashes[0]) and all(content_hashes[1])):
        dataset_hashes = {result.directory.read_metrics().get("data", {}).get("hash") for result in runs}
        caveats = [_FORMAT_1_CAVEAT] if len(dataset_hashes - {None}) > 1 else []
        if (len(dataset_hashes) > 1 or None in dataset_hashes) and (
            _has_train_test_overlap(reference, run) or _has_train_test_overlap(run, reference)
        ):
            return {}, caveats
        if pairs := _match_by_keys(reference, run, *relative_paths):
            return pairs, caveats
        paths = [[image.path for image in result.images] for result in runs]
        allow_partial = not paths[0][0].startswith("image#")
        return _match_by_keys(reference, run, *paths, allow_partial=allow_partial) or {}, caveats
    if pairs := _match_by_keys(reference, run, *content_hashes):
        return pairs, []
    duplicates = match_perceptual_hashes(
        *([image.perceptual_hash for image in result.images] for result in (run, reference))
    )
    original_hashes = [
        content_hashes[0][rows[0]] if rows else content_hash
        for rows, content_hash in zip(duplicates, content_hashes[1], strict=True)
    ]
    if pairs := _match_by_keys(reference, run, content_hashes[0], original_hashes):
        return pairs, [_DUPLICATE_MATCH_CAVEAT]
    if not _has_name_mismatch(reference, run, duplicates) and (
        pairs := _match_by_keys(reference, run, *relative_paths)
    ):
        return pairs, [_NAME_MATCH_CAVEAT]
    return _match_by_keys(reference, run, *content_hashes, allow_partial=True) or {}, []


def _has_name_mismatch(reference: RunPredictions, run: RunPredictions, duplicates: list[list[int]]) -> bool:
    """Return whether an image's path differs between runs, or most `image#N` arrays have no duplicate."""
    reference_names = _get_relative_paths(reference.images)
    names = _get_relative_paths(run.images)
    name_by_hash = {
        image.content_hash: name for image, name in zip(reference.images, reference_names, strict=True)
    }
    if run.images[0].path.startswith("image#") and sum(map(bool, duplicates)) < len(duplicates) / 2:
        return True
    return any(
        name_by_hash.get(image.content_hash, name) != name
        or (rows and name not in [reference_names[row] for row in rows])
        for image, name, rows in zip(run.images, names, duplicates, strict=True)
    )


def _has_train_test_overlap(run: RunPredictions, other_run: RunPredictions) -> bool:
    """Return whether the format 1 `run` was trained on any test image of `other_run`."""
    training_hashes = read_unindexed_hashes(run.directory) or set()
    return not training_hashes.isdisjoint(image.content_hash for image in other_run.images)


def _match_by_keys(
    reference: RunPredictions, run: RunPredictions, *keys: list[str], allow_partial: bool = False
) -> dict[int, int] | None:
    """Map each row of `reference` to the row of `run` that has the same key and label."""
    reference_rows, run_rows = (
        _index_key_occurrences(
            [
                (key, row[infer_stored_task(row).label_column])
                for key, row in zip(run_keys, result.prediction_rows, strict=True)
            ]
        )
        for run_keys, result in zip(keys, (reference, run), strict=True)
    )
    pairs = {row: run_rows[key] for key, row in reference_rows.items() if key in run_rows}
    return pairs if allow_partial or reference_rows.keys() == run_rows.keys() else None


def _index_key_occurrences(keys: list[tuple[str, str]]) -> dict[object, int]:
    """Map `(key, occurrence)` to its row index, because a manifest may list a file more than once."""
    occurrence_counts: Counter[tuple[str, str]] = Counter()
    rows: dict[object, int] = {}
    for row, key in enumerate(keys):
        occurrence_counts[key] += 1
        rows[key, occurrence_counts[key]] = row
    return rows


def _get_relative_paths(images: list[RunImage]) -> list[str]:
    """Return the image paths relative to their common parent directory."""
    paths = [re.split(r"[\\/]", image.path) for image in images]
    segments_by_depth = enumerate(zip(*paths, strict=False))
    prefix_length = next((depth for depth, segments in segments_by_depth if len(set(segments)) > 1), 0)
    return ["/".join(path[prefix_length:]) for path in paths]
