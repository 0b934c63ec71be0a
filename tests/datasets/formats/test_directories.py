import sys
from collections import Counter

import pytest

from visionkit.datasets.formats.detection import read_source
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError, OptionError


@pytest.fixture
def build_listing(tmp_path):
    def create_and_list_files(file_names, **options):
        for path in (tmp_path / name for name in file_names.split(",")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return read_source(DataSource(tmp_path, DatasetOptions(**options)))

    return create_and_list_files


@pytest.mark.parametrize(
    ("file_names", "expected_labels"),
    [
        ("1/a.png,10/a.png,2/a.png", "1,2,10"),
        ("big cat/a.png,cafe\u0301/a.png,猫/a.png", "big cat,café,猫"),
        ("a/1.png,b/1.png,.ipynb_checkpoints/1.png,__MACOSX/a/1.png,a/._1.png,a/Thumbs.db,README.md", "a,b"),
        ("zip/zip/a/1.png,zip/zip/b/x/y/1.png", "a,b"),
        ("cover.png,zip/a/1.png,zip/b/1.png", "a,b"),
        ("train/a/1.png,train/b/1.png", "a,b"),
        ("car/1.png,test_tube/1.png,train/1.png", "car,test_tube,train"),
        ("car/x/1.png,train/x/1.png", "car,train"),
        ("negative_test/p1/1.png,positive_test/p2/1.png", "negative_test,positive_test"),
        ("a/1.png,a/1_mask.png,mask/face_mask.jpg", "a,mask"),
        ("images/a/1.png,images/b/1.png,masks/a/1.png", "a,b"),
        ("a/images/1.png,a/masks/1.png,b/images/1.png", "a,b"),
        ("a/1.png,b/1.png,runs/x/model.json,runs/x/model.safetensors,runs/x/plots/loss.png", "a,b"),
        ("A/1.png,B/1.png", "A,B"),
        ("a/1.png,b/1.png,no_label/1.png,Unlabeled/x/1.png", "a,b"),
        ("labeled/a/1.png,labeled/b/1.png,unlabeled/1.png,unlabeled/2.png,unlabeled/3.png", "a,b"),
        ("NA/1.png,None/1.png,unknown/1.png", "NA,None,unknown"),
        ("all/cat.1.jpg,all/Cat.2.jpg,all/sea lion (1).png,all/sea lion_02.png", "cat,cat,sea lion,sea lion"),
        ("train/a/1.png,train/b/1.png,test/1.png,test/2.png", "a,b"),
        ("train/a/1.png,train/b/1.png,test/unknown/1.png", "a,b"),
        ("train/cat.1.jpg,train/cat.2.jpg,train/dog.1.jpg,train/dog.2.jpg,test1/1.jpg", "cat,cat,dog,dog"),
    ],
)
def test_layout_without_splits_yields_expected_labels(build_listing, file_names, expected_labels):
    listing = build_listing(file_names)
    assert (listing.labels, listing.splits, listing.groups) == (expected_labels.split(","), None, None)
    assert all(path.is_absolute() and path.is_file() for path in listing.paths)


@pytest.mark.parametrize(
    ("file_names", "expected"),
    [
        ("z/Train/a/1.png,z/Train/b/1.png,z/valid/a/1.png,z/testing/b/1.png", "a train,b train,a val,b test"),
        ("training_set/a/1.png,training_set/b/1.png,validation/c/1.png", "a train,b train,c val"),
        (
            "train/Café/1.png,train/b/1.png,test/cafe\u0301/x/1.png,test/B/1.png",
            "b train,Café train,b test,Café test",
        ),
        ("x_train/x_train/a/1.png,x_train/x_train/b/1.png,x_test/x_test/a/1.png", "a train,b train,a test"),
        ("a/train/1.png,a/test/1.png,b/train/1.png", "a test,a train,b train"),
        ("train/a/1.png,train/b/1.png,test/a_1.png,extra/1.png", "a train,b train,a test"),
    ],
)
def test_layout_with_splits_yields_expected_labels_and_splits(build_listing, file_names, expected):
    listing = build_listing(file_names)
    assert [" ".join(pair) for pair in zip(listing.labels, listing.splits, strict=True)] == expected.split(
        ","
    )


def test_excluded_masks_and_unlabelled_images_are_reported(build_listing):
    mask_warning, unlabelled_warning = build_listing(
        "train/a/1.png,train/a/1_mask.png,train/b/1.png,test/1.png,test/2.png"
    ).warnings
    assert "1 mask" in mask_warning
    assert "2 images without a class, such as test" in unlabelled_warning


@pytest.mark.parametrize(
    ("file_names", "classes", "expected_labels"),
    [
        ("cat.12.jpg,caterpillar.1.jpg", ["cats", "dogs"], ["cats"]),
        ("Benign (3).png,benign_rare_1.png", ["benign", "benign_rare"], ["benign", "benign_rare"]),
        ("1_a.png,10_a.png", ["1", "10"], ["1", "10"]),
        ("Cats/x/1.png,Cats/y/1.png", ["cats", "dogs"], ["cats", "cats"]),
        ("cat/1.png,fox/1.png", ["cats", "dogs"], ["cats", "fox"]),
    ],
)
def test_names_are_matched_to_existing_classes(build_listing, file_names, classes, expected_labels):
    assert build_listing(file_names, classes=classes).labels == expected_labels


def test_single_class_directory_is_labelled_by_its_name(build_listing, tmp_path):
    build_listing("cats/1.png,dogs/1.png")
    assert read_source(DataSource(tmp_path / "dogs", DatasetOptions(classes=["cats", "dogs"]))).labels == [
        "dogs"
    ]


@pytest.mark.parametrize(
    ("file_names", "options", "message"),
    [
        ("a/notes.txt", {}, "no images.*Expected one directory per class"),
        ("cats/1.png,cats/2.png", {}, "2 images of one class, 'cats'"),
        ("IMG_1.jpg,IMG_2.jpg,DSC_1.jpg,DSC_2.jpg", {}, "4 images without a class"),
        pytest.param(
            "cat/1.png,Cat/2.png,dog/1.png",
            {},
            "differ only in case",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="requires a case-sensitive file system"),
        ),
        ("train.zip", {}, "It contains train.zip"),
        ("a/1.png,b/1.png", {"label": "dx"}, "no table"),
        ("1.png,2.png", {"classes": ["1", "2"]}, "The classes are 1, 2"),
        ("a/1.png,b/1.png", {"group": "subfolder"}, "needs subdirectories in each class"),
        ("a/1.png,b/1.png", {"group": "patient"}, "matches no file name"),
    ],
)
def test_invalid_layout_raises_descriptive_error(build_listing, file_names, options, message):
    with pytest.raises(DataError, match=message):
        build_listing(file_names, **options)


def test_nested_classes_warn_and_level_selects_depth(build_listing):
    file_names = "animals/cat/1.png,animals/dog/1.png,cars/1.png,plants/trees/oak/1.png"
    assert "--level 2, or up to 3" in build_listing(file_names).warnings[0]
    assert build_listing(file_names, level=2).labels == ["cat", "dog", "cars", "trees"]
    assert build_listing(file_names, level=3).labels == ["cat", "dog", "cars", "oak"]
    assert build_listing(file_names, classes=["cat", "cars", "trees"]).labels == [
        "cat",
        "dog",
        "cars",
        "trees",
    ]
    assert not build_listing(file_names, level=1).warnings


def test_patient_directories_do_not_trigger_level_warning(build_listing):
    assert not build_listing("a/p1/1.png,a/p2/1.png,b/p3/1.png").warnings


def test_group_option_accepts_subdirectory_or_pattern(build_listing):
    file_names = "a/x/p1_1.png,a/y/z/p2_1.png,b/3.png,b/x/p1_2.png"
    assert build_listing(file_names, group="subfolder").groups == ["x", "y", None, "x"]
    assert build_listing(file_names, group=r"p(\d)").groups == ["1", "2", None, "1"]
    assert build_listing(file_names, group=r"p\d").groups == ["p1", "p2", None, "p1"]
    assert "1 file name" in build_listing(file_names, group=r"p\d").warnings[0]
    with pytest.raises(OptionError, match="not a regular expression"):
        build_listing(file_names, group="(")


def test_real_datasets_have_expected_label_and_split_counts(shared_data):
    assert Counter(read_source(DataSource(shared_data / "busi")).labels) == {
        "benign": 437,
        "malignant": 210,
        "normal": 133,
    }
    assert Counter(read_source(DataSource(shared_data / "cats_and_dogs_filtered")).splits) == {
        "train": 2000,
        "val": 1000,
    }
