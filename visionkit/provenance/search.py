"""Search for a run's images by content hash and perceptual hash."""

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.image_store import ImageStore, try_stack_images
from visionkit.provenance.format_1 import RECOVERY_HINT, rebuild_image_index
from visionkit.provenance.locations import SearchLocations
from visionkit.runs import ImageIndex, RunDirectory, RunFile, RunImage
from visionkit.runs.perceptual_hash import match_perceptual_hashes
from visionkit.utils import progress

ImageLocation = tuple[ImageStore, int]


@dataclass(frozen=True)
class ImageSearchResult:
    """The located and the missing images of a run.

    Attributes:
        image_index: All of the run's images, including missing ones.
        data: The located images, in the run's order, with its classes, labels, groups and splits.
        images: The stored record of each image in `data`.
        missing_images: The records of the images that were not located.
        recovery_hint: Text to append to an error about `missing_images`; usually empty.
    """

    image_index: ImageIndex
    data: ImageDataset | None
    images: list[RunImage]
    missing_images: list[RunImage]
    recovery_hint: str = ""


def find_run_images(
    run: RunDirectory,
    new_location: Any = None,
    *,
    fallback_data: ImageDataset | None = None,
    allow_download: bool = True,
) -> ImageSearchResult:
    """Locate a run's images, or re-encoded duplicates, at the `split.csv` paths or in their directories.

    Args:
        run: The run directory. A run trained on tensors has no images.
        new_location: The files' new directory, a registered dataset's root, or the dataset itself.
        fallback_data: Another dataset that may contain some of the images.
        allow_download: Whether a registered dataset may be opened, which can trigger a download.
    """
    search_locations = SearchLocations(run, new_location, fallback_data, allow_download)
    image_index = run.read_index() or rebuild_image_index(run, search_locations)
    if run.has_file(RunFile.IMAGE_INDEX):
        _warn_about_split_edits(run, image_index)
    locations: dict[int, ImageLocation] = {}
    stores = []
    for store in search_locations if image_index.images else ():
        stores.append(store)
        locations |= _match_identical_images(image_index, store, locations)
        if len(locations) == len(image_index.images):
            break
    for store in stores:
        if len(locations) < len(image_index.images):
            locations |= _match_resaved_images(image_index, store, locations)
    images = [image_index.images[row] for row in sorted(locations)]
    missing_images = [image for row, image in enumerate(image_index.images) if row not in locations]
    dataset = None
    if locations:
        dataset = _build_run_dataset(run, images, [locations[row] for row in sorted(locations)])
        dataset.grouping = image_index.grouping
    hint = "" if run.has_file(RunFile.IMAGE_INDEX) else RECOVERY_HINT
    return ImageSearchResult(image_index, dataset, images, missing_images, hint)


def _warn_about_split_edits(run: RunDirectory, image_index: ImageIndex) -> None:
    """Warn if `split.csv` differs from `image_index`. Such edits are ignored, unlike in format 1."""
    csv_rows = {(row["path"], row["label"], row["split"]) for row in run.read_split()}
    paths = {path for path, _, _ in csv_rows}
    if edited_paths := [
        image.path
        for image in image_index.images
        if image.path in paths and (image.path, image.label, image.split) not in csv_rows
    ]:
        progress.log_message(
            f"Warning: {run / RunFile.SPLIT} was edited (e.g. {edited_paths[0]}); the edits are ignored. "
            "To correct labels, pass the corrected rows to `update` as a manifest."
        )


def _match_identical_images(
    image_index: ImageIndex, store: ImageStore, locations: dict[int, ImageLocation]
) -> dict[int, ImageLocation]:
    matched_names = {matched_store.names[index] for matched_store, index in locations.values()}
    indices_by_hash = defaultdict(list)
    for index, content_hash in enumerate(store.content_hashes):
        if store.names[index] not in matched_names or not isinstance(store.images[index], str):
            indices_by_hash[content_hash].append(index)
    matches = {}
    for row, image in enumerate(image_index.images):
        if row not in locations and (indices := indices_by_hash.get(image.content_hash)):
            matches[row] = store, indices[0]
            if len(indices) > 1:  # keep the last index, because a manifest may list a file twice
                indices.pop(0)
    return matches


def _match_resaved_images(
    image_index: ImageIndex, store: ImageStore, locations: dict[int, ImageLocation]
) -> dict[int, ImageLocation]:
    """Match images by perceptual hash, skipping any that match records with different labels or splits."""
    records = [*image_index.images, *image_index.parent_run_images]
    matched_hashes = {image.content_hash for image in image_index.images} | {
        matched_store.content_hashes[index] for matched_store, index in locations.values()
    }
    candidate_indices = [
        index for index, digest in enumerate(store.content_hashes) if digest not in matched_hashes
    ]
    if not candidate_indices:
        return {}
    images = try_stack_images([store.images[index] for index in candidate_indices])
    perceptual_hashes = ImageStore(
        images, [store.names[index] for index in candidate_indices]
    ).perceptual_hashes
    matching_rows = match_perceptual_hashes(perceptual_hashes, [image.perceptual_hash for image in records])
    matches: dict[int, ImageLocation] = {}
    for index, rows in zip(candidate_indices, matching_rows, strict=True):
        unmatched_rows = [
            row
            for row in rows
            if row < len(image_index.images) and row not in locations and row not in matches
        ]
        if unmatched_rows and len({(records[row].label, records[row].split) for row in rows}) == 1:
            matches[unmatched_rows[0]] = store, index
    return matches


def _build_run_dataset(
    run: RunDirectory, images: list[RunImage], locations: list[ImageLocation]
) -> ImageDataset:
    _, labels, splits, _, _, groups, clusters, columns = zip(*images, strict=True)
    sources = [store.images[index] for store, index in locations]
    model_card = run.read_model_card()
    dataset = ImageDataset(
        try_stack_images(sources),
        labels,
        classes=model_card.classes,
        groups=groups if any(groups) else None,
        splits=splits,
        task=model_card.task.name,
    )
    dataset.task = model_card.task.reset_calibration()
    dataset.store.names = [
        os.fspath(source) if isinstance(source, str | os.PathLike) else image.path
        for source, image in zip(sources, images, strict=True)
    ]
    dataset.store.reuse_scan_results(locations)
    dataset.should_infer_groups = False  # `clusters` already contains the run's inferred groups
    dataset.columns = columns
    dataset.linked_groups = np.array(clusters)
    return dataset.apply_decoding_options(model_card.preprocessing)
