"""The `suggest` workflow: active learning selection of images to label."""

import os
from pathlib import Path
from typing import Unpack

from visionkit.annotation.active_learning import select_images_to_label
from visionkit.annotation.image_pool import build_image_pool
from visionkit.annotation.sources import create_unlabelled_rows, read_dataset_rows
from visionkit.datasets.formats.archives import is_archive
from visionkit.datasets.formats.listing import NONE_OPTION
from visionkit.datasets.formats.persistent_images import find_unpacked_paths
from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords, DatasetOptions, check_keywords
from visionkit.datasets.unlabelled import list_directory_images
from visionkit.errors import OptionError
from visionkit.utils import progress
from visionkit.utils.formatting import format_count


def suggest(
    data: str | os.PathLike[str] | None = None,
    unlabelled: str | os.PathLike[str] | None = None,
    count: int = 20,
    *,
    device: str = "auto",
    **options: Unpack[DatasetKeywords],
) -> list[Path]:
    """Return the most informative images to label, best first: uncertain, diverse and without duplicates.

    Images that are labelled in `data`, and their duplicates, are excluded. Fewer than `count` are returned
    only if no other candidates remain. For an archive, the paths are relative to the archive.

    Args:
        data: The labelled directory, archive or table. Without labels, the most representative images of
            each cluster are selected.
        unlabelled: The directory of candidate images. Defaults to the unlabelled images of `data`.
        count: The number of images to select.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        **options: The dataset options in `DatasetKeywords`, except `group`.
    """
    keywords = check_keywords("suggest", options, unsupported={"group", "order", "normal", *CASE_OPTIONS})
    dataset_options = DatasetOptions(**keywords, group=NONE_OPTION)
    if count < 1:
        raise OptionError(f"`count` must be >= 1; got {count}.")
    if data is None and unlabelled is None:
        raise OptionError(
            "No candidate images: `data` and `unlabelled` are both None. "
            "Pass `data`, or a directory of images with --unlabelled."
        )
    files = [] if unlabelled is None else list_directory_images(unlabelled)
    all_rows, is_multilabel = read_dataset_rows(data, dataset_options)
    candidate_rows = (
        create_unlabelled_rows(files, unlabelled, dataset_options)
        if unlabelled is not None
        else [row for row in all_rows if row.annotation.is_pending]
    )
    if not candidate_rows:
        raise OptionError(f"{data} has no unlabelled images. Pass a directory of them with --unlabelled.")
    path_by_id = {row.id: row.path for row in candidate_rows}
    dataset_rows = [row for row in all_rows if row.id in path_by_id or not row.annotation.is_pending]
    row_by_id = {row.id: row for row in [*candidate_rows, *dataset_rows]}
    pool = build_image_pool([*row_by_id.values()], device)
    indices = select_images_to_label(pool, [row_by_id[key] for key in pool.row_ids], is_multilabel, count)
    if len(indices) < count:
        progress.log_message(
            f"Warning: found {format_count(len(indices), 'image')}, not {count:,}. The others are labelled, "
            "excluded, in the test split, unreadable, or duplicates."
        )
    selected_paths = [path_by_id[pool.row_ids[index]] for index in indices]
    display_paths = {Path(os.path.abspath(file)): file for file in files}
    archives = [path for path in (dataset_options.root, data) if path and is_archive(Path(path).expanduser())]
    if unlabelled is None and archives and (unpacked_paths := find_unpacked_paths(selected_paths)):
        progress.log_message(f"The paths are relative to the archive {archives[0]}.")
        display_paths = {path: member_path for path, (_, member_path) in unpacked_paths.items()}
    return [display_paths.get(path, path) for path in selected_paths]
