"""Tests for stored feedback, read with the dataset loader that `update` uses."""

import itertools
import json
from pathlib import Path

import pytest

from visionkit.datasets.loader import open_data_for_model
from visionkit.deploy.server import create_app
from visionkit.deploy.server.feedback import table
from visionkit.deploy.sort_directory import SortedOutputDirectory
from visionkit.errors import OptionError
from visionkit.utils.csv_files import read_csv

testclient = pytest.importorskip("fastapi.testclient")
ZERO_WIDTH_NON_JOINER_LABEL = "ترک\u200cخورد"


@pytest.fixture
def feedback_directory(tmp_path):
    return tmp_path / "feedback"


@pytest.fixture
def create_client(feedback_directory, photos):
    """Return a factory of test clients whose `post_feedback(index)` uploads the image `red/{index}.png`."""

    def create_feedback_client(model):
        client = testclient.TestClient(
            create_app(model, feedback=feedback_directory), base_url="http://127.0.0.1"
        )
        client.post_feedback = lambda index, name="a.png", **fields: client.post(
            "/feedback", files={"file": (name, (photos / "red" / f"{index}.png").read_bytes())}, data=fields
        )
        return client

    return create_feedback_client


def read_label_column(feedback_directory):
    return [row["labels"] for row in read_csv(feedback_directory / "labels.csv")]


def load_label_texts(model, feedback_directory):
    return open_data_for_model(model.card, feedback_directory).label_texts


def test_new_class_persists_across_restart_with_canonical_name(create_client, predictor, feedback_directory):
    names = ["Dark\u00a0pink", ZERO_WIDTH_NON_JOINER_LABEL]
    responses = [
        create_client(predictor).post_feedback(index, label=name) for index, name in enumerate(names)
    ]
    assert [response.json()["label"] for response in responses] == names
    client = create_client(predictor)
    assert client.get("/model").json()["new_classes"] == names
    assert client.post_feedback(2, label="dark PINK").json()["label"] == names[0]
    assert load_label_texts(predictor, feedback_directory) == [names[0], *names]
    client.post_feedback(1, label="red")
    assert client.get("/model").json()["new_classes"] == names[:1]


def test_class_directories_are_distinct_on_case_insensitive_file_systems(
    create_client, predictor, override_model_card, feedback_directory, photos, tmp_path
):
    model = override_model_card(predictor, classes=["A", "a", "B"])
    for index, label in enumerate(model.classes):
        create_client(model).post_feedback(index, label=label)
    assert load_label_texts(model, feedback_directory) == model.classes
    for prediction in model.predict([photos / name / "0.png" for name in predictor.classes]):
        SortedOutputDirectory(tmp_path / "sorted", [*prediction.probabilities]).add_image(prediction)
    for directory in (feedback_directory, tmp_path / "sorted"):
        assert {path.name for path in directory.glob("*/")} == {"%41", "a", "B"}


def test_class_name_exceeding_directory_name_limit_round_trips(
    create_client, predictor, override_model_card, feedback_directory
):
    model = override_model_card(predictor, classes=["猫" * 90 + "a", "猫" * 90 + "b", "a/b" * 70])
    client = create_client(model)
    for index, label in enumerate(model.classes):
        assert client.post_feedback(index, label=label).json()["label"] == label
    assert client.get("/model").json()["new_classes"] == []
    assert sorted(load_label_texts(model, feedback_directory)) == sorted(model.classes)
    assert client.post_feedback(3, label="犬" * 90).status_code == 422


def test_feedback_response_flags_holdout_images(trained_run, predictor, onnx_export, feedback_directory):
    paths = {row["split"]: row["path"] for row in read_csv(trained_run.folder / "split.csv")}
    for model, holdout_splits in ((predictor, {"val", "test"}), (onnx_export, {"test"})):
        client = testclient.TestClient(
            create_app(model, feedback=feedback_directory), base_url="http://127.0.0.1"
        )
        for split, path in paths.items():
            # `held_out` must not depend on metadata, or a client could use it to verify a patient ID.
            for metadata in (b"", b"PatientID=1234567"):
                files = {"file": ("image.png", Path(path).read_bytes() + metadata)}
                response = client.post("/feedback", files=files, data={"label": "red"}).json()
                assert response["held_out"] == (split in holdout_splits)


def test_multilabel_prediction_matches_cli_and_thresholds(
    create_client, multilabel_predictor, multilabel_run, cli
):
    client = create_client(multilabel_predictor)
    path = read_csv(multilabel_run.folder / "split.csv")[0]["path"]
    with open(path, "rb") as file:
        prediction = client.post("/predict", files={"file": file}).json()
    cli_prediction = json.loads(cli("predict", multilabel_run.folder, path, "--json")[1])
    assert prediction == cli_prediction | {"path": "0.png"}
    thresholds = client.get("/model").json()["thresholds"]
    assert list(thresholds.values()) == multilabel_predictor.card.task.thresholds
    assert prediction["labels"] == [
        name for name, probability in prediction["probabilities"].items() if probability >= thresholds[name]
    ]


def test_openapi_schema_matches_response_fields(
    create_client, predictor, multilabel_predictor, photos, feedback_directory
):
    for model, fields in ((multilabel_predictor, {"labels": "red"}), (predictor, {"label": "red"})):
        client = create_client(model)
        files = {"file": (photos / "red" / "0.png").read_bytes()}
        openapi_spec = client.get("/openapi.json").json()
        for route in ("/predict", "/explain", "/feedback", "/model"):
            [(method, operation)] = openapi_spec["paths"][route].items()
            schema_reference = operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"]
            schema_name = schema_reference.split("/")[-1]
            response = client.request(method, route, files=files, data=fields).json()
            assert set(response) == set(openapi_spec["components"]["schemas"][schema_name]["required"])
        feedback_directory.rename(feedback_directory.with_name(model.card.task.name))


def test_empty_label_set_replaces_previous_row_of_same_image(
    create_client, multilabel_predictor, feedback_directory
):
    client = create_client(multilabel_predictor)
    assert client.post_feedback(0, labels="RED|blues").json()["labels"] == ["blue", "red"]
    assert client.post_feedback(0, "b.jpg", labels="").json()["labels"] == []
    data = open_data_for_model(multilabel_predictor.card, feedback_directory).with_classes(
        multilabel_predictor.classes
    )
    assert data.labels.tolist() == [[0, 0, 0]]
    assert len(list((feedback_directory / "images").iterdir())) == 1


def test_undisplayed_labels_are_stored_as_unknown(
    create_client, multilabel_predictor, override_model_card, feedback_directory
):
    client = create_client(multilabel_predictor)
    client.post_feedback(0, labels="red")
    assert client.post_feedback(1, labels="pink", shown="red|green").json()["unknown"] == ["blue"]
    client.post_feedback(2, labels=["blue", "green"])
    client.post_feedback(3, labels="", shown="red|green|blue|Pink")
    expected = ["pink (unknown)|red", "blue (unknown)|pink", "blue|green|pink (unknown)", ""]
    assert (
        read_label_column(feedback_directory)
        == load_label_texts(multilabel_predictor, feedback_directory)
        == expected
    )
    client.post_feedback(2, labels="", shown="green")
    assert read_label_column(feedback_directory)[-1] == "blue|pink (unknown)"
    restarted_client = create_client(
        override_model_card(multilabel_predictor, classes=["Pink", "grey", "red"])
    )
    assert read_label_column(feedback_directory)[:2] == [
        "grey (unknown)|Pink (unknown)|red",
        "blue (unknown)|grey (unknown)|Pink",
    ]
    assert restarted_client.get("/model").json()["new_classes"] == ["blue", "green"]


def test_label_without_observations_loads_as_unknown(create_client, multilabel_predictor, feedback_directory):
    create_client(multilabel_predictor).post_feedback(0, labels="red", shown="red|green")
    data = open_data_for_model(multilabel_predictor.card, feedback_directory).with_classes(
        multilabel_predictor.classes
    )
    assert data.labels.tolist() == [[-1, 0, 1]]


def test_reverted_new_label_is_removed_from_table(create_client, multilabel_predictor, feedback_directory):
    client = create_client(multilabel_predictor)
    client.post_feedback(0, labels="red")
    client.post_feedback(1, labels="pnik")
    client.post_feedback(1, labels="green", shown="red|green|blue|pnik")
    assert read_label_column(feedback_directory) == ["red", "green"]
    assert client.get("/model").json()["new_classes"] == []


@pytest.mark.parametrize(
    "name",
    [
        "solar panel",
        "a, b",
        "a;b",
        "1 2",
        "NaN",
        "unlabelled",
        "[1]",
        "=SUM(1)",
        '"x',
        "a.png",
        ZERO_WIDTH_NON_JOINER_LABEL,
    ],
)
def test_label_round_trips_through_feedback_table(
    create_client, multilabel_predictor, feedback_directory, name
):
    client = create_client(multilabel_predictor)
    client.post_feedback(0, labels=name)
    assert load_label_texts(multilabel_predictor, feedback_directory) == [name]
    client.post_feedback(1, labels="")
    assert load_label_texts(multilabel_predictor, feedback_directory) == [name, f"{name} (unknown)"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"label": "red"}, {"labels": "", "shown": ""}]
    + [{"labels": name} for name in ("red (unknown)", "a\nb", " ", "\u200c", "a\u202eb", "a" * 256)],
)
def test_multilabel_feedback_rejects_invalid_labels(
    create_client, multilabel_predictor, feedback_directory, fields
):
    assert create_client(multilabel_predictor).post_feedback(0, **fields).status_code == 422
    assert not list(feedback_directory.glob("[!.]*"))


def test_feedback_preserves_external_table_edits(create_client, multilabel_predictor, feedback_directory):
    client = create_client(multilabel_predictor)
    client.post_feedback(0, labels="red")
    table_path = feedback_directory / "labels.csv"
    [row] = read_csv(table_path)
    table_path.write_text(f"path;labels;patient\r\n{row['path']};green | blue;7\r\n", "utf-8-sig")
    client.post_feedback(1, labels="red")
    assert [[*row.values()][1:] for row in read_csv(table_path)] == [["blue|green", "7"], ["red", ""]]
    table_path.write_text(corrupt_content := 'path,labels\n"a.png')
    assert client.post_feedback(2, labels="red").status_code == 507
    assert table_path.read_text() == corrupt_content


@pytest.mark.parametrize("successful_write_count", range(4))
def test_table_stays_consistent_after_write_failure(
    create_client, multilabel_predictor, feedback_directory, monkeypatch, successful_write_count
):
    client = create_client(multilabel_predictor)
    write_counter = itertools.count()
    client.post_feedback(0, labels="red")

    def inject_failure(write_file):
        def write_until_disk_full(*arguments):
            if next(write_counter) >= successful_write_count:
                raise OSError(28, "No space left on device")
            write_file(*arguments)

        return write_until_disk_full

    with monkeypatch.context() as patch:
        for name in ("write_csv", "write_atomically"):
            patch.setattr(table, name, inject_failure(getattr(table, name)))
        assert client.post_feedback(1, labels="pink").status_code == 507
    assert load_label_texts(multilabel_predictor, feedback_directory) in (["red"], ["pink (unknown)|red"])
    create_client(multilabel_predictor).post_feedback(1, labels="pink")
    assert load_label_texts(multilabel_predictor, feedback_directory) == ["pink (unknown)|red", "pink"]


def test_server_rejects_incompatible_feedback_directory(
    create_client, predictor, multilabel_predictor, feedback_directory, make_multilabel_table
):
    for first_model, second_model in ((predictor, multilabel_predictor), (multilabel_predictor, predictor)):
        create_client(first_model).post_feedback(0, label="red", labels="red")
        with pytest.raises(OptionError, match="a different task"):
            create_client(second_model)
        feedback_directory.rename(feedback_directory.with_name(first_model.card.task.name))
    make_multilabel_table(feedback_directory, 2)
    with pytest.raises(OptionError, match="not server feedback"):
        create_client(multilabel_predictor)
