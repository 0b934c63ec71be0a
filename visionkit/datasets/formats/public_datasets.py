"""Public datasets, each of which is downloaded once into the cache or read from `root`."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.formats.archives import unpack_archive
from visionkit.datasets.formats.downloads import download_file
from visionkit.datasets.formats.files import create_directory_dataset
from visionkit.errors import DataError
from visionkit.registry import register

_BUSI_URL = "https://scholar.cu.edu.eg/Dataset_BUSI.zip"
_BUSI_MIRROR_URL = "https://www.kaggle.com/datasets/aryashah2k/breast-ultrasound-images-dataset"
_BUSI_SHA256: str | None = "b2ce09f6063a31a73f628b6a6ee1245187cbaec225e93e563735691d68654de7"
_CATS_DOGS_URL = "https://download.mlcc.google.com/mledu-datasets/cats_and_dogs_filtered.zip"
_CATS_DOGS_IMAGE_COUNT = 3000
_FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_FASHION_SHA256 = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
_FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"
)  # fmt: skip


@register("dataset", "busi")
def create_busi_dataset(root: str | Path | None = None) -> ImageDataset:
    """Load 780 breast ultrasound images: benign, malignant, normal (Al-Dhabyani et al., 2020)."""
    if root:
        return create_directory_dataset(root)
    try:
        archive = download_file(_BUSI_URL, _BUSI_SHA256, "Dataset_BUSI.zip")
    except DataError as error:
        raise DataError(
            f"{error}\nAlternatively, download it from {_BUSI_MIRROR_URL} and pass it as --root (root=)."
        ) from error
    return create_directory_dataset(unpack_archive(archive))


@register("dataset", "cats_dogs")
def create_cats_dogs_dataset(root: str | Path | None = None) -> ImageDataset:
    """Load 3,000 photos of cats and dogs, 1,000 of them held out (Google's subset of the Kaggle dataset)."""
    if root:
        return create_directory_dataset(root)
    archive = download_file(_CATS_DOGS_URL, None, "cats_and_dogs_filtered.zip")
    dataset = create_directory_dataset(unpack_archive(archive))
    if len(dataset) != _CATS_DOGS_IMAGE_COUNT:  # no SHA-256 is published to verify `archive`
        raise DataError(
            f"{archive} has {len(dataset)} images; expected {_CATS_DOGS_IMAGE_COUNT}. "
            "Delete it and try again."
        )
    return dataset


@register("dataset", "fashion_mnist")
def create_fashion_mnist_dataset(root: str | Path | None = None) -> ImageDataset:
    """Load 70,000 grayscale 28 x 28 images of clothing, 10,000 of them held out (Zalando Research)."""
    files = [
        _find_idx_file(Path(root).expanduser(), name)
        if root
        else download_file(_FASHION_URL + name, sha256, f"fashion-{name}")
        for name, sha256 in _FASHION_SHA256.items()
    ]
    train_images, train_labels, test_images, test_labels = map(_read_idx, files)
    return ImageDataset(
        np.concatenate([train_images, test_images]),
        np.concatenate([train_labels, test_labels]),
        classes=_FASHION_CLASSES,
        splits=["train"] * len(train_images) + ["test"] * len(test_images),
        name="fashion_mnist",
    )


@register("dataset", "digits")
def create_digits_dataset() -> ImageDataset:
    """Load 1,797 grayscale 8 x 8 handwritten digits (UCI), bundled with scikit-learn: no download needed."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return ImageDataset(np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target, name="digits")


def _find_idx_file(root: Path, name: str) -> Path:
    """Find the file `name`, compressed or not, in `root` or in torchvision's subdirectories."""
    for directory in (root, root / "raw", root / "FashionMNIST" / "raw"):
        for file in (directory / name, directory / name.removesuffix(".gz")):
            if file.is_file():
                return file
    raise DataError(f"{name} is not in {root}. The directory must contain: {', '.join(_FASHION_SHA256)}.")


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
        return np.frombuffer(content, np.uint8, math.prod(shape), offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, OverflowError, zlib.error) as error:
        raise DataError(f"{path} is corrupt ({error}). Download it again.") from error
