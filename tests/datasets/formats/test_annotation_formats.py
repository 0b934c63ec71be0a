"""Tests for the readers of COCO, Pascal VOC, YOLO, CVAT, Datumaro and FiftyOne."""

import pytest

from visionkit.errors import DataError

BOX = "0.5 0.5 0.2 0.2"


def make_coco(labels_by_name, has_boxes=False, **image_fields):
    """Return a COCO document. Each image's labels are a string of one-letter category names."""
    images = [
        {"id": index, "file_name": name, **{key: values[index] for key, values in image_fields.items()}}
        for index, name in enumerate(labels_by_name)
    ]
    annotations = [
        {"image_id": index, "category_id": ord(label)} | ({"bbox": [0, 0, 1, 1]} if has_boxes else {})
        for index, labels in enumerate(labels_by_name.values())
        for label in labels
    ]
    categories = [{"id": ord(name), "name": name} for name in "xyz"]
    return {"images": images, "annotations": annotations, "categories": categories}


def make_voc(*names, difficult=()):
    objects = "".join(
        f"<object><name>{name}</name><difficult>{int(name in difficult)}</difficult>"
        "<part><name>head</name></part></object>"
        for name in names
    )
    return f"<annotation><filename>stale.jpg</filename>{objects}</annotation>"


def make_cvat(*images):
    return {"annotations.xml": f"<annotations><version>1.1</version><meta/>{''.join(images)}</annotations>"}


def make_datumaro(*items):
    return {
        "categories": {"label": {"labels": [{"name": "x"}, {"name": "y"}]}},
        "items": [
            {
                "id": name,
                "attr": {"frame": 0, "patient_id": patient},
                "annotations": [{"type": kind, "label_id": label_id} for kind, label_id in entries],
            }
            for name, patient, entries in items
        ],
    }


LAYOUTS = {
    "coco labels beside site directories": (
        "east/a.jpg east/b.jpg west/c.jpg west/d.jpg",
        {"all.json": make_coco({"east/a.jpg": "x", "east/b.jpg": "y", "west/c.jpg": "x", "west/d.jpg": ""})},
        "a x, b y, c x",
    ),
    "coco boxes with names that repeat in each split": (
        "train2017/1.jpg train2017/2.jpg val2017/1.jpg test2017/9.jpg",
        {
            "annotations/instances_train2017.json": make_coco({"1.jpg": "xxy", "2.jpg": ""}, True),
            "annotations/instances_val2017.json": make_coco({"1.jpg": "y"}, True),
            "annotations/person_keypoints_train2017.json": make_coco({"1.jpg": "x"}, True),
            "annotations/image_info_test2017.json": make_coco({"9.jpg": ""}),
        },
        "1 x|y train, 1 y val, 2 - train",
    ),
    "coco with a file of all images and a test list": (
        "i/a.jpg i/b.jpg i/c.jpg",
        {
            "all.json": make_coco({"a.jpg": "x", "b.jpg": "y", "c.jpg": "y"}),
            "val.json": make_coco({"b.jpg": "y"}),
            "test.txt": "c.jpg",
        },
        "a x train, b y val, c y test",
    ),
    "coco of a subset of the class directories": (
        "x/a.jpg x/b.jpg x/c.jpg y/d.jpg y/e.jpg",
        {"boxes.json": make_coco({"x/a.jpg": "x"}, True)},
        "a x, b x, c x, d y, e y",
    ),
    "camera trap locations": (
        "a.jpg b.jpg c.jpg d.jpg e.jpg",
        {
            "m.json": make_coco(
                {f"{n}.jpg": "xy"[n > "b"] for n in "abcde"}, location=range(5), seq_id="sssss"
            )
        },
        "a x 0, b x 1, c y 2, d y 3, e y 4",
    ),
    "camera trap sequences at few locations": (
        "a.jpg b.jpg c.jpg",
        {"m.json": make_coco({"a.jpg": "x", "b.jpg": "x", "c.jpg": "y"}, location="lll", seq_id="sst")},
        "a x s, b x s, c y t",
    ),
    "voc objects": (
        [f"VOC2007/JPEGImages/{name}.jpg" for name in "abcd"],
        {
            "VOC2007/Annotations/a.xml": make_voc("x", "y"),
            "VOC2007/Annotations/b.xml": make_voc("x", "y", difficult="y"),
            "VOC2007/Annotations/c.xml": make_voc("y"),
            "VOC2007/Annotations/d.xml": make_voc("y"),
            "VOC2007/ImageSets/Main/trainval.txt": "a\nb\n",
            "VOC2007/ImageSets/Main/val.txt": "b\n",
            "VOC2007/ImageSets/Main/test.txt": "c\n",
            "VOC2007/ImageSets/Segmentation/val.txt": "a\n",
        },
        "a x|y train, b x|y (unknown) val, c y test",
    ),
    "voc class lists": (
        "JPEGImages/1.jpg JPEGImages/2.jpg JPEGImages/3.jpg JPEGImages/4.jpg",
        {
            "ImageSets/Main/train_train.txt": "1  1\n2 -1\n",
            "ImageSets/Main/tv_set_train.txt": "1  1\n2 -1\n",
            "ImageSets/Main/train_val.txt": "3  1\n",
            "ImageSets/Main/tv_set_val.txt": "3  0\n",
            "ImageSets/Main/train_test.txt": "4  0\n",
        },
        "1 train|tv_set train, 2 - train, 3 train|tv_set (unknown) val",
    ),
    "voc sidecars in split directories": (
        "train/1.jpg train/2.jpg valid/1.jpg",
        {"train/1.xml": make_voc("x"), "train/2.xml": make_voc("y"), "valid/1.xml": make_voc("y")},
        "1 x train, 1 y val, 2 y train",
    ),
    "yolo from roboflow": (
        "train/images/1.jpg train/images/2.jpg valid/images/1.jpg test/images/3.jpg",
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
            "names: [no, 01]",
            "train/labels/1.txt": f"0 {BOX}\n1 {BOX} 0.1 0.1\n",
            "valid/labels/1.txt": f"1 {BOX}",
        },
        "1 01 val, 1 01|no train, 2 - train",
    ),
    "yolo with lists and paths of another machine": (
        "images/a.jpg images/b.jpg images/c.jpg",
        {
            "d.yaml": "path: /old\ntrain: one.txt\nval: one.txt\ntest: [images/c.jpg]\n"
            "names:\n  0: x\n  1: y",
            "one.txt": "./images/a.jpg\n./images/b.jpg",
            **{f"labels/{name}.txt": f"{int(name > 'a')} {BOX}" for name in "abc"},
        },
        "a x train, b y train, c y test",
    ),
    "yolo ids that equal the class directories": (
        "x/a.jpg y/b.jpg",
        {"x/a.txt": f"0 {BOX}", "y/b.txt": f"1 {BOX}"},
        "a x, b y",
    ),
    "darknet": (
        "obj/a.jpg obj/b.jpg",
        {
            "obj.names": "x\ny\n",
            "obj/a.txt": f"0 {BOX}",
            "obj/b.txt": f"1 {BOX}",
            "test.txt": "data/obj/b.jpg",
        },
        "a x train, b y test",
    ),
    "cvat tags beside boxes": (
        "images/Train/1.png images/Train/2.png images/Test/1.png",
        make_cvat(
            '<image name="1.png" subset="Train"><box label="z"/><tag label="x">'
            '<attribute name="patient_id">p</attribute></tag><tag label="y"/></image>',
            '<image name="2.png" subset="Train"><box label="z"/></image>',
            '<image name="1.png" subset="Test"><tag label="y">'
            '<attribute name="patient_id">q</attribute></tag></image>',
        ),
        "1 x|y p train, 1 y q test",
    ),
    "cvat boxes in the default subset": (
        "images/default/1.png images/default/2.png",
        make_cvat(
            '<image name="1.png" subset="default"><box label="x"/><box label="x"/></image>',
            '<image name="2.png" subset="default"><skeleton label="y"><points label="1"/></skeleton></image>',
        ),
        "1 x, 2 y",
    ),
    "datumaro": (
        "images/default/1.png images/test/1.png",
        {
            "annotations/default.json": make_datumaro(("1", "p", [("label", 0), ("label", 1)])),
            "annotations/test.json": make_datumaro(("1", "q", [("label", 1), ("bbox", 0)])),
        },
        "1 x|y p train, 1 y q test",
    ),
    "fiftyone": (
        "train/data/1.jpg train/data/2.jpg train/data/3.jpg test/data/1.jpg",
        {
            "train/labels.json": {"classes": ["x", "y"], "labels": {"1": 0, "2": {"label": 1}, "3": None}},
            "test/labels.json": {"classes": None, "labels": {"1": [{"label": "y", "bounding_box": [0]}]}},
        },
        "1 x train, 1 y test, 2 y train",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_yields_expected_rows(read_rows, layout):
    image_names, files, expected = LAYOUTS[layout]
    assert read_rows(image_names, files) == expected


def test_annotation_file_is_accepted_as_data(read_rows):
    files = {"annotations/a.json": make_coco({"a.jpg": "x", "b.jpg": "y"}, site="nn", view="lr")}
    assert read_rows("images/a.jpg images/b.jpg", files, "annotations/a.json") == "a x, b y"
    assert read_rows([], {}, "annotations/a.json", label="view", group="site") == "a l n, b r n"
    image_names, files, expected = LAYOUTS["yolo from roboflow"]
    assert (
        read_rows(
            [f"y/{name}" for name in image_names.split()],
            {f"y/{name}": files[name] for name in files},
            "y/data.yaml",
        )
        == expected
    )


def test_format_option_overrides_detection(open_files):
    image_names, files, _ = LAYOUTS["coco labels beside site directories"]
    assert open_files(image_names, files).format == "coco"
    dataset = open_files([], format="directory")
    assert (dataset.format, dataset.classes) == ("directory", ["east", "west"])
    with pytest.raises(DataError, match="does not have the format 'yolo'"):
        open_files([], format="yolo")


def test_annotation_cannot_name_image_outside_dataset(open_files, tmp_path):
    (tmp_path / "private.jpg").touch()
    dataset = open_files(
        "a.jpg b.jpg", {"m.json": make_coco({"a.jpg": "x", "b.jpg": "y", "../private.jpg": "y"})}
    )
    assert len(dataset) == 2
    assert "private.jpg" in dataset.warnings[0]


YOLO_LABELS = {"a/1.txt": f"0 {BOX}", "b/2.txt": f"1 {BOX}"}
NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
COCO = make_coco({"a/1.jpg": "x", "b/2.jpg": "y", "b/3.jpg": "x"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m.json": COCO | {"categories": []}}, "m.json is invalid: the label id 120 is not"),
        ({"m.json": COCO | {"annotations": [{}]}}, "the key 'image_id' is missing.*--format directory"),
        ({"m.json": COCO | {"images": COCO["images"] * 2}}, "image id '0' is declared 2 times"),
        (
            {"m.json": COCO, "n.json": make_coco({"a/1.jpg": "z"})},
            "m.json and n.json label a.1.jpg differently",
        ),
        ({"m.json": COCO, "t.csv": "path,label\na/1.jpg,u\nb/2.jpg,u"}, "m.json and t.csv .*--format table"),
        ({"m.json": make_coco({"a/1.jpg": "x"})}, "only 1 of the 3 images"),
        ({"m.json": make_coco({"a/1.jpg": "x", "b/2.jpg": "x"})}, "every image the class 'x'"),
        (make_cvat('<track label="x"/>'), "CVAT for video"),
        ({"a/1.xml": "<annotation><object>"}, "1.xml"),
        (YOLO_LABELS | {"data.yaml": "names: [x]"}, "2.txt is invalid: the label id '1' is not"),
        (YOLO_LABELS | {"data.yaml": "names: ["}, "not valid YAML"),
        (YOLO_LABELS | {"data.yaml": NESTED_ALIASES + "names: *a60"}, "must be a list of class names"),
        (YOLO_LABELS | {"b/3.txt": "x 1 1 1 1"}, "3.txt is invalid: expected a class id"),
    ],
)
def test_invalid_annotations_are_rejected(open_files, files, message):
    with pytest.raises(DataError, match=message):
        open_files("a/1.jpg b/2.jpg b/3.jpg", files)
