"""Allocation of the report's size limit among its image galleries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from visionkit.report import selection
from visionkit.report.content import ReportContent
from visionkit.report.selection import PredictionExample

# The entry count that is allocated to every gallery before any gallery is extended.
_INITIAL_ENTRY_COUNT = 6
_MAX_LARGE_IMAGE_COUNT = 80
# The bytes of HTML per image. Overestimated to limit the image count, which affects browser rendering time.
_MARKUP_BYTES = 3000


class ImageGallery(NamedTuple):
    """A list of entries, each a list of image paths.

    Attributes:
        is_essential: Whether all entries should be shown. Such galleries have priority and get large images.
        max_entries: The maximum number of entries to show.
        numbers: Each entry's `number` in `findings.csv`. Defaults to consecutive numbers from 1.
    """

    entries: Sequence[Sequence[str]]
    is_essential: bool = False
    max_entries: int | None = None
    numbers: Sequence[int] = ()

    def get_number(self, index: int) -> int:
        return self.numbers[index] if self.numbers else index + 1


def build_galleries(content: ReportContent, errors: list[PredictionExample]) -> dict[str, ImageGallery]:
    """Return all image galleries, keyed by the names that the templates use. `errors` are in page order."""
    audit: Mapping[str, Any] = content.audit or {}
    label_errors = selection.list_label_errors(content.cross_validation) if content.cross_validation else []
    conflicts = [
        selection.sort_by_label_frequency(group, content.label_of) for group in audit.get("conflicts", ())
    ]
    conflict_paths = {path for group in conflicts for path in group}
    duplicates = {
        number: group for number, group in enumerate(content.duplicates, 1) if group[0] not in conflict_paths
    }
    exemplars = selection.list_exemplars(content)
    shortcuts = [[*entry["examples"], *entry["counterexamples"]] for entry in audit.get("shortcuts", ())]
    merged_pairs = [pair for merge in audit.get("joined_groups", ()) for pair in merge["pairs"]]
    leaks = [[leak["path"], leak["matches"]] for leak in audit.get("leaks", ())]
    size_outliers = [[outlier["path"]] for outlier in audit.get("odd_sizes", ())]
    return {
        "errors": ImageGallery([[example.path] for example in errors], is_essential=True),
        "conflicts": ImageGallery(conflicts, is_essential=True),
        "exemplars": ImageGallery([[example.path] for example in exemplars]),
        "shortcuts": ImageGallery(shortcuts, is_essential=True),
        "sample": ImageGallery([[path] for path in selection.select_sample_paths(content.label_of)]),
        "label_errors": ImageGallery([[example.path] for example in label_errors], max_entries=48),
        "merged_groups": ImageGallery(merged_pairs, max_entries=100),
        "leaks": ImageGallery(leaks, max_entries=100),
        "size_outliers": ImageGallery(size_outliers, max_entries=100),
        "duplicates": ImageGallery([*duplicates.values()], max_entries=200, numbers=[*duplicates]),
    }


class ImageBudget:
    """The selection of gallery images that fits in `max_bytes`.

    Attributes:
        shown_counts: The number of leading entries that are shown, by gallery name.
        image_counts: The number of images in those entries, by gallery name.
    """

    def __init__(
        self,
        galleries: Mapping[str, ImageGallery],
        max_bytes: int,
        get_thumbnail_url: Callable[[str], str | None],
        get_large_image_url: Callable[[str], str | None],
    ) -> None:
        self.galleries = galleries
        self.shown_counts = dict.fromkeys(galleries, 0)
        self._remaining_bytes = max_bytes
        self._get_thumbnail_url = get_thumbnail_url
        self._large_image_urls: dict[tuple[str, str], str] = {}
        essential_names = [name for name, gallery in galleries.items() if gallery.is_essential]
        self._allocate_round_robin(list(galleries), _INITIAL_ENTRY_COUNT)
        self._allocate_round_robin(essential_names)
        self._allocate_large_images(essential_names, get_large_image_url)
        self._allocate_round_robin(list(galleries))
        self.image_counts = {name: len([*self._iterate_shown_images(name)]) for name in galleries}

    def get_image_url(self, gallery: str, path: str) -> str | None:
        return self._large_image_urls.get((gallery, path)) or self._get_thumbnail_url(path)

    def _allocate_round_robin(self, names: list[str], max_entries: int | None = None) -> None:
        """Add one entry per gallery in each round, so that a long gallery cannot starve the others."""
        while names := [
            name for name in names if self.shown_counts[name] != max_entries and self._add_entry(name)
        ]:
            pass

    def _add_entry(self, name: str) -> bool:
        gallery = self.galleries[name]
        index = self.shown_counts[name]
        if index in (len(gallery.entries), gallery.max_entries):
            return False
        paths = gallery.entries[index][: selection.MAX_GROUP_IMAGES]
        byte_count = sum(_MARKUP_BYTES + len(self._get_thumbnail_url(path) or "") for path in paths)
        if byte_count > self._remaining_bytes:
            return False
        self._remaining_bytes -= byte_count
        self.shown_counts[name] += 1
        return True

    def _allocate_large_images(
        self, names: list[str], get_large_image_url: Callable[[str], str | None]
    ) -> None:
        """Replace thumbnails with large images, using at most half of `_remaining_bytes`."""
        reserved_bytes = self._remaining_bytes // 2
        keys = (key for row in zip_longest(*map(self._iterate_shown_images, names)) for key in row if key)
        for name, path in islice(keys, _MAX_LARGE_IMAGE_COUNT):
            if url := get_large_image_url(path):
                extra_bytes = len(url) - len(self._get_thumbnail_url(path) or "")
                if self._remaining_bytes - extra_bytes < reserved_bytes:
                    return
                self._remaining_bytes -= extra_bytes
                self._large_image_urls[name, path] = url

    def _iterate_shown_images(self, name: str) -> Iterator[tuple[str, str]]:
        for entry in self.galleries[name].entries[: self.shown_counts[name]]:
            yield from ((name, path) for path in entry[: selection.MAX_GROUP_IMAGES])
