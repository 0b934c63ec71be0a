"""Tests for the directory layouts of annotation tool exports and public datasets."""

import csv
import io
import json
from pathlib import Path

import pytest
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

from visionkit.datasets import open_data
from visionkit.datasets.loader import open_data_for_model
from visionkit.errors import DataError
from visionkit.model_card import ModelCard

ROBOFLOW_HASH = "0123456789abcdef" * 2


@pytest.fixture
def open_layout(tmp_path):
    tmp_path /= "data"

    def write_and_open(images, tables, relative_path=".", **options):
        for name, text in {**{name: name for name in images.split()}, **tables}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_data(tmp_path / relative_path, **options)

    return write_and_open


def format_rows(dataset):
    """Format each image as `name class group split`, omitting an undefined group or split."""
    names = ["/".join(Path(path).parts[-2:]) for path in dataset.paths]
    optional_columns = [column for column in (dataset.user_groups, dataset.user_splits) if column is not None]
    return sorted(" ".join(row) for row in zip(names, dataset.label_texts, *optional_columns, strict=True))


def make_label_studio_task(name, *annotations):
    results = [
        [{"from_name": "animal", "type": "choices", "value": {"choices": [choice]}}] for choice in annotations
    ]
    predictions = [{"result": [{"value": {"choices": ["fox"]}}]}]
    return {
        "id": 1,
        "data": {"image": name},
        "annotations": [{"result": result} for result in results],
        "predictions": predictions,
    }


def make_label_studio_csv(annotations, column="choice", **extra_columns):
    """Return a Label Studio CSV export; an annotation of None denotes an unannotated task."""
    records = [
        {"id": ord(name), "image": f"/studio/data/upload/1/8a3f1c2b-%{ord(name):X}.jpg", column: annotation}
        | (
            {}
            if annotation is None
            else {"annotation_id": index + 1, "annotator": "1", "lead_time": index + 0.5}
        )
        | {key: values[index] for key, values in extra_columns.items()}
        for index, (name, annotation) in enumerate(annotations)
    ]
    writer = csv.DictWriter(text := io.StringIO(), sorted(records[0]), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(records)
    return {"project-1.csv": text.getvalue()}


def make_metadata_jsonl(*labels):
    lines = (
        json.dumps({"file_name": f"{stem}.jpg", "labels": image_labels})
        for stem, image_labels in zip("abcd", labels, strict=False)
    )
    return {"metadata.jsonl": "\n".join(lines)}


LAYOUTS = {
    "roboflow": (
        "train/north_1.jpg train/south_1.jpg train/north_2.jpg train/south_2.jpg valid/north_3.jpg",
        {
            "train/_classes.csv": "filename, Unlabeled, a, b\nnorth_1.jpg, 0, 1, 0\nsouth_1.jpg, 0, 1, 0\n"
            "north_2.jpg, 0, 0, 1\nsouth_2.jpg, 1, 0, 0\n",
            "valid/_classes.csv": "filename, b\nnorth_3.jpg, 1\n",
            "README.roboflow.txt": "Exported.",
        },
        "train/north_1.jpg a train, train/north_2.jpg b train, train/south_1.jpg a train, "
        "valid/north_3.jpg b val",
    ),
    "hugging face": (
        "train/x/1.png train/y/1.png test/x/1.png",
        {
            "train/metadata.jsonl": '{"file_name": "x/1.png", "label": 1}\n'
            '{"file_name": "y/1.png", "label": 0}',
            "test/metadata.jsonl": '{"file_name": "x/1.png", "label": 0}\n',
        },
        "x/1.png 0 test, x/1.png 1 train, y/1.png 0 train",
    ),
    "kaggle": (
        "train_images/1.png train_images/2.png test_images/1.png test_images/2.png test_images/3.png",
        {
            "train.csv": "id_code,diagnosis\n1,0\n2,4\n",
            "test.csv": "id_code\n1\n2\n3\n",
            "sample_submission.csv": "id_code,diagnosis\n1,0\n2,0\n3,0\n",
        },
        "train_images/1.png 0, train_images/2.png 4",
    ),
    "fastai": (
        "train/1.jpg train/2.jpg train/3.jpg",
        {"train.csv": "fname,labels,is_valid\n1.jpg,a,False\n2.jpg,b,False\n3.jpg,b,True\n"},
        "train/1.jpg a train, train/2.jpg b train, train/3.jpg b val",
    ),
    "label studio csv": (
        "my/a_1.jpg my/b+.jpg my/c.jpg",
        {
            "project-1.csv": "annotation_id,annotator,choice,id,image,lead_time\n"
            "1,1,cat,1,/data/upload/1/8a3f1c2b-a_1.jpg,2.5\n2,1,dog,2,/data/local-files/?d=my/b%2B.jpg,3\n"
            "3,1,,3,s3://bucket/c.jpg,1\n"
        },
        "my/a_1.jpg cat, my/b+.jpg dog",
    ),
    "label studio, multiple choices": (
        "a.jpg b.jpg c.jpg d.jpg",
        make_label_studio_csv([("a", r'{"choices":["x\/z","y"]}'), ("b", "x/z"), ("c", None), ("d", "")]),
        "data/a.jpg x/z|y, data/b.jpg x/z, data/d.jpg ",
    ),
    "label studio, conflicting annotators": (
        "a.jpg b.jpg c.jpg",
        make_label_studio_csv([("a", "x"), ("a", "y"), ("b", "x"), ("c", None)], "labels"),
        "data/a.jpg x, data/a.jpg y, data/b.jpg x",
    ),
    "label studio, custom label column": (
        "a.jpg b.jpg c.jpg d.jpg",
        make_label_studio_csv(zip("abcd", "xxyy", strict=True), "animal", agreement=[100, 50, 100, 100]),
        "data/a.jpg x, data/b.jpg x, data/c.jpg y, data/d.jpg y",
    ),
    "hugging face, lists": (
        "a.jpg b.jpg c.jpg d.jpg",
        make_metadata_jsonl([0, 2], [1], [], None),
        "data/a.jpg 0|2, data/b.jpg 1, data/c.jpg ",
    ),
    "hugging face, split aliases": (
        "train/1.jpg evaluation/1.jpg test-hard/1.jpg",
        {
            f"{split}/metadata.csv": f"photo_file_name,label\n1.jpg,{split[-1]}x\n"
            for split in ("train", "evaluation", "test-hard")
        },
        "evaluation/1.jpg nx test, test-hard/1.jpg dx test, train/1.jpg nx train",
    ),
    "food-11": (
        "training/x/1.jpg validation/y/2.jpg evaluation/x/3.jpg",
        {},
        "x/1.jpg x train, x/3.jpg x test, y/2.jpg y val",
    ),
    "eval and dev in split column": (
        "a.jpg b.jpg c.jpg",
        {"labels.csv": "id,label,split\na,x,train\nb,y,dev\nc,x,eval\n"},
        "data/a.jpg x train, data/b.jpg y val, data/c.jpg x test",
    ),
    "eval and dev tables": (
        "a.jpg b.jpg c.jpg",
        {"train.csv": "id,label\na,x\n", "dev.csv": "id,label\nb,y\n", "eval.csv": "id,label\nc,x\n"},
        "data/a.jpg x train, data/b.jpg y val, data/c.jpg x test",
    ),
    **{
        f"{table}.csv with image directory {directory}": (
            f"train/1.jpg {directory}/1.jpg",
            {"train.csv": "id,label\n1,x\n", f"{table}.csv": "id,label\n1,y\n"},
            f"{directory}/1.jpg y val, train/1.jpg x train",
        )
        for table, directory in [("val", "eval"), ("eval", "dev"), ("val_eval", "eval")]
    },
    "eval and dev with per-split ids": (
        "train/1.jpg train/2.jpg dev/1.jpg dev/2.jpg eval/1.jpg eval/2.jpg",
        {f"{split}.csv": f"id,label\n1,{split[0]}\n2,{split[0]}\n" for split in ("train", "dev", "eval")},
        "dev/1.jpg d val, dev/2.jpg d val, eval/1.jpg e test, eval/2.jpg e test, "
        "train/1.jpg t train, train/2.jpg t train",
    ),
    "labels named like label studio columns": (
        "a.jpg b.jpg c.jpg",
        {"labels.csv": "file,History,Agreement,Art\na.jpg,1,1,0\nb.jpg,0,1,1\nc.jpg,1,0,1\n"},
        "data/a.jpg Agreement|History, data/b.jpg Agreement|Art, data/c.jpg Art|History",
    ),
    "fastai, majority validation split": (
        "i/1.jpg i/2.jpg i/3.jpg i/4.jpg i/5.jpg",
        {"train.csv": "fname,labels,is_valid\n1,a,True\n2,b,True\n3,a b,True\n4,a,False\n5,b,False\n"},
        "i/1.jpg a val, i/2.jpg b val, i/3.jpg a|b val, i/4.jpg a train, i/5.jpg b train",
    ),
    "label studio json": (
        "my/a.jpg my/b.jpg my/c.jpg",
        {
            "project-1.json": json.dumps(
                [
                    make_label_studio_task("/data/upload/1/8a3f1c2b-a.jpg", "cat"),
                    make_label_studio_task("b.jpg", "dog"),
                    make_label_studio_task("c.jpg"),
                ]
            )
        },
        "my/a.jpg cat, my/b.jpg dog",
    ),
    "cvat": (
        "images/1.png images/0.png images/2.png",
        {
            "annotations.xml": '<annotations><version>1.1</version><meta/><image id="0" name="1.png">'
            '<tag label="a" source="manual"/></image><image id="1" name="0.png"><tag label="b"/></image>'
            '<image id="2" name="2.png"/></annotations>'
        },
        "images/0.png b, images/1.png a",
    ),
    "datumaro": (
        "images/default/p.png images/default/q.png",
        {
            "annotations/default.json": json.dumps(
                {
                    "categories": {"label": {"labels": [{"name": "a"}, {"name": "b"}]}},
                    "items": [
                        {"id": n, "annotations": [{"type": "label", "label_id": i}]}
                        for i, n in enumerate("pq")
                    ],
                }
            )
        },
        "default/p.png a, default/q.png b",
    ),
    "ham10000": (
        "part_1/ISIC_1.jpg part_2/ISIC_2.jpg",
        {
            "HAM10000_metadata.csv": "lesion_id,image_id,dx,dx_type,age\n"
            "H1,ISIC_1,nv,histo,80\nH2,ISIC_2,mel,histo,\n",
            "hmnist_8_8_L.csv": "pixel0,pixel1,label\n3,4,2\n",
        },
        "part_1/ISIC_1.jpg nv H1, part_2/ISIC_2.jpg mel H2",
    ),
    "isic": (
        "input/I_1.jpg input/I_2.jpg",
        {
            "ISIC_Training_GroundTruth.csv": "image,MEL,NV,UNK\nI_1,0.0,1.0,0.0\nI_2,1.0,0.0,0.0\n",
            "ISIC_Training_Metadata.csv": "image,anatom_site_general,lesion_id\nI_2,arm,L2\nI_1,arm,L1\n",
        },
        "input/I_1.jpg NV L1, input/I_2.jpg MEL L2",
    ),
    "chestx-ray14": (
        "images_001/images/1_0.png images_001/images/1_1.png images_002/images/2_0.png",
        {
            "Data_Entry_2017.csv": "Image Index,Finding Labels,Patient ID,OriginalImage[Width,Height],\n"
            "1_0.png,Mass|Edema,1,9,9,\n1_1.png,No Finding,1,9,9,\n2_0.png,Mass,2,9,9,\n",
            "BBox_List_2017.csv": "Image Index,Finding Label,Bbox [x,y,w,h],,,\n1_0.png,Mass,1,2,3,4\n",
            "train_val_list.txt": "1_0.png\n1_1.png",
            "test_list.txt": "2_0.png",
        },
        "images/1_0.png Edema|Mass 1 train, images/1_1.png No Finding 1 train, images/2_0.png Mass 2 test",
    ),
    "headerless lists": (
        "i/1.jpg i/2.jpg i/3.jpg",
        {"train.txt": "i/1.jpg 0\ni/2.jpg 1\n", "val.txt": "i/3.jpg 1\n"},
        "i/1.jpg 0 train, i/2.jpg 1 train, i/3.jpg 1 val",
    ),
    "classes with reserved names": (
        "1.jpg 2.jpg 3.jpg",
        {"_classes.csv": "filename, camera, label, x\n1.jpg, 1, 0, 0\n2.jpg, 0, 1, 0\n3.jpg, 0, 0, 1\n"},
        "data/1.jpg camera, data/2.jpg label, data/3.jpg x",
    ),
    "split column and test table": (
        "a.jpg b.jpg c.jpg",
        {"train.csv": "id,label,is_valid\na,x,0\nb,y,1\n", "test.csv": "id,label\nc,x\n"},
        "data/a.jpg x train, data/b.jpg y val, data/c.jpg x test",
    ),
    "test table with missing images": (
        "train/1.jpg train/2.jpg",
        {"train.csv": "id,label\n1,x\n2,y\n", "test.csv": "id,label\n1,0.0\n2,0.0\n"},
        "train/1.jpg x, train/2.jpg y",
    ),
    "headerless id table": (
        "i/I_1.jpg i/I_2.jpg",
        {"GroundTruth.csv": "I_1,x\nI_2,y\n"},
        "i/I_1.jpg x, i/I_2.jpg y",
    ),
    "duplicate file names in patient directories": (
        "1/1.png 1/2.png 2/1.png",
        {"train.csv": "patient_id,image_id,label\n1,2,x\n2,1,y\n1,1,x\n"},
        "1/1.png x 1, 1/2.png x 1, 2/1.png y 2",
    ),
    "class directories and unrelated tables": (
        "a/0.png a/1.png a/2.png b/3.png b/4.png",
        {
            "tiles.csv": "path,level\na/0.png,0\na/1.png,1\na/2.png,2\nb/3.png,0\n",
            "qc.csv": "file,blurry,dark\n0.png,1,0\n1.png,0,0\n3.png,0,1\n",
            "classes.csv": "id,label\n0,b\n1,a\n",
            "train_log.csv": "",
            **{f"train_{n}.txt": "a/0.png\nb/3.png\nb/4.png" for n in (1, 2)},
            **{f"val_{n}.txt": "a/1.png\na/2.png" for n in (1, 2)},
        },
        "a/0.png a train, a/1.png a val, a/2.png a val, b/3.png b train, b/4.png b train",
    ),
    "class directories and patient table": (
        "a/1.png b/1.png",
        {"info.csv": "file,patient\na/1.png,p\nb/1.png,q\n"},
        "a/1.png a p, b/1.png b q",
    ),
    "class directories and partial label table": (
        "a/1.png a/2.png b/3.png",
        {"labels.csv": "file,label\n1.png,a\n"},
        "a/1.png a, a/2.png a, b/3.png b",
    ),
    "class directories and predictions table": (
        "a/1.png b/1.png",
        {
            "answers.csv": "path,label,confidence,unfamiliar\na/1.png,b,1,False\nb/1.png,a,1,False\n",
            "a/1.json": "[",
        },
        "a/1.png a, b/1.png b",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_yields_expected_rows(open_layout, layout):
    images, tables, expected = LAYOUTS[layout]
    assert format_rows(open_layout(images, tables)) == expected.split(", ")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"labels.csv": "file,label\n1.png,x\n"}, "labels only 1 of the 3 images"),
        ({"metadata.csv": "file,fruit\n1.png,x\n2.png,y\n3.png,y\n"}, "may contain labels in 'fruit'"),
        ({"labels.csv": "file,label\n1.png,é\n2.png,y\n".encode("cp1252")}, "not UTF-8"),
        ({"metadata.parquet": "PAR1"}, "Cannot read .*metadata.parquet"),
        ({f"{n}.csv": f"file,label\n1.png,{n}\n2.png,y\n" for n in "vw"}, "label 1 image differently"),
    ],
)
def test_ambiguous_or_unreadable_table_is_rejected(open_layout, tables, message):
    with pytest.raises(DataError, match=message):
        open_layout("a/1.png a/2.png b/3.png", tables)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            make_label_studio_csv(
                [(stem, f'[{{"x":1,"rectanglelabels":["{stem}"]}}]') for stem in "ab"], "label"
            ),
            "regions",
        ),
        (make_label_studio_csv([("a", "x"), ("b", "y"), ("c", "y")], label="xxy"), "'choice', 'label'"),
        (make_metadata_jsonl([0, 1, 1], [1, 0, 0]), "0/1 vectors without class names"),
        (make_metadata_jsonl([False, True], [True, False]), "0/1 vectors without class names"),
        (make_metadata_jsonl([0.0, 1.0], [1.0, 0.0]), "0/1 vectors without class names"),
        (make_metadata_jsonl("[0. 1.]", "[1. 0.]"), "0/1 vectors without class names"),
        (make_metadata_jsonl("0 1 1", "1 0 0"), "0/1 vectors without class names"),
        ({"train.csv": "Image,Id\na.jpg,w_1\nb.jpg,w_2\nc.jpg,w_3\n"}, "train.csv .* --label.* 'Id'"),
    ],
)
def test_non_class_label_column_is_rejected(open_layout, tables, message):
    with pytest.raises(DataError, match=message):
        open_layout("a.jpg b.jpg c.jpg", tables)


def test_label_option_selects_directory_names(open_layout):
    tables = {"labels.csv": "file,label,patient\n1.png,x,p\n2.png,y,q\n"}
    assert format_rows(dataset := open_layout("a/1.png b/2.png", tables, label="folder")) == [
        "a/1.png a p",
        "b/2.png b q",
    ]
    model_card = ModelCard(["a", "b"], None, label_column="folder")
    assert open_data_for_model(model_card, Path(dataset.paths[0]).parents[1]).label_texts == ["a", "b"]


def test_missing_files_and_unlisted_images_are_reported(open_layout):
    dataset = open_layout("1.png 2.png 3.png", {"labels.csv": "id,label\n1,a\n2,b\n4,b\n"})
    assert "In line 4, there is no file '4'" in dataset.warnings[0]
    assert "1 image that no label table lists, such as 3.png" in dataset.warnings[1]


def test_missing_file_does_not_resolve_to_same_basename(open_layout):
    tables = {"m.csv": "path,label\n/old/a/1.png,a\n/old/b/1.png,b\n/old/a/2.png,a\n"}
    with pytest.raises(DataError, match=r"line 4: there is no file '/old/a/2\.png'"):
        open_layout("a/1.png b/1.png b/2.png", tables, "m.csv")


def test_ambiguous_image_ids_require_root(open_layout, tmp_path):
    with pytest.raises(DataError, match=r"may be .* --root"):
        open_layout("big/1.png big/2.png small/1.png small/2.png", {"m.csv": "id,label\n1,a\n2,b\n"}, "m.csv")
    assert format_rows(open_data(tmp_path / "data/m.csv", root=tmp_path / "data/big")) == [
        "big/1.png a",
        "big/2.png b",
    ]


def test_images_resolve_in_sibling_directory_of_table(open_layout):
    dataset = open_layout(
        "images/1.png images/2.png", {"labels/m.csv": "id,label\n1,a\n2,b\n"}, "labels/m.csv"
    )
    assert format_rows(dataset) == ["images/1.png a", "images/2.png b"]


def test_augmented_duplicates_are_grouped_by_file_name(open_layout):
    names = [
        f"{directory}/{stem}_jpg.rf.{ROBOFLOW_HASH}{index}.jpg"
        for index, (directory, stem) in enumerate(["ap", "ap", "aq", "bp"])
    ]
    assert open_layout(" ".join(names), {}).linked_groups.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("patient_ids", "expected_groups"),
    [("Ann ann Bo Cy", [0, 0, 2, 3]), ("X1 X1 X1 X1", [0, 1, 2, 2]), ("A A anon anon", [0, 0, 2, 2])],
)
def test_dicom_files_are_grouped_by_patient_without_storing_id(tmp_path, patient_ids, expected_groups):
    for index, patient_id in enumerate(patient_ids.split()):
        dicom_dataset = Dataset()
        dicom_dataset.file_meta = FileMetaDataset()
        dicom_dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dicom_dataset.SOPClassUID = CTImageStorage
        dicom_dataset.SOPInstanceUID = f"1.2.{index}"
        dicom_dataset.Rows = dicom_dataset.Columns = 8
        dicom_dataset.PatientID = patient_id
        dicom_dataset.StudyInstanceUID = f"1.3.{min(index, 2)}"
        (directory := tmp_path / "ab"[index // 2]).mkdir(exist_ok=True)
        dicom_dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    dataset = open_data(tmp_path)
    assert [dataset.user_groups.index(group) for group in dataset.user_groups] == expected_groups
    assert not any(
        patient_id.lower() in str(vars(dataset)).lower().replace(str(tmp_path).lower(), "")
        for patient_id in ("Ann", "X1")
    )
    assert open_data(tmp_path, group="none").user_groups is None
    (tmp_path / "studies.csv").write_text("file,study_id\n0.dcm,a\n1.dcm,b\n2.dcm,c\n3.dcm,d\n")
    assert open_data(tmp_path).user_groups == dataset.user_groups


def test_patient_groups_are_parsed_from_paths_below_root(open_layout):
    assert open_layout("p/a/Patient_01/1.png p/b/x_patient1.png p/b/subject2.png", {}, "p").user_groups == [
        "patient1",
        "subject2",
        "patient1",
    ]
    assert open_layout("subject1/a/1.png subject1/b/1.png", {}, "subject1").user_groups is None
