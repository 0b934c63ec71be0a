"""An example dataset that reads MedMNIST's .npz files."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from visionkit.datasets import ImageDataset
from visionkit.errors import DataError

_SPLITS = ("train", "val", "test")
_KEYS = [f"{split}_{suffix}" for split in _SPLITS for suffix in ("images", "labels")]


def medmnist(root: str | Path, class_names: Sequence[str] | None = None) -> ImageDataset:
    """Load a 2D single-label MedMNIST file with its predefined split.

    Args:
        root: The path of the file, such as `breastmnist.npz`.
        class_names: The class names in label order. The file stores only integer labels.
    """
    arrays = _read_arrays(Path(root).expanduser())
    split_images = [arrays[f"{split}_images"] for split in _SPLITS]
    split_labels = [arrays[f"{split}_labels"] for split in _SPLITS]
    expected_shape = split_images[0].shape[1:]
    for images, labels in zip(split_images, split_labels, strict=True):
        if images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)):
            raise DataError(f"{root} has images of shape {images.shape}. Only 2D datasets are supported.")
        if images.shape[1:] != expected_shape:
            raise DataError(f"{root} has splits with image shapes {expected_shape} and {images.shape[1:]}.")
        if labels.size != len(images):
            raise DataError(
                f"{root} has labels of shape {labels.shape} for {len(images)} images. "
                "Only single-label datasets are supported."
            )
    return ImageDataset(
        np.concatenate(split_images),
        np.concatenate([labels.ravel() for labels in split_labels]),
        classes=class_names,
        splits=np.repeat(_SPLITS, [len(images) for images in split_images]),
        name="medmnist",  # the registered name, which a run's split.csv uses to reload these images
    )


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    # The CLI prints a DataError as one line, without a traceback.
    if not zipfile.is_zipfile(path):
        raise DataError(f"{path} is not an .npz file. Set `root` to a file such as breastmnist.npz.")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: archive[key] for key in _KEYS}
    except KeyError:
        raise DataError(f"{path} is not a MedMNIST file; expected the keys {', '.join(_KEYS)}.") from None
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is corrupt ({error}). Download it again.") from error
