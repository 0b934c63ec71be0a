"""The `audit` command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import visionkit
from visionkit.cli import options
from visionkit.datasets.options import DatasetKeywords
from visionkit.utils.display_names import create_path_formatter

_MAX_LISTED_ITEMS = 10
_MAX_GROUP_MEMBERS = 100


@options.add_dataset_flags()
def audit_dataset(
    data: options.DataArgument,
    as_json: options.JsonOption = False,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Also write an HTML report.")] = None,
    clean: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Write a manifest without corrupt files, duplicates or conflicts."),
    ] = None,
    duplicates: Annotated[
        str | None,
        Option(help="Duplicate detection: near, pixels (needs no weights) or exact.  [default: near]"),
    ] = None,
    *,
    dataset_options: DatasetKeywords,
) -> None:
    """Find shortcuts, unreadable files, duplicates, conflicting labels and data leakage."""
    result = visionkit.audit(data, duplicates=duplicates, out=out, clean=clean, **dataset_options)
    print(json.dumps(result) if as_json else "\n".join(_format_audit(result)))


def _format_audit(result: dict[str, Any]) -> list[str]:
    from visionkit.report.selection import sort_by_label_frequency

    width, height = result["typical_size"]
    lines = [*result["remarks"], f"{result['images']:,} readable images, typically {width} x {height}.", ""]
    lines.append(f"{'images':>8}{'groups':>8}{'train':>8}{'val':>8}{'test':>8}  class")
    for class_name, counts in result["classes"].items():
        lines.append("".join(f"{count:>8,}" for count in counts.values()) + f"  {class_name}")
    format_path = create_path_formatter([result["folder"]])
    labels = result["labels"]

    def format_group(paths: list[str], max_count: int = _MAX_GROUP_MEMBERS) -> str:
        display_names = [
            format_path(path, labels.get(path)) for path in sort_by_label_frequency(paths, labels)
        ]
        suffix = f" and {len(display_names) - max_count:,} more" if len(display_names) > max_count else ""
        return ", ".join(display_names[:max_count]) + suffix

    sections = {
        "Shortcuts": [
            f"{item['text']} See {format_group(item['examples'][:3])}" for item in result["shortcuts"]
        ],
        "Unreadable files": [f"{path}: {reason}" for path, reason in result["unreadable_reasons"].items()],
        "Groups of duplicates": [format_group(paths, _MAX_LISTED_ITEMS) for paths in result["duplicates"]],
        "Groups with conflicting labels": [*map(format_group, result["conflicts"])],
        "Duplicates that merge your groups": [
            format_group(pair) for group in result["joined_groups"] for pair in group["pairs"]
        ],
        "Data leakage between splits": [
            f"{format_path(leak['path'])} in {leak['split']}, "
            f"{format_path(leak['matches'])} in {leak['matches_split']}"
            for leak in result["leaks"]
        ],
        "Size outliers": [
            f"{format_path(item['path'])}: {item['width']} x {item['height']}" for item in result["odd_sizes"]
        ],
    }
    for title, items in sections.items():
        lines += ["", f"{title}: {len(items):,}", *(f"  {item}" for item in items[:_MAX_LISTED_ITEMS])]
        if len(items) > _MAX_LISTED_ITEMS:
            lines.append(f"  and {len(items) - _MAX_LISTED_ITEMS:,} more; --json lists them all")
    if (imbalance_ratio := result["imbalance"] or 0) >= 2:
        lines.append("")
        lines.append(
            f"Class imbalance: the largest class is {imbalance_ratio:.1f} times the size of the smallest."
        )
    if clean_summary := result.get("cleaned"):
        exclusion_text = f"{clean_summary['unreadable']:,} unreadable, "
        exclusion_text += f"{clean_summary['surplus_copies']:,} redundant duplicates"
        if clean_summary["conflicting"]:
            exclusion_text += f", and {clean_summary['conflicting']:,} in {clean_summary['conflicts_path']}"
        lines += [
            "",
            f"{clean_summary['path']} lists {clean_summary['images']:,} images. Excluded: {exclusion_text}.",
        ]
    return lines + [f"Warning: {warning}" for warning in result["warnings"]]
