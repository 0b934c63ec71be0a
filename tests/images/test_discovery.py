import os

import numpy as np
import pytest
from PIL import Image

from visionkit.errors import DataError
from visionkit.images import find_images, find_masks, is_mask, read_mask, without_masks


@pytest.fixture
def create_files(tmp_path):
    def create_empty_files(names):
        paths = [tmp_path / name for name in names.split()]
        for path in paths:
            os.makedirs(path.parent, exist_ok=True)
            path.touch()
        return paths

    return create_empty_files


def test_find_images_sorts_naturally_and_skips_ignored_files(tmp_path, create_files):
    images = create_files("a/2.JPG a/10.jfif a/b.heic B/c.dcm B/d.tiff/e.avif")
    create_files(
        "a/._2.JPG .ipynb_checkpoints/x.png __MACOSX/a/y.jpg .DS_Store a/Thumbs.db README a/notes.txt"
    )
    create_files("run/model.json run/model.safetensors run/curves.png")
    assert find_images(tmp_path) == images


@pytest.mark.links
def test_find_images_follows_symlinks_and_skips_cycles(tmp_path, create_files):
    create_files("data/cats/1.png elsewhere/2.png neighbour/3.png")
    links = {
        "dogs": "../elsewhere",
        "alias": "cats",
        "cats/loop": "..",
        "up": "..",
        "self": "self",
        "x.png": "gone",
    }
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert find_images(tmp_path / "data") == [
        tmp_path / "data" / name for name in ("x.png", "cats/1.png", "dogs/2.png")
    ]


def test_find_images_rejects_excessive_depth_and_missing_directory(tmp_path, create_files):
    create_files("d/" * 33 + "a.png")
    assert len(find_images(tmp_path / "d")) == 1
    with pytest.raises(DataError, match="maximum depth of 32"):
        find_images(tmp_path)
    with pytest.raises(DataError, match="Cannot list"):
        find_images(tmp_path / "missing")


def test_mask_detection_ignores_images_with_mask_in_name(create_files):
    images = create_files(
        "a/b1.jpg a/face_mask.jpg a/with_mask_12.jpg mask/1.png masks/1.png set/images/c/1.png"
    )
    masks = create_files("a/b1_mask.png a/b1_mask_1.png a/b2_mask.png set/masks/c/1.png set/masks/d/9.png")
    assert without_masks(images + masks) == images
    assert all(map(is_mask, masks))


def test_find_masks_matches_sibling_files_and_mask_directory(create_files):
    image_with_sibling_masks, *masks = create_files("a/b1.jpg a/b1_mask.png a/b1_mask_2.png a/b1_mask_10.png")
    image_with_mask_directory, mask, image_without_mask, _ = create_files(
        "Images/c/x.jpg Masks/c/x.png Images/c/y.jpg a/b11_mask.png"
    )
    assert find_masks(image_with_sibling_masks) == masks
    assert find_masks(image_with_mask_directory) == [mask]
    assert find_masks(image_without_mask) == []


def test_directory_scan_is_cached_until_modified(tmp_path, create_files, monkeypatch):
    images = create_files("1.png 2.png 3.png")
    os.utime(tmp_path, (1e9, 1e9))
    scanned_directories = []
    original_scandir = os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda directory: scanned_directories.append(directory) or original_scandir(directory)
    )
    assert not any(map(find_masks, images))
    assert scanned_directories == [tmp_path]
    assert create_files("1_mask.png") == find_masks(images[0])


def test_read_mask_returns_union_across_pil_modes(tmp_path):
    columns = np.eye(6, dtype=np.uint8)[:, None]
    masks = [
        Image.fromarray(columns[index] * 255).convert(mode) for index, mode in enumerate(["1", "RGB", "RGBA"])
    ]
    masks += [Image.fromarray(columns[3]), Image.fromarray(np.dstack([columns[4] * 0, columns[4] * 255]))]
    for index, mask in enumerate(masks):
        mask.save(tmp_path / f"{index}.png")
    assert read_mask(find_images(tmp_path), (12, 2)).tolist() == [[True] * 10 + [False] * 2] * 2
