import shutil

import pytest
from PIL import Image

from visionkit.datasets import open_data
from visionkit.datasets.unlabelled import load_unlabelled_images
from visionkit.errors import DataError


@pytest.fixture
def write_table(make_photos, tmp_path):
    """Return a function that opens a table of `label,patient,split` rows, for the images 0.png, 1.png, ..."""
    make_photos(tmp_path, ("images",), count_per_class=12)

    def open_table(*rows):
        lines = [f"images/{index}.png,{row}" for index, row in enumerate(rows)]
        (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient,split", *lines]))
        return open_data(tmp_path / "labels.csv")

    return open_table


LABELLED_ROWS = ("cat,1,train", "dog,2,train", "cat,3,val", "cat,4,test", "dog,5,test")


def get_file_names(images):
    return [images.store.names[index].rpartition("/")[2] for index in images.indices]


def test_table_rows_exclude_test_split_and_test_groups(write_table):
    dataset = write_table(*LABELLED_ROWS, ",1,train", ",4,train", ",6,test", ",6,", ",7,pool", ",8,val")
    images = load_unlabelled_images(dataset)
    assert get_file_names(images) == ["5.png", "9.png", "10.png"]
    assert images.excluded_counts == {"test_groups": 1, "held_out": 2}
    assert images.find_related([0]).tolist() == [True, False, False]
    assert images.store.names[: len(dataset)] == dataset.paths


def test_val_rows_stay_excluded_after_val_has_become_the_test_split(write_table):
    dataset = write_table("cat,1,train", "dog,2,train", "cat,3,val", "dog,4,val", ",5,val", ",6,train")
    images = load_unlabelled_images(dataset.resplit(dataset.partition.split_names))  # as in a child run
    assert get_file_names(images) == ["5.png"]
    assert images.excluded_counts == {"held_out": 1}


def test_directory_excludes_and_counts_duplicates(write_table, make_photos, tmp_path):
    dataset = write_table(*LABELLED_ROWS)
    directory = make_photos(tmp_path / "extra", ("new",), count_per_class=2, seed=1)
    shutil.copy(dataset.paths[0], directory / "train_copy.png")
    shutil.copy(dataset.paths[3], directory / "test_copy.png")
    Image.open(dataset.paths[4]).save(directory / "test_copy.jpg", quality=95)
    (directory / "corrupt.png").write_bytes(b"corrupt")
    images = load_unlabelled_images(dataset, directory)
    assert get_file_names(images) == ["0.png", "1.png"]
    assert images.excluded_counts == {"test_duplicates": 2, "labelled": 1, "unreadable": 1}
    assert "2 duplicates of test images" in images.format_summary()


def test_directory_of_dataset_keeps_table_splits(write_table, tmp_path):
    dataset = write_table(*LABELLED_ROWS, ",6,test")
    images = load_unlabelled_images(dataset, tmp_path / "images", max_count=4)
    assert len(images.indices) == 4
    assert images.excluded_counts == {"test_duplicates": 2, "held_out": 1, "labelled": 3, "not_sampled": 2}


@pytest.mark.parametrize(
    ("name", "group"), [("s{}_a", r"s(\d+)"), ("patient{}_a", None), ("s{}/a", "subfolder")]
)
def test_directory_excludes_test_groups_from_paths(make_photos, tmp_path, name, group):
    directories = [
        *(f"data/{split}/{label}" for split in ("train", "test") for label in "ab"),
        "extra",
        "extra",
    ]
    make_photos(tmp_path, ("images",), count_per_class=6)
    for index, (directory, case) in enumerate(zip(directories, (1, 2, 3, 4, 4, 5), strict=True)):
        (path := tmp_path / directory / f"{name.format(case)}.png").parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"images/{index}.png").rename(path)
    images = load_unlabelled_images(open_data(tmp_path / "data", group=group), tmp_path / "extra")
    assert images.excluded_counts == {"test_groups": 1}
    assert images.store.names[images.indices[0]] == str(path)


def test_missing_sources(write_table, tmp_path):
    dataset = write_table(*LABELLED_ROWS)
    assert load_unlabelled_images(dataset) is None
    with pytest.raises(DataError, match="`unlabelled` must be a directory"):
        load_unlabelled_images(dataset, tmp_path / "absent")
