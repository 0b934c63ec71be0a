"""The CSV table of a run's audit findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from visionkit.utils.csv_files import encode_csv, format_csv
from visionkit.utils.output_files import OutputFile, create_content_matcher

_is_findings_table = create_content_matcher(rb"\A(\xef\xbb\xbf)?finding,number,path,label,detail")


def write_findings(path: Path, audit: Mapping[str, Any], path_labels: Mapping[str, str]) -> None:
    rows = _iterate_finding_rows(audit, path_labels)
    content = encode_csv(format_csv(["finding", "number", "path", "label", "detail"], rows))
    OutputFile(path, "table of findings", _is_findings_table, protect_edits=False).write_bytes(content)


def parse_duplicate_sets(rows: Iterable[Mapping[str, str]]) -> list[list[str]]:
    """Return the paths in each set of duplicates, from the `rows` of a findings table."""
    paths_by_number = defaultdict(list)
    for row in rows:
        if row.get("finding") == "duplicate":
            paths_by_number[row.get("number")].append(row.get("path", ""))
    return list(paths_by_number.values())


def _iterate_finding_rows(audit: Mapping[str, Any], labels: Mapping[str, str]) -> Iterator[list[object]]:
    """Yield a row for each file of each finding in `audit`. The files of one finding share a number."""
    pairs = [pair for merge in audit["joined_groups"] for pair in merge["pairs"]]
    findings_by_kind = {
        "shortcut": [
            [(path, shortcut["text"]) for path in shortcut["examples"]]
            for shortcut in audit.get("shortcuts", ())
        ],
        "conflict": [[(path, "") for path in group] for group in audit["conflicts"]],
        "joins groups": [[(path, "") for path in pair] for pair in pairs],
        "leak": [
            [(leak["path"], leak["split"]), (leak["matches"], leak["matches_split"])]
            for leak in audit["leaks"]
        ],
        "duplicate": [[(path, "") for path in group] for group in audit["duplicates"]],
        "odd size": [[(item["path"], f"{item['width']} x {item['height']}")] for item in audit["odd_sizes"]],
        "unreadable": [[file] for file in audit["unreadable_reasons"].items()],
    }
    for kind, groups in findings_by_kind.items():
        for number, group in enumerate(groups, 1):
            yield from ([kind, number, path, labels.get(path), detail] for path, detail in group)
