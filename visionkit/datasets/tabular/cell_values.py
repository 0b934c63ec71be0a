"""The values of typed tables that are not text: embedded images and class indices."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from PIL import Image

from visionkit.datasets.formats.listing import format_quoted_names
from visionkit.datasets.tabular import column_names
from visionkit.errors import DataError
from visionkit.images.discovery import IMAGE_SUFFIXES
from visionkit.images.formats import SIGNATURE_LENGTH, detect_format
from visionkit.utils.csv_files import normalize_column_name


def find_image_values_column(samples: Mapping[str, Iterable[Any]], source: str) -> str | None:
    """Return the column that holds images instead of paths, given some values of each column."""
    names = [name for name, values in samples.items() if any(map(is_image_value, values))]
    return select_image_column(names, source) if names else None


def select_image_column(names: Sequence[str], source: str) -> str:
    """Return the only one of `names`, or the only one with a conventional name, as opposed to a mask's."""
    matches = [name for name in names if normalize_column_name(name) in column_names.IMAGE] or names
    if len(matches) > 1:
        raise DataError(
            f"{source} has multiple image columns: {format_quoted_names(matches)}. Name one 'image'."
        )
    return matches[0]


def is_image_value(value: Any) -> bool:
    if isinstance(value, dict) and "bytes" in value:
        if not value["bytes"]:
            return str(value.get("path")).lower().endswith(tuple(IMAGE_SUFFIXES))
        value = value["bytes"]
    if isinstance(value, bytes | bytearray):
        return detect_format(bytes(value[:SIGNATURE_LENGTH])) is not None
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)


def get_class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of the `ClassLabel` features and lists of them, given as objects or in JSON form."""

    def get_field(feature: Any, name: str) -> Any:
        return feature.get(name) if isinstance(feature, dict) else getattr(feature, name, None)

    class_names = {}
    for column, feature in features.items():
        item_feature = feature[0] if isinstance(feature, list) else get_field(feature, "feature") or feature
        if isinstance(names := get_field(item_feature, "names"), list | tuple):
            class_names[column] = disambiguate_names(names)
    return class_names


def disambiguate_names(names: Iterable[Any]) -> list[str]:
    """Append its index to a repeated name, such as ImageNet's `crane`, so that the classes stay distinct."""
    texts = [*map(str, names)]
    counts = Counter(texts)
    return [text if counts[text] == 1 else f"{text} ({index})" for index, text in enumerate(texts)]


def resolve_class_indices(value: Any, names: Sequence[str] | None) -> Any:
    """Replace an index or a list of indices by the `names`. The index -1 denotes a missing label."""
    if names is None:
        return value
    if isinstance(value, list):
        return [resolve_class_indices(item, names) for item in value]
    if isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value
