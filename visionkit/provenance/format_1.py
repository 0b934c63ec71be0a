"""Reconstruction of a format 1 run's image index from the images that can still be located.

Such a run has `split.csv`, whose groups are only numeric ids. If `train` wrote it, it also has `seen.txt`:
the unordered content hashes of its training and validation images.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.index_builder import build_image_index
from visionkit.errors import DataError
from visionkit.images.hashing import compute_content_hash
from visionkit.provenance.leakage import extract_run_groups, open_with_run_grouping
from visionkit.provenance.locations import IN_MEMORY_PATH_PATTERN, SearchLocations
from visionkit.recipes.loader import read_recipe
from visionkit.runs import ImageIndex, RunDirectory, RunFile, RunImage
from visionkit.runs.migration import read_unindexed_hashes
from visionkit.utils import progress

# Minimum fraction of training files with unchanged hashes. Below it, images are matched by content hash.
_MIN_UNCHANGED_FRACTION = 0.9
RECOVERY_HINT = " This run has format 1: if files were renumbered, restore all of them, or train a new run."


def rebuild_image_index(run: RunDirectory, locations: SearchLocations) -> ImageIndex:
    training_hashes = read_unindexed_hashes(run)
    grouping = read_recipe(run / RunFile.RECIPE).data.get("group") if run.has_file(RunFile.RECIPE) else None
    sources = _open_data_sources(run, grouping)
    images = _match_by_path(run, locations, sources, training_hashes or set())
    if _has_path_mismatch(images, training_hashes, locations.data):
        with contextlib.suppress(DataError):
            if locations.data or locations.directory:
                sources = [locations.data or open_data(locations.directory)]
        images = _match_by_content(run, images, training_hashes or set(), sources)
    elif training_hashes is None:
        progress.log_message(
            f"Warning: {run} has format 1, which matches images by path, so renamed files are mismatched."
        )
    else:  # clear hashes absent from `training_hashes`: a modified file may contain a different image
        images = [
            image._replace(content_hash="", perceptual_hash="")
            if image.split != "test" and image.content_hash not in training_hashes
            else image
            for image in images
        ]
    if grouping:  # extract groups from the stored paths, which works even for moved or deleted files
        image_groups = zip(images, extract_run_groups(images, grouping), strict=True)
        images = [image._replace(group=group or image.group) for image, group in image_groups]
    unmatched_hashes = (training_hashes or set()) - {image.content_hash for image in images}
    return ImageIndex(
        images, grouping, [RunImage(content_hash=content_hash) for content_hash in sorted(unmatched_hashes)]
    )


def _open_data_sources(run: RunDirectory, grouping: str | None) -> list[ImageDataset]:
    """Open the current version of the directories and manifests that the run was trained and updated on."""
    data_metrics = run.read_metrics().get("data", {})
    model_card = run.read_model_card()
    sources = []
    for source in (data_metrics, *data_metrics.get("added", ())):
        if os.path.isabs(path := source.get("source", "")) and os.path.exists(path):
            with contextlib.suppress(DataError):
                sources.append(open_with_run_grouping(path, model_card, source.get("group", grouping)))
    return sources


def _match_by_path(
    run: RunDirectory, locations: SearchLocations, sources: list[ImageDataset], training_hashes: set[str]
) -> list[RunImage]:
    rows = run.read_split()
    paths = [row["path"] for row in rows]
    location_by_path: dict[str, tuple[ImageStore, int]] = {}
    for store in locations:
        _migrate_grayscale_hashes(training_hashes, store)
        index_by_name = {name: index for index, name in enumerate(store.names)}
        missing_paths = [path for path in paths if path not in location_by_path]
        # `image#N` names are not unique across datasets, so match them only in `locations.data`.
        is_user_data = locations.data is not None and store is locations.data.store
        matches = {
            path: path
            for path in missing_paths
            if path in index_by_name and (is_user_data or not path.startswith("image#"))
        }
        if is_user_data or locations.directory:
            moved_paths = (
                path
                for path in missing_paths
                if path not in matches and not IN_MEMORY_PATH_PATTERN.fullmatch(path)
            )
            matches |= _match_by_suffix(moved_paths, index_by_name.keys() - matches.values())
        location_by_path |= {path: (store, index_by_name[name]) for path, name in matches.items()}
        if len(location_by_path) == len(set(paths)):
            break
    metadata_by_path = {
        path: (group, columns)
        for dataset in (*filter(None, [locations.data]), *sources)
        for path, group, columns in zip(
            dataset.paths, dataset.user_groups or [None] * len(dataset), dataset.columns, strict=True
        )
    }
    clusters = np.unique([row["group"] for row in rows], return_inverse=True)[1].tolist()
    images = []
    for row, cluster in zip(rows, clusters, strict=True):
        path = row["path"]
        location = location_by_path.get(path)
        current_path = location[0].names[location[1]] if location else ""
        group, columns = metadata_by_path.get(current_path) or metadata_by_path.get(path, (None, {}))
        image = RunImage(path, row["label"], row["split"], group=group, cluster=cluster, columns=columns)
        if location:
            store, index = location
            image = image._replace(
                content_hash=store.content_hashes[index], perceptual_hash=store.perceptual_hashes[index]
            )
        images.append(image)
    return images


def _migrate_grayscale_hashes(training_hashes: set[str], store: ImageStore) -> None:
    """Update `training_hashes` in place: format 1 hashed listed grayscale arrays without a channel axis."""
    if training_hashes.isdisjoint(store.content_hashes) and isinstance(store.images[0], np.ndarray):
        for image, content_hash in zip(store.images, store.content_hashes, strict=True):
            if (
                isinstance(image, np.ndarray)
                and (legacy_hash := compute_content_hash(image.squeeze())) in training_hashes
            ):
                training_hashes.remove(legacy_hash)
                training_hashes.add(content_hash)


def _has_path_mismatch(
    images: list[RunImage], training_hashes: set[str] | None, dataset: ImageDataset | None
) -> bool:
    """Return whether the recorded paths now refer to different images."""
    if dataset is not None and IN_MEMORY_PATH_PATTERN.fullmatch(dataset.paths[0]):
        label_by_path = {
            path: dataset.classes[label] for path, label in zip(dataset.paths, dataset.labels, strict=True)
        }
        label_pairs = {
            (image.label, label_by_path[image.path]) for image in images if image.path in label_by_path
        }
        if len(label_pairs) > len({label for label, _ in label_pairs}):
            return True
    if training_hashes is None:
        return False
    train_val_hashes = [image.content_hash for image in images if image.split != "test"]
    is_unchanged = [content_hash in training_hashes for content_hash in train_val_hashes if content_hash]
    unmatched_hashes = training_hashes - set(train_val_hashes)
    has_test_overlap = any(image.content_hash in unmatched_hashes for image in images)
    return has_test_overlap or sum(is_unchanged) < _MIN_UNCHANGED_FRACTION * len(is_unchanged)


def _match_by_content(
    run: RunDirectory, path_matches: list[RunImage], training_hashes: set[str], sources: list[ImageDataset]
) -> list[RunImage]:
    """Match images in a dataset that contains all `training_hashes`. The validation split is redrawn."""
    dataset = None
    if sources:
        dataset = sources[0].with_classes(run.read_model_card().classes).resplit(duplicates="pixels")
    if dataset is None or not training_hashes or not training_hashes <= set(dataset.store.content_hashes):
        progress.log_message(f"Warning: {run} has format 1, and its paths now refer to other images.")
        return [image._replace(content_hash="", perceptual_hash="") for image in path_matches]
    dataset.should_infer_groups = False  # format 1 did not infer groups
    train_mask = np.isin(
        dataset.groups, dataset.groups[np.isin(dataset.store.content_hashes, list(training_hashes))]
    )
    val_fraction = sum(image.split == "val" for image in path_matches) / len(training_hashes)
    dataset = dataset.resplit(np.where(train_mask, "train", "test"), val=min(val_fraction, 0.5), test=0.0)
    return list(build_image_index(dataset).images)


def _match_by_suffix(missing_paths: Iterable[str], candidates: Iterable[str]) -> dict[str, str]:
    """Map `missing_paths` to `candidates` by unambiguous common path suffixes, longest first."""
    segment_maps = [
        {path: path.replace("\\", "/").split("/") for path in paths} for paths in (missing_paths, candidates)
    ]
    matches: dict[str, str] = {}
    for depth in range(max(map(len, segment_maps[0].values()), default=0), 0, -1):
        paths_by_suffix: defaultdict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(
            lambda: ([], [])
        )
        for map_index, paths in enumerate(segment_maps):
            for path, segments in paths.items():
                paths_by_suffix[tuple(segments[-depth:])][map_index].append(path)
        for old_paths, new_paths in paths_by_suffix.values():
            if len(old_paths) == len(new_paths) == 1:
                matches[old_paths[0]] = new_paths[0]
                del segment_maps[0][old_paths[0]], segment_maps[1][new_paths[0]]
    return matches
