"""Tests for split lists, id tables and the other contents of a directory."""

import numpy as np
import pytest
from PIL import Image

from visionkit.errors import DataError

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
MASK = Image.fromarray(np.tri(16, dtype=np.uint8))
CLASS_DIRECTORIES = "cat/c1.jpg cat/c2.jpg dog/d1.jpg dog/d2.jpg"

LAYOUTS = {
    "class ids named by file names": (
        "images/Bengal_1.jpg images/Bengal_2.jpg images/great_dane_1.jpg images/great_dane_2.jpg",
        {
            "annotations/list.txt": "#Image CLASS-ID SPECIES BREED ID\nBengal_1 1 1 1\nBengal_2 1 1 1\n"
            "great_dane_1 2 2 1\ngreat_dane_2 2 2 1\n",
            "annotations/trainval.txt": "Bengal_1 1 1 1\ngreat_dane_1 2 2 1\n",
            "annotations/test.txt": "Bengal_2 1 1 1\ngreat_dane_2 2 2 1\n",
            "annotations/trimaps/Bengal_1.png": MASK,
            "annotations/xmls/Bengal_1.xml": "<annotation><object><name>cat</name></object></annotation>",
        },
        "Bengal_1 Bengal train, Bengal_2 Bengal test, "
        "great_dane_1 great_dane train, great_dane_2 great_dane test",
    ),
    "id tables": (
        "images/07/3.jpg images/07/1.jpg images/09/2.jpg",
        {
            "images.txt": "1 07/3.jpg\n2 07/1.jpg\n3 09/2.jpg\n",
            "classes.txt": "7 Sea gull\n9 Wren\n",
            "image_class_labels.txt": "1 7\n2 7\n3 9\n",
            "train_test_split.txt": "1 0\n2 1\n3 1\n",
            "bounding_boxes.txt": "1 0 0 5 5\n2 0 0 5 5\n3 0 0 5 5\n",
        },
        "1 Sea gull train, 2 Wren train, 3 Sea gull test",
    ),
    "attributes, partition and identities": (
        "Img/1.jpg Img/2.jpg Img/3.jpg",
        {
            "Anno/list_attr.txt": "3\nBald Young \n1.jpg  1  1\n2.jpg -1  1\n3.jpg  1 -1\n",
            "Anno/identity_A.txt": "1.jpg 7\n2.jpg 8\n3.jpg 9\n",
            "Eval/list_eval_partition.txt": "1.jpg 0\n2.jpg 1\n3.jpg 2\n",
        },
        "1 Bald|Young 7 train, 2 Young 8 val, 3 Bald 9 test",
    ),
    "imagenet text export": (
        ["images/a b.jpg", "images/c.jpg", "images/d.jpg"],
        {"default.txt": '"a b".jpg 1 2\nc.jpg 1\nd.jpg 2\n', "synsets.txt": "x\ny\nz\n"},
        "a b y|z, c y, d z",
    ),
    "class names numbered from 1 for ids from 0": (
        "images/a.jpg images/b.jpg",
        {"train.txt": "a.jpg 0\nb.jpg 1\n", "classes.txt": "1 x\n2 y\n"},
        "a x, b y",
    ),
    "split lists without suffixes": (
        CLASS_DIRECTORIES,
        {
            "meta/train.txt": "cat/c1\ndog/d1\n",
            "meta/test.txt": "cat/c2\ndog/d2\n",
            "meta/labels.txt": "Cat\nDog",
        },
        "c1 cat train, c2 cat test, d1 dog train, d2 dog test",
    ),
    "split list of a larger dataset": (
        "cat/11.jpg cat/12.jpg dog/13.jpg dog/14.jpg dog/15.jpg",
        {"test.txt": "ant/1\nant/2\nbee/3\ncat/12\n"},
        "11 cat train, 12 cat test, 13 dog train, 14 dog train, 15 dog train",
    ),
    "splits in json": (
        CLASS_DIRECTORIES,
        {"splits.json": {"train": ["c1.jpg", "d1.jpg"], "val": ["c2.jpg"], "test": ["d2.jpg"]}},
        "c1 cat train, c2 cat val, d1 dog train, d2 dog test",
    ),
    "test list beside a table of all images": (
        "a.jpg b.jpg c.jpg",
        {"train.csv": "id,label\na,x\nb,y\nc,y\n", "test.txt": "c.jpg\n"},
        "a x train, b y train, c y test",
    ),
    "class directories and a table of validation labels": (
        "train/n1/images/a.jpg train/n2/images/b.jpg val/images/c.jpg val/images/d.jpg",
        {"val/val_annotations.txt": "c.jpg\tn2\t0\t1\t2\t3\nd.jpg\tn1\t0\t1\t2\t3\n"},
        "a n1 train, b n2 train, c n2 val, d n1 val",
    ),
    "documentation and unrelated metadata": (
        CLASS_DIRECTORIES,
        {
            "LICENSE.txt": "cat/c1.jpg by Ann\ncat/c2.jpg by Bo\ndog/d1.jpg by Cy\n",
            "README.md": "train test c1.jpg c2.jpg",
            "md5sums.txt": "".join(f"{'0' * 32}  {name}\n" for name in CLASS_DIRECTORIES.split()),
            "exif.json": {name: {"iso": index} for index, name in enumerate(CLASS_DIRECTORIES.split())},
            "files.txt": "cat/c1.jpg 100\ncat/c2.jpg 230\ndog/d1.jpg 400\ndog/d2.jpg 77\n",
            "config.yaml": "names: [\n",
            "train_log.txt": "1 0.5\n2 0.4\n",
        },
        "c1 cat, c2 cat, d1 dog, d2 dog",
    ),
    "records by split in json": (
        "a.jpg b.jpg c.jpg",
        {
            "m.json": {
                "train": [{"file": f"{n}.jpg", "label": n} for n in "ab"],
                "test": [{"file": "c.jpg", "label": "a"}],
            }
        },
        "a a train, b b train, c a test",
    ),
    "csv id tables": (
        CLASS_DIRECTORIES,
        {
            "images.csv": "image_id,path\n7,cat/c1.jpg\n8,cat/c2.jpg\n9,dog/d1.jpg\n10,dog/d2.jpg",
            "sets.csv": "image_id,split\n7,test\n8,train\n9,train\n10,train",
        },
        "c1 cat test, c2 cat train, d1 dog train, d2 dog train",
    ),
    "path in the last column": (
        "i/a.jpg i/b.jpg",
        {"x_train.txt": "image_id class_id path\n1 5 i/a.jpg\n2 6 i/b.jpg\n"},
        "a 5, b 6",
    ),
    "wrapper named like a split": (
        "my_test/a.jpg my_test/b.jpg my_test/c.jpg",
        {"my_test/labels.csv": "id,label\na,x\nb,y\nc,x", "my_test/val.txt": "c.jpg"},
        "a x train, b y train, c x val",
    ),
    "alphabetical index": ("a/abbey/1.png a/alley/2.png b/bar/3.png", {}, "1 abbey, 2 alley, 3 bar"),
    "binary scans of labels": ([], {"box/1.png": PHOTO, "label/2.png": MASK}, "1 box, 2 label"),
    "folds": ("fold_2/a/1.png fold_2/b/2.png fold_10/a/3.png", {}, "1 a train, 2 b train, 3 a test"),
    "folds beside a test split": (
        "fold_0/a/1.png fold_1/b/2.png test/a/3.png",
        {},
        "1 a train, 2 b train, 3 a test",
    ),
    "split names with other words inside classes": (
        "a/train/1.png a/test-hard/2.png b/train/3.png",
        {},
        "1 a train, 2 a test, 3 b train",
    ),
    "boxes in a list": (
        "a.jpg b.jpg",
        {"_annotations.txt": "a.jpg 1,2,3,4,0 2,2,5,5,1\nb.jpg 1,2,3,4,1", "_classes.txt": "x\ny"},
        "a x|y, b y",
    ),
    "classes named like folds": ("2-fold/1.png 3-fold/2.png", {}, "1 2-fold, 2 3-fold"),
    "combined training and validation split": (
        "train_val/a/1.png train_val/b/2.png held_out/a/3.png",
        {},
        "1 a train, 2 b train, 3 a test",
    ),
    "lettered sites": (
        "site_a/a/1.png site_a/b/2.png site_b/a/3.png site_b/b/4.png",
        {},
        "1 a, 2 b, 3 a, 4 b",
    ),
    "views in numbered classes": ("0/CC/1.png 0/MLO/2.png 1/CC/3.png 1/MLO/4.png", {}, "1 0, 2 0, 3 1, 4 1"),
    "split word joined to other words": (
        CLASS_DIRECTORIES,
        {"trainlist01.txt": "cat/c1.jpg 1\ndog/d1.jpg 2", "testlist01.txt": "cat/c2.jpg\ndog/d2.jpg"},
        "c1 cat train, c2 cat test, d1 dog train, d2 dog test",
    ),
    "split of each image in json": (
        CLASS_DIRECTORIES,
        {"splits.json": {"c1.jpg": "train", "c2.jpg": "test", "d1.jpg": "train", "d2.jpg": "test"}},
        "c1 cat train, c2 cat test, d1 dog train, d2 dog test",
    ),
    "json list of test images": (
        CLASS_DIRECTORIES,
        {"test.json": ["c2.jpg", "d2.jpg"]},
        "c1 cat train, c2 cat test, d1 dog train, d2 dog test",
    ),
    "json lists by class": ("1.jpg 2.jpg", {"data.json": {"a": ["1.jpg"], "b": ["2.jpg"]}}, "1 a, 2 b"),
    "split tables without headers": (
        CLASS_DIRECTORIES,
        {"train.csv": "cat/c1.jpg,x\ndog/d1.jpg,y", "test.csv": "cat/c2.jpg,x\ndog/d2.jpg,y"},
        "c1 x train, c2 x test, d1 y train, d2 y test",
    ),
    "split in file names": (
        "train_1.jpg train_2.jpg test_1.jpg",
        {"labels.txt": "train_1.jpg a\ntrain_2.jpg b\ntest_1.jpg a"},
        "test_1 a test, train_1 a train, train_2 b train",
    ),
    "outputs of a training script": (
        "a/1.jpg a/2.jpg b/3.jpg b/4.jpg",
        {
            "test_accuracy.txt": "1 0.5\n2 0.75\n3 0.5",
            "split_config.json": {"train": 0.8, "test": 0.2},
            "out.json": [
                {"path": f"a/{n}.jpg", "label": "b", "confidence": 1, "unfamiliar": False} for n in "12"
            ],
            "run/recipe.toml": "",
            "run/split.csv": "path,label,split\n../a/1.jpg,a,test\n../a/2.jpg,a,train\n../b/3.jpg,b,train",
        },
        "1 a, 2 a, 3 b, 4 b",
    ),
    "boxes of one kind in class directories": (
        CLASS_DIRECTORIES,
        {name.replace("jpg", "txt"): "0 0.5 0.5 0.2 0.2" for name in CLASS_DIRECTORIES.split()},
        "c1 cat, c2 cat, d1 dog, d2 dog",
    ),
    "coco folds": (
        "1.jpg 2.jpg",
        {
            f"{name}.json": {
                "images": [{"id": number, "file_name": f"{number}.jpg"}],
                "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
                "annotations": [{"image_id": number, "category_id": number}],
            }
            for name, number in {"train_0": 1, "val_0": 2, "train_1": 2, "val_1": 1}.items()
        },
        "1 a train, 2 b val",
    ),
    "folds inside a split": (
        "train/fold0/a/1.png train/fold1/b/2.png test/a/3.png",
        {},
        "1 a train, 2 b train, 3 a test",
    ),
    "folds with their own splits": (
        "fold1/train/a/1.png fold1/val/b/2.png fold2/train/b/2.png fold2/val/a/1.png",
        {},
        "1 a train, 2 b val",
    ),
    "split names with other words": (
        "train_split/a/1.png train_split/b/2.png test-hard/a/3.png test-easy/b/4.png",
        {},
        "1 a train, 2 b train, 3 a test, 4 b test",
    ),
    "test directory in one class": ("a/1.png a/test/2.png b/3.png", {}, "1 a train, 2 a test, 3 b train"),
    "numbered sites": ("site1/a/1.png site1/b/2.png site2/a/3.png site2/b/4.png", {}, "1 a, 2 b, 3 a, 4 b"),
    "repeated magnifications": (
        "a/40X/1.png a/100X/2.png b/40X/3.png b/100X/4.png",
        {},
        "1 a, 2 a, 3 b, 4 b",
    ),
    "masks in a named directory": (
        [],
        {"a/1.png": PHOTO, "b/2.png": PHOTO, "ground_truth/b/2_mask.png": MASK},
        "1 a, 2 b",
    ),
    "photos of masks": ([], {"mask/1.png": PHOTO, "no_mask/1.png": PHOTO}, "1 mask, 1 no_mask"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_yields_expected_rows(read_rows, layout):
    image_names, files, expected = LAYOUTS[layout]
    assert read_rows(image_names, files) == expected


@pytest.mark.parametrize(
    ("image_names", "files", "message", "options"),
    [
        ("east/cat/1.png east/dog/2.png west/cat/3.png west/dog/4.png", {}, "--level 1", {"level": 2}),
        (
            CLASS_DIRECTORIES,
            {"split.yaml": "train: [c1.jpg]\ntest: [c2.jpg]"},
            "split.yaml",
            {"split": "none"},
        ),
        (CLASS_DIRECTORIES, {"split.txt": "c1.jpg 3\nc2.jpg 4\nd1.jpg 3"}, "split.txt", {"split": "none"}),
        (CLASS_DIRECTORIES, {"split.json": {"train": [0], "test": [1]}}, "split.json", {"split": "none"}),
        ("cat/p1/1.jpg dog/p2/2.jpg", {"test.txt": "p1\np2"}, "test.txt", {"split": "none"}),
        (
            CLASS_DIRECTORIES,
            {"survey.csv": "file,species\nc1.jpg,x\nc2.jpg,y\nd1.jpg,x\nd2.jpg,y"},
            "survey.csv may contain labels in 'species'",
            {"label": "folder"},
        ),
        (
            CLASS_DIRECTORIES,
            {"via.json": {name: {"filename": name, "regions": []} for name in CLASS_DIRECTORIES.split()}},
            "via.json seems to label",
            {"format": "directory"},
        ),
        (CLASS_DIRECTORIES, {"test_list": "c1.jpg\nd1.jpg"}, "test_list", {"split": "none"}),
        ("cat/P1_a.jpg dog/P2_a.jpg", {"test_patients.txt": "P1\nP2"}, "test_patients", {"split": "none"}),
        (
            "cat/img/1.jpg dog/img/2.jpg",
            {name: {"tags": [{"name": "x"}]} for name in ("cat/ann/1.jpg.json", "dog/ann/2.jpg.json")},
            "1.jpg.json seems to label",
            {"format": "directory"},
        ),
        (CLASS_DIRECTORIES, {"test_idx.npy": b"NUMPY"}, "test_idx.npy", {"split": "none"}),
        (CLASS_DIRECTORIES, {"labels/sky.txt": "c1.jpg\nd1.jpg"}, "sky.txt", {"format": "directory"}),
        (
            CLASS_DIRECTORIES,
            {"cat/c1.cls": "0", "cat/c2.cls": "1", "dog/d1.cls": "0", "dog/d2.cls": "1"},
            "c1.cls seems to label",
            {"format": "directory"},
        ),
        (
            CLASS_DIRECTORIES,
            {"all.csv": "file,gt_label\nc1.jpg,x\nc2.jpg,y\nd1.jpg,x\nd2.jpg,y"},
            "may contain labels in 'gt_label'",
            {"label": "folder"},
        ),
        ("raw/cat/1.png raw/dog/2.png out/train/cat/3.png out/test/dog/4.png", {}, "--level 1", {"level": 2}),
        (CLASS_DIRECTORIES, {"lists/test_list.mat": b"MATLAB"}, "test_list.mat", {"split": "none"}),
        (
            CLASS_DIRECTORIES,
            {"labels.yaml": "c1.jpg: tabby\nd1.jpg: pug"},
            "labels.yaml seems to label .* --format directory",
            {"format": "directory"},
        ),
        (
            "cat/c1.jpg dog/d1.jpg",
            {f"{name}.json": {"shapes": [{"label": "ear"}]} for name in ("cat/c1", "dog/d1")},
            "c1.json seems to label",
            {"format": "directory"},
        ),
        ([], {"cat/1.png": PHOTO, "dog/1.png": MASK}, "'dog' seems to hold masks", {"format": "directory"}),
        (
            "images/1.jpg images/2.jpg",
            {"images_family_train.txt": "1 a b\n2 c\n", "images_variant_train.txt": "1 cat\n2 dog\n"},
            "by 'family', 'variant'",
            {"label": "variant"},
        ),
    ],
)
def test_ambiguous_directory_requires_option(open_files, image_names, files, message, options):
    with pytest.raises(DataError, match=message):
        open_files(image_names, files)
    assert open_files([], **options).classes == ["cat", "dog"]


def test_error_without_classes_names_unread_label_file(open_files):
    with pytest.raises(DataError, match=r"may be in 'imagelabels\.mat'"):
        open_files("x_train/1.jpg x_test/2.jpg query/3.jpg", {"imagelabels.mat": b"MATLAB"})


def test_level_takes_split_from_skipped_directories(read_rows):
    rows = read_rows("NCT-100K/a/1.png NCT-100K/b/2.png CRC-VAL-7K/a/3.png", level=2)
    assert rows == "1 a train, 2 b train, 3 a val"


def test_json_captions_are_not_labels(open_files):
    names = [f"{label}/{label}{index}.jpg" for label in "ab" for index in range(6)]
    assert open_files(names, {"texts.json": {name: f"A photo of {name}." for name in names}}).classes == [
        "a",
        "b",
    ]


def test_model_classes_select_directories_over_boxes(read_rows):
    files = {"cat/c1.txt": "0 0.5 0.5 0.2 0.2", "dog/d1.txt": "0 0.5 0.5 0.2 0.2\n1 0.5 0.5 0.2 0.2"}
    assert read_rows("cat/c1.jpg dog/d1.jpg", files, model_classes=["cat", "dog"]) == "c1 cat, d1 dog"


def test_attribute_list_is_read_for_model_classes(read_rows):
    files = {"attributes.txt": "Bald Young\n1.jpg 1 1\n2.jpg -1 1\n"}
    rows = read_rows("aligned/1.jpg aligned/2.jpg", files, model_classes=["Bald", "Young"])
    assert rows == "1 Bald|Young, 2 Young"
