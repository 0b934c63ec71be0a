"""Formatting of numbers and names for reports and messages."""

from collections.abc import Sequence

from visionkit.evaluation import Interval


def format_percent(value: float | None) -> str:
    """Format a fraction as a percentage with one decimal, without rounding to 0% or 100%."""
    if value is None:
        return "undefined"
    if 0.999 < value < 1:
        return ">99.9%"
    return "<0.1%" if 0 < value < 0.001 else f"{value:.1%}"


def format_interval(interval: Interval) -> str:
    """Format a confidence interval, as in "71.2% to 85.0%"."""
    return f"{interval.low:.1%} to {interval.high:.1%}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 image" or "1,200 classes"."""
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def shorten_text(text: object, max_length: int = 80) -> str:
    """Replace the middle of `text` with an ellipsis if it is longer than `max_length`."""
    full_text = str(text)
    half_length = max_length // 2
    return (
        full_text if len(full_text) <= max_length else f"{full_text[:half_length]}…{full_text[-half_length:]}"
    )


def capitalize_first_letter(text: str) -> str:
    """Capitalize the first letter and preserve the case of the others, as in "Macro F1"."""
    return text[:1].upper() + text[1:]


def quote_name(name: str) -> str:
    """Shorten and quote a class name for use in a sentence."""
    return f"“{shorten_text(name)}”"


def format_list(items: Sequence[str], conjunction: str = "and", max_items: int = 4) -> str:
    """Join `items`, as in "a, b and c" or "a, b, c, d and 7 more"."""
    if len(items) > max_items:
        items = [*items[:max_items], f"{len(items) - max_items:,} more"]
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
