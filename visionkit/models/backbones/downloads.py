"""Download of pretrained weights into the Hugging Face and torch caches, replacing corrupt files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import torch

from visionkit.errors import ModelError
from visionkit.models.backbones.weights import StateDict, read_weights
from visionkit.utils import progress
from visionkit.utils.storage import compute_sha256

_SAFETENSORS_FILENAME = "model.safetensors"
_SHA256_HEX_LENGTH = 64
# `epoll` takes a 32-bit count of milliseconds. The hub's HTTP client raises OverflowError above that.
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


class PinnedRevision(NamedTuple):
    """A commit of a hub repository, and the SHA-256 of its `model.safetensors`."""

    revision: str
    sha256: str


# The pinned weights of the built-in models and plans, keyed by Hugging Face repository.
PINNED_REVISIONS = {
    "timm/convnext_tiny.fb_in22k": PinnedRevision(
        "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
        "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
    ),
    "timm/densenet201.tv_in1k": PinnedRevision(
        "8d2e0f14ef7363343a1a15d6535db01e161ab3a9",
        "0f5db56213cd09ba5b4c53ddcdab0ae1c9a11bbd8fc07f0da71b0c099b2fd971",
    ),
    "timm/mobilenetv3_large_100.ra_in1k": PinnedRevision(
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
    ),
    "timm/resnet18.tv_in1k": PinnedRevision(
        "bbd144b3e5565108aad885f145491d11bc6ce807",
        "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    ),
    "timm/resnet50.tv_in1k": PinnedRevision(
        "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    ),
    "timm/vgg16.tv_in1k": PinnedRevision(
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    ),
    "timm/vit_base_patch14_dinov2.lvd142m": PinnedRevision(
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
    ),
    "timm/vit_small_patch14_dinov2.lvd142m": PinnedRevision(
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
}


def load_hub_weights(repository: str, filename: str) -> StateDict:
    """Load weights from the Hugging Face hub. An intact cached copy is used without a request."""
    import huggingface_hub.constants
    from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

    # These environment settings override the arguments of `hf_hub_download`, so they are limited in place.
    settings = huggingface_hub.constants
    settings.HF_HUB_ETAG_TIMEOUT = min(settings.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    settings.HF_HUB_DOWNLOAD_TIMEOUT = min(settings.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)

    pinned_revision = PINNED_REVISIONS.get(repository) if filename == _SAFETENSORS_FILENAME else None
    locations = [("main", filename)]
    if pinned_revision:  # a mirror or an existing cache may contain the same file under `main` only
        locations.insert(0, (pinned_revision.revision, filename))
    elif filename == _SAFETENSORS_FILENAME:  # some repositories have no safetensors file
        locations.append(("main", "pytorch_model.bin"))

    def download_file(force: bool) -> Path:
        for revision, name in locations:
            with contextlib.suppress(RemoteEntryNotFoundError, RevisionNotFoundError):
                return Path(
                    huggingface_hub.hf_hub_download(repository, name, revision=revision, force_download=force)
                )
        raise FileNotFoundError(f"The repository {repository} has no file {filename}.")

    def read_file(path: Path) -> StateDict:
        _verify_sha256(path, pinned_revision.sha256 if pinned_revision else _get_blob_sha256(path))
        return read_weights(path)

    for revision, name in locations:
        if isinstance(path := huggingface_hub.try_to_load_from_cache(repository, name, None, revision), str):
            with contextlib.suppress(ModelError):
                return read_file(Path(path))
    return _fetch_weights(f"{filename} of huggingface.co/{repository}", download_file, read_file)


def load_url_weights(url: str, *, check_hash: bool = False) -> StateDict:
    """Load weights through torch's cache. With `check_hash`, the filename ends in a SHA-256 prefix."""
    cache_path = Path(torch.hub.get_dir(), "checkpoints", Path(urlsplit(url).path).name)
    hash_match = torch.hub.HASH_REGEX.search(cache_path.name) if check_hash else None

    def download_file(force: bool) -> Path:
        if force or not cache_path.exists():
            progress.log_message(f"Downloading {url} to {cache_path}")
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(cache_path))
        return cache_path

    def read_file(path: Path) -> StateDict:
        _verify_sha256(path, hash_match[1] if hash_match else None)
        try:  # `read_weights` would unwrap nested checkpoints, which timm does itself
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # a corrupt file can raise almost any exception type
            raise ModelError(f"{path} is corrupt, or contains objects other than tensors.") from error

    return _fetch_weights(url, download_file, read_file)


def _fetch_weights(
    source: str, download_file: Callable[[bool], Path], read_file: Callable[[Path], StateDict]
) -> StateDict:
    """Read the file that `download_file(force=False)` returns, and download it once more if it is corrupt.

    huggingface_hub and torch.hub do not validate cached files; a forced download replaces them atomically.
    """

    def get_path(corrupt_path: Path | None) -> Path:
        try:
            return download_file(corrupt_path is not None)
        except Exception as error:  # each HTTP client has its own exception hierarchy
            cause = f"The cached file {corrupt_path} is corrupt. " if corrupt_path else ""
            raise ModelError(
                f"{cause}Cannot download the weights {source} ({type(error).__name__}). Check the "
                "connection, or fetch the file elsewhere and pass weights=PATH, or pass pretrained=False to "
                "train from scratch. For `train`, those are --set model.weights=PATH and "
                "--set model.pretrained=false."
            ) from error

    path = get_path(None)
    with contextlib.suppress(ModelError):
        return read_file(path)
    progress.log_message(f"The cached file {path} is corrupt. Downloading it again.")
    return read_file(get_path(path))


def _get_blob_sha256(path: Path) -> str | None:
    """Return the SHA-256 in the target filename of a hub cache symlink, or None for a shorter Git hash."""
    blob_name = path.readlink().name if path.is_symlink() else ""
    return blob_name if len(blob_name) == _SHA256_HEX_LENGTH else None


def _verify_sha256(path: Path, expected_prefix: str | None) -> None:
    """Raise `ModelError` unless the SHA-256 of `path` starts with `expected_prefix`, if one is given."""
    if expected_prefix:  # detects corruption that still parses, such as blocks zeroed by a crash
        sha256 = compute_sha256(path)
        if not sha256.startswith(expected_prefix):
            raise ModelError(
                f"The SHA-256 of {path} is {sha256}; expected {expected_prefix}. "
                "Check the proxy or mirror, or pass weights=PATH."
            )
