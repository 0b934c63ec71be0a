"""Selection of the manifest columns that could be shortcuts, excluding label encodings and row ids.

Values alone cannot distinguish a site column from a label encoding if each site has one class, so column
names and values are also matched against keyword lists.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from visionkit.datasets.formats.listing import casefold_text
from visionkit.datasets.shortcuts.sample import StratifiedSample
from visionkit.datasets.shortcuts.scalar_features import ScalarFeature


def _build_vocabulary(text: str) -> frozenset[str]:
    return frozenset(form for word in text.split() for form in (word, word + "s"))


# Keywords for acquisition conditions and patient demographics.
_METADATA_WORDS = _build_vocabulary("""
    site hospital hosp clinic centre center institution institute facility lab laboratory department ward
    source origin dataset database collection cohort archive provider contributor domain country city
    location loc region farm factory station studio room scanner device machine camera cam sensor microscope
    instrument equipment manufacturer vendor probe lens phone satellite modality protocol stain staining
    kernel kvp exposure magnification zoom resolution spacing thickness lighting illumination background
    weather batch lot session shift plate acquisition acquired operator photographer technician sonographer
    date datetime timestamp time year month day week season view projection position orientation laterality
    side portable sex gender age race ethnicity klinik standort hôpital hopital centro sitio datum fecha sexo
    sexe geschlecht quelle gerät
""")
_METADATA_VALUE_WORDS = _build_vocabulary("""
    site hospital clinic centre center university institute lab scanner device camera batch male female
    siemens philips ge toshiba canon nikon hologic fujifilm olympus zeiss leica aperio hamamatsu iphone
    ap pa mlo frontal lateral supine
""")
# A column is excluded if its name ends in one of these words, as in `source_label` and `scanner_notes`.
_EXCLUDED_LAST_WORDS = _build_vocabulary("""
    label class target diagnosis dx category truth path filepath file url uri mask note comment
    remark impression caption description text report
""")
_LABEL_AND_ID_WORDS = _EXCLUDED_LAST_WORDS | _build_vocabulary("""
    subclass superclass subtype grade stage severity finding pathology disease condition outcome icd snomed
    birads gleason benign malignant species genus breed gt annotation pred prediction prob probability score
    confidence rating bbox id uid uuid idx index row unnamed patient subject hash
""")
_ID_WORDS = _build_vocabulary("id uid uuid idx index row number no")
_MISSING_VALUES = frozenset({"", "na", "n/a", "nan", "null", "?", "-"})
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SUFFIX_PATTERN = re.compile(r"(?<=[a-z]{3})(id|name|code|type|date)$", re.IGNORECASE)
_PATH_PATTERN = re.compile(r"\w\.[A-Za-z][A-Za-z0-9]{1,3}$|://|^[/\\~.]+\w+[/\\]")
_DATE_PATTERN = re.compile(r"(\d{4})[-/:](\d\d?)()$|(\d{1,4})[-/.:](\d\d?)[-/.:](\d{1,4})(?:$|[ T])")
_MAX_MAGNITUDE = 1e100
_MAJORITY_FRACTION = 0.8
_MIN_NESTED_FRACTION = 0.97
_MIN_SENTENCE_WORDS = 5
_MAX_COLUMN_COUNT = 100


def extract_column_features(
    columns: Sequence[Mapping[str, str]], classes: Sequence[str], sample: StratifiedSample
) -> Iterator[ScalarFeature]:
    sampled_records = [columns[int(index)] for index in sample.rows]
    column_names = list(dict.fromkeys(name for row in sampled_records for name in row))
    column_names.sort(key=lambda name: _METADATA_WORDS.isdisjoint(_split_column_name(name)))
    class_words = [set(_split_words(name)) or {casefold_text(name)} for name in classes]
    for name in column_names[:_MAX_COLUMN_COUNT]:
        values = [row.get(name, "").strip() for row in sampled_records]
        values = ["" if casefold_text(value) in _MISSING_VALUES else value for value in values]
        if len(set(values)) < 2 or _is_label_text(values, classes, sample):
            continue
        dates = _parse_dates(values)
        numbers = _parse_numbers(values) if dates is None else dates
        if dates is not None or _is_candidate_column(name, values, numbers, class_words, sample):
            yield ScalarFeature("column", f"column '{name}'", values, [] if numbers is None else [numbers])


def _is_candidate_column(
    column_name: str,
    values: list[str],
    numbers: np.ndarray | None,
    class_words: list[set[str]],
    sample: StratifiedSample,
) -> bool:
    name_words = _split_column_name(column_name)
    value_counts = Counter(value for value in values if value)

    def compute_fraction(predicate: Callable[[str], object]) -> float:
        return sum(count for value, count in value_counts.items() if predicate(value)) / value_counts.total()

    # Reject per-image paths and URLs. Repeated URLs are kept, because they may identify data sources.
    is_unique = len(value_counts) > _MAJORITY_FRACTION * value_counts.total()
    if is_unique and compute_fraction(_PATH_PATTERN.search) > _MAJORITY_FRACTION:
        return False
    if _EXCLUDED_LAST_WORDS.intersection([word for word in name_words if word != "name"][-1:]):
        return False
    if _METADATA_WORDS.intersection(name_words):
        return not (_ID_WORDS.intersection(name_words) and is_unique)
    if _LABEL_AND_ID_WORDS.intersection(name_words) or any(map(set(name_words).issuperset, class_words)):
        return False
    if numbers is None:
        value_words = {value: set(_split_words(value)) or {casefold_text(value)} for value in value_counts}
        class_vocabulary = set().union(*class_words)
        if compute_fraction(lambda value: value_words[value] <= class_vocabulary) > 1 - _MAJORITY_FRACTION:
            return False
        if compute_fraction(lambda value: value_words[value] & _METADATA_VALUE_WORDS) >= 1 / 3:
            return True
        if compute_fraction(lambda value: len(value.split()) >= _MIN_SENTENCE_WORDS) > 1 - _MAJORITY_FRACTION:
            return False
    elif _is_serial_number(numbers):
        return False
    if _is_nested_with_labels(np.array(values), sample):
        return False
    # A column that is non-empty for only some classes, such as lesion size, also encodes the label.
    return all(values) or not _is_nested_with_labels(np.array([bool(value) for value in values]), sample)


def _split_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(casefold_text(_CAMEL_CASE_PATTERN.sub(" ", text)))


def _split_column_name(name: str) -> list[str]:
    """Split `name` into words, including compounds such as `siteid` and `classname`."""
    return _split_words(_SUFFIX_PATTERN.sub(r" \1", name))


def _is_label_text(values: list[str], classes: Sequence[str], sample: StratifiedSample) -> bool:
    """Return whether most `values` equal the class name, ignoring numbers and single characters."""
    matches = [
        len(value) > 1 and not value.isdigit() and casefold_text(value) == casefold_text(classes[label])
        for value, label in zip(values, sample.positive_mask.argmax(1), strict=True)
    ]
    return bool(np.mean(matches) > _MAJORITY_FRACTION)


def _parse_numbers(values: list[str]) -> np.ndarray | None:
    numbers = np.full(len(values), np.nan)
    for index, value in enumerate(values):
        try:
            number = float(value.replace(",", "."))
        except ValueError:
            continue
        numbers[index] = number if abs(number) < _MAX_MAGNITUDE else np.nan
    return numbers if np.isfinite(numbers).sum() > _MAJORITY_FRACTION * sum(map(bool, values)) else None


def _parse_dates(values: list[str]) -> np.ndarray | None:
    """Return `values` as (num_values,) sortable YYYYMMDD numbers, or None unless most are dates."""
    fields = np.full((len(values), 3), np.nan)
    for index, value in enumerate(values):
        if match := _DATE_PATTERN.match(value):
            fields[index] = [int(field or 1) for field in match.groups() if field is not None]
    fields[np.nan_to_num(fields).max(1) < 1900] = np.nan  # Reject values without a year, such as 1.2.3.
    if np.isfinite(fields[:, 0]).sum() <= _MAJORITY_FRACTION * sum(map(bool, values)):
        return None
    first, second, third = fields.T
    month, day = (first, second) if (second > 12).any() else (second, first)
    return np.where(first > 31, first * 10_000 + second * 100 + third, third * 10_000 + month * 100 + day)


def _is_serial_number(numbers: np.ndarray) -> bool:
    """Return whether (num_samples,) `numbers` are integers that are nearly unique or increase by row."""
    numbers = numbers[np.isfinite(numbers)]
    unique_fraction = len(np.unique(numbers)) / len(numbers)
    is_increasing = len(numbers) > 1 and np.mean(np.diff(numbers) >= 0) >= _MIN_NESTED_FRACTION
    is_counter = is_increasing and unique_fraction > 1 - _MAJORITY_FRACTION
    return bool((numbers % 1 == 0).all() and (unique_fraction >= _MIN_NESTED_FRACTION or is_counter))


def _is_nested_with_labels(values: np.ndarray, sample: StratifiedSample) -> bool:
    """Return whether (num_samples,) `values` are a renaming, refinement or coarsening of the labels."""
    categories, category_codes = np.unique(values, return_inverse=True)
    if len(categories) > len(values) / 2:  # Mostly unique `values` trivially refine any labels.
        return False
    rows, class_indices = np.nonzero(sample.positive_mask)
    positives = np.zeros((len(categories), sample.positive_mask.shape[1]), np.int32)
    np.add.at(positives, (category_codes[rows], class_indices), 1)
    if sample.is_multiclass:
        return bool(max(positives.max(0).sum(), positives.max(1).sum()) >= _MIN_NESTED_FRACTION * len(values))
    # In multi-label data, a column may encode any single label.
    negatives = np.zeros_like(positives)
    rows, class_indices = np.nonzero(sample.observed_mask & ~sample.positive_mask)
    np.add.at(negatives, (category_codes[rows], class_indices), 1)
    max_errors = (1 - _MIN_NESTED_FRACTION) * np.minimum(positives.sum(0), negatives.sum(0))
    return bool((np.minimum(positives, negatives).sum(0) < max_errors).any())
