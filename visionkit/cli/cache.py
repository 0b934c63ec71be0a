"""The `cache` command."""

from typing import Annotated

from typer import Option


def manage_cache(
    clear: Annotated[bool, Option("--clear", help="Delete the listed entries.")] = False,
) -> None:
    """List or clear the cache of decoded images, features and unpacked archives."""
    from visionkit.datasets.cache import array_cache, unpacked_archives
    from visionkit.utils.storage import get_cache_directory

    if clear:
        print(f"Freed {(array_cache.clear_arrays() + unpacked_archives.clear_entries()) / 1e6:,.0f} MB.")
    cache_entries = array_cache.list_cache_entries()
    for entry in cache_entries:
        print(f"{entry.size / 1e6:>9,.1f} MB  {entry.description}")
    total_size = sum(entry.size for entry in cache_entries)
    print(f"{total_size / 1e9:.2f} of {array_cache.get_size_limit() / 1e9:g} GB in {get_cache_directory('')}")
