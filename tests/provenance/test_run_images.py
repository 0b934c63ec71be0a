"""Tests that training images and groups never leak into test scores after data files are modified."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import visionkit
from visionkit.datasets import ImageDataset
from visionkit.engine import Checkpoint, Engine
from visionkit.errors import DataError
from visionkit.provenance import find_run_images
from visionkit.provenance.export_samples import find_samples
from visionkit.provenance.leakage import LeakageLevel, compute_leakage_levels
from visionkit.runs import RunDirectory
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.utils.csv_files import read_csv, write_csv

IMAGE_COUNT = 48
CHILD_RUN_OPTIONS = {"epochs": 1, "settings": {"stages.0.passes": 1}}
SMALL_RECIPE = {"model": {"name": "compact_convnet", "width": 8}, "epochs": 1}
FILE_MUTATIONS = st.sampled_from(
    ["keep", "keep", "swap", "swap", "rename", "move", "convert", "compress", "delete"]
)


def make_images(image_count, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (image_count, 8, 8), np.uint8)
    return np.stack([Image.fromarray(c).resize((32, 32), Image.Resampling.BICUBIC) for c in coarse])


IMAGES = make_images(IMAGE_COUNT + 12)


def find_image_index(image):
    """Return the index of the element of `IMAGES` nearest to `image`, a path or an (H, W, C) array."""
    pixels = np.asarray(Image.open(image).convert("L")) if isinstance(image, str | Path) else image[..., 0]
    return int(np.abs(IMAGES - pixels.astype(int)).mean(axis=(1, 2)).argmin())


def get_patient_id(index):
    """Return the patient id of image `index`.

    Each patient has 2 images below `IMAGE_COUNT`. Higher indices are follow-up images of patients 0 to 11.
    """
    return index // 2 if index < IMAGE_COUNT else index - IMAGE_COUNT


def get_label(index):
    return "ab"[get_patient_id(index) % 2]


def write_manifest(path, files):
    rows = [(file, get_label(index), f"patient {get_patient_id(index)}") for index, file in files.items()]
    write_csv(path, ["path", "label", "group"], rows)
    return path


def write_images(directory, indices):
    directory.mkdir(parents=True)
    for index in indices:
        Image.fromarray(IMAGES[index]).save(directory / f"{index}.png")
    return {index: directory / f"{index}.png" for index in indices}


@pytest.fixture(scope="module", autouse=True)
def _disable_reports():
    """Disable report rendering, which would double the run time of tests that read only CSV files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("visionkit.report.write_report", lambda path, _: path.touch())
        yield


@pytest.fixture(scope="module")
def study_runs(tmp_path_factory):
    """Create a `train` run, its export and an `Engine` run on the same files."""
    root = tmp_path_factory.mktemp("study")
    manifest = write_manifest(root / "old.csv", write_images(root / "data" / "first", range(IMAGE_COUNT)))
    run = visionkit.train(manifest, root / "train", recipe=SMALL_RECIPE)
    model = visionkit.build("model", "compact_convnet", num_classes=2, width=8)
    Engine(model, callbacks=[Checkpoint(root / "engine")]).train(manifest, 1)
    visionkit.export(run, root / "model.onnx")
    return root, {find_image_index(row["path"]): row["split"] for row in read_csv(run.folder / "split.csv")}


def mutate_files(root, mutations, rng):
    shutil.rmtree(root / "data")
    files = write_images(root / "data" / "first", range(IMAGE_COUNT))
    (root / "data" / "second").mkdir()
    swapped = [index for index, mutation in enumerate(mutations) if mutation == "swap"]
    new_paths = {
        index: files[other_index]
        for index, other_index in zip(swapped, rng.permutation(swapped), strict=True)
    }
    for index, mutation in enumerate(mutations):
        old_path = files[index]
        new_paths[index] = new_paths.get(index) or {
            "rename": old_path.with_stem(f"renamed {rng.integers(1e9)}"),
            "move": root / "data" / "second" / old_path.name,
            "convert": old_path.with_suffix(".bmp"),
            "compress": old_path.with_suffix(".jpg"),
        }.get(mutation, old_path)
        old_path.unlink()
    remaining_paths = {int(i): new_paths[i] for i in rng.permutation(IMAGE_COUNT) if mutations[i] != "delete"}
    for index, path in remaining_paths.items():
        Image.fromarray(IMAGES[index]).save(path)
    return remaining_paths


@pytest.mark.parametrize("command", ["evaluate", "compare", "export", "update", "prune"])
@settings(max_examples=6)
@given(
    mutations=st.lists(FILE_MUTATIONS, min_size=IMAGE_COUNT, max_size=IMAGE_COUNT).filter(
        lambda f: f.count("delete") < 16
    ),
    run_type=st.sampled_from(["train", "engine"]),
    seed=st.integers(0, 9),
)
def test_training_data_never_leaks_after_file_mutations(
    study_runs, tmp_path_factory, command, mutations, run_type, seed
):
    root, split_by_index = study_runs
    output_directory = tmp_path_factory.mktemp("out")
    run = root / run_type
    files = mutate_files(root, mutations, np.random.default_rng(seed))
    follow_up_files = write_images(output_directory / "later", range(IMAGE_COUNT, IMAGE_COUNT + 12))
    training_patients = {get_patient_id(index) for index, split in split_by_index.items() if split != "test"}

    def read_scored_indices(directory):
        rows = read_csv(Path(directory) / "predictions.csv")
        assert all(row["label"] == get_label(find_image_index(row["path"])) for row in rows)
        return {find_image_index(row["path"]) for row in rows}

    def assert_no_leakage(model, name, excluded_patients):
        expected_indices = {
            index for index in files | follow_up_files if get_patient_id(index) not in excluded_patients
        }
        full_manifest = write_manifest(output_directory / "all.csv", files | follow_up_files)
        assert (
            read_scored_indices(visionkit.evaluate(model, full_manifest, out=output_directory / name))
            == expected_indices
        )
        write_csv(
            output_directory / "ungrouped.csv",
            ["path", "label"],
            [(file, get_label(i)) for i, file in files.items()],
        )
        test_indices = {index for index in files if split_by_index[index] == "test"}
        assert (
            read_scored_indices(
                visionkit.evaluate(
                    model, output_directory / "ungrouped.csv", out=output_directory / f"ungrouped {name}"
                )
            )
            == test_indices
        )

    if command == "evaluate":
        assert_no_leakage(run, "run", training_patients)
        # An export stores no group ids, so it excludes a patient only if the data includes a training image.
        assert_no_leakage(root / "model.onnx", "export", training_patients & {*map(get_patient_id, files)})
    elif command == "compare":
        if any(
            mutations[index] in ("delete", "move")
            for index in split_by_index
            if split_by_index[index] == "test"
        ):
            with pytest.raises(DataError, match="Cannot find"):
                visionkit.compare(root / "train", root / "engine")
        else:
            assert visionkit.compare(root / "train", root / "engine").n == [*split_by_index.values()].count(
                "test"
            )
        evaluations = [
            visionkit.evaluate(m, write_manifest(output_directory / "m.csv", files))
            for m in (run, root / "model.onnx")
        ]
        assert visionkit.compare(evaluations).n == sum(split_by_index[index] == "test" for index in files)
    elif command == "export":
        run_directory = RunDirectory(run)
        _, images = find_samples(
            run_directory,
            run_directory.read_model_card(),
            write_manifest(output_directory / "m.csv", files),
            None,
        )
        assert {find_image_index(image) for image in images.check_inputs} == {
            i for i in files if split_by_index[i] == "val"
        }
        assert {find_image_index(image) for image in images.calibration_inputs} == {
            i for i in files if split_by_index[i] == "train"
        }
        assert ["ab"[class_index] for class_index in images.labels] == [
            get_label(find_image_index(i)) for i in images.check_inputs
        ]
    else:
        arguments = (
            [write_manifest(output_directory / "new.csv", follow_up_files)] if command == "update" else []
        )
        child = getattr(visionkit, command)(
            run, *arguments, output_directory / "child", old_data=root / "data", **CHILD_RUN_OPTIONS
        )
        rows = {find_image_index(row["path"]): row for row in read_csv(child.folder / "split.csv")}
        assert {i: (row["label"], row["split"]) for i, row in rows.items() if i < IMAGE_COUNT} == {
            index: (get_label(index), split_by_index[index]) for index in files
        }
        assert not {get_patient_id(index) for index in read_scored_indices(child)} & training_patients
        # The child run also records the parent run's missing images.
        files = write_images(output_directory / "restored", range(IMAGE_COUNT))
        training_patients |= {get_patient_id(index) for index, row in rows.items() if row["split"] != "test"}
        result = visionkit.evaluate(child, write_manifest(output_directory / "restored.csv", files))
        assert read_scored_indices(result) == {
            index for index in files if get_patient_id(index) not in training_patients
        }


def test_shuffled_arrays_preserve_labels_and_split(tmp_path):
    images = make_images(60, seed=1)
    labels = np.arange(60) % 2
    order = np.random.default_rng(0).permutation(60)
    parent = visionkit.train((images, labels), tmp_path / "old", recipe=SMALL_RECIPE)
    children = [
        visionkit.prune(parent, tmp_path / name, old_data=data, **CHILD_RUN_OPTIONS)
        for name, data in {"original": (images, labels), "shuffled": (images[order], labels[order])}.items()
    ]
    for name in ("model.safetensors", "split.csv", "predictions.csv"):
        assert len({(child.folder / name).read_bytes() for child in children}) == 1


def test_update_excludes_test_image_from_parent_training_group(tmp_path):
    files = write_images(tmp_path / "data", range(IMAGE_COUNT))
    parent = visionkit.train(
        write_manifest(tmp_path / "old.csv", files), tmp_path / "old", recipe=SMALL_RECIPE
    )
    deleted_index = next(
        find_image_index(row["path"])
        for row in read_csv(parent.folder / "split.csv")
        if row["split"] == "train"
    )
    for index in (deleted_index, deleted_index + 1):
        files[index].unlink()
    new_path = write_images(tmp_path / "fresh", [IMAGE_COUNT])[IMAGE_COUNT]
    write_csv(
        tmp_path / "new.csv",
        ["path", "label", "group", "split"],
        [[new_path, "a", f"patient {get_patient_id(deleted_index)}", "test"]],
    )
    child = visionkit.update(parent, tmp_path / "new.csv", tmp_path / "child", **CHILD_RUN_OPTIONS)
    assert child.metrics["test"]["n"] == parent.metrics["test"]["n"]


def test_run_initialized_from_weights_excludes_source_training_images(make_photos, tmp_path):
    photos = make_photos(tmp_path / "photos", count_per_class=20)
    options = {"model": "resnet18", "epochs": 1, "image_size": 32}
    source_run = visionkit.train(photos, tmp_path / "first", **options)
    overrides = {
        "model.weights": str(source_run.folder / "model.safetensors"),
        "split.seed": 1,
        "split.test": 0.5,
    }
    derived_run = visionkit.train(photos, tmp_path / "second", settings=overrides, **options)
    test_paths = [
        {row["path"] for row in read_csv(run.folder / "predictions.csv")} for run in (source_run, derived_run)
    ]
    assert test_paths[1] <= test_paths[0]


def test_engine_tracks_training_images_across_datasets(tmp_path):
    first_data, second_data = ((make_images(40, seed), np.arange(40) % 2) for seed in (1, 2))
    engine = Engine(visionkit.build("model", "compact_convnet", num_classes=2, width=8))
    engine.train(first_data, 1)
    engine.callbacks.append(Checkpoint(tmp_path))
    engine.train(second_data, 1)
    assert engine.test(first_data).n == engine.test((first_data[0].copy(), first_data[1])).n == 6
    assert visionkit.evaluate(tmp_path, first_data).metrics["test"]["n"] == 6


@pytest.fixture(scope="module")
def numeric_id_models(tmp_path_factory):
    """Return the paths of a run with integer patient and site ids, and of its export."""
    root = tmp_path_factory.mktemp("numbered")
    rows = [
        (f, get_label(i), get_patient_id(i), 100 + i % 2)
        for i, f in write_images(root / "data", range(IMAGE_COUNT)).items()
    ]
    write_csv(root / "old.csv", ["path", "label", "group", "site"], rows)
    run = visionkit.train(root / "old.csv", root / "run", recipe=SMALL_RECIPE)
    return run.folder, visionkit.export(run, root / "model.onnx").path


def test_group_column_matching_is_case_insensitive(numeric_id_models, tmp_path):
    files = write_images(tmp_path / "new", range(IMAGE_COUNT, IMAGE_COUNT + 12))
    rows = [
        (f, get_label(i), 500 + i, 100 if i < IMAGE_COUNT + 4 else i - IMAGE_COUNT) for i, f in files.items()
    ]
    write_csv(tmp_path / "new.csv", ["path", "label", "group", "Site"], rows)
    run_metrics, export_metrics = (
        visionkit.evaluate(model, tmp_path / "new.csv", group="site").metrics for model in numeric_id_models
    )
    assert (run_metrics["test"]["n"], export_metrics["test"]["n"]) == (8, 12)


def write_patient_directories(directory, indices):
    """Write images with the patient id in both the subdirectory name and the file name."""
    for index in indices:
        path = (
            directory
            / get_label(index)
            / f"p{get_patient_id(index)}"
            / f"p{get_patient_id(index)}_{index}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[index]).save(path)
    return directory


def read_patient_ids(file, *splits):
    return {
        get_patient_id(find_image_index(r["path"]))
        for r in read_csv(file)
        if not splits or r["split"] in splits
    }


@pytest.mark.parametrize("group", ["subfolder", r"p(\d+)_"])
def test_evaluate_applies_new_grouping_to_training_paths(group, tmp_path):
    old_data = write_patient_directories(tmp_path / "old", range(0, IMAGE_COUNT, 2))
    run = visionkit.train(old_data, tmp_path / "run", recipe=SMALL_RECIPE, settings={"split.test": 0.4})
    result = visionkit.evaluate(
        run, write_patient_directories(tmp_path / "new", range(1, IMAGE_COUNT, 2)), group=group
    )
    assert read_patient_ids(result.folder / "predictions.csv") == read_patient_ids(
        run.folder / "split.csv", "test"
    )


def test_evaluate_warns_when_group_leakage_is_unchecked(numeric_id_models, tmp_path):
    def collect_notes(model, data, **options):
        return " ".join(visionkit.evaluate(model, data, **options).metrics["notes"])

    directory = write_patient_directories(tmp_path / "new", range(IMAGE_COUNT, IMAGE_COUNT + 12))
    assert "was trained with groups but this dataset has none" in collect_notes(
        numeric_id_models[0], directory
    )
    rows = [(file, file.parts[-3], 500 + i, i) for i, file in enumerate(directory.rglob("*.png"))]
    write_csv(tmp_path / "new.csv", ["path", "label", "group", "site"], rows)
    assert not collect_notes(numeric_id_models[0], tmp_path / "new.csv", group="site")
    for data, group in [(directory, None), (tmp_path / "new.csv", None), (tmp_path / "new.csv", "site")]:
        assert "cannot check for group leakage" in collect_notes(numeric_id_models[1], data, group=group)


def convert_to_format_1(run):
    """Replace the image index of `run` with the files of format 1: seen.txt and split.csv."""
    image_index = RunDirectory(run).read_index()
    (run / "seen.txt").write_text(
        "".join(f"{image.content_hash}\n" for image in image_index.train_val_images)
    )
    rows = [(image.path, image.label, image.cluster, image.split) for image in image_index.images]
    write_csv(run / "split.csv", ["path", "label", "group", "split"], rows)
    (run / "images.json").unlink()
    return run


@pytest.mark.parametrize("group", ["subfolder", r"p(\d+)_", None])
def test_format_1_run_preserves_groups_after_data_move(group, tmp_path):
    def write_dataset(name, indices):
        directory = write_patient_directories(tmp_path / name, indices)
        files = {find_image_index(file): file for file in sorted(directory.rglob("*.png"))}
        return directory if group else write_manifest(directory / "all.csv", files)

    run = visionkit.train(
        write_dataset("old", range(0, IMAGE_COUNT, 2)), tmp_path / "run", recipe=SMALL_RECIPE, group=group
    )
    run = convert_to_format_1(run.folder)
    test_patients = read_patient_ids(run / "split.csv", "test")
    shutil.rmtree(tmp_path / "old")
    moved_data = write_dataset("moved", range(0, IMAGE_COUNT, 2))
    new_data = write_dataset("new", range(1, IMAGE_COUNT, 2))
    child = visionkit.update(run, new_data, tmp_path / "child", old_data=moved_data, **CHILD_RUN_OPTIONS)
    assert not read_patient_ids(child.folder / "split.csv", "train") & test_patients
    if group:
        assert read_patient_ids(visionkit.evaluate(run, new_data).folder / "predictions.csv") == test_patients


def test_compare_pairs_duplicates_and_rejects_unrelated_images(numeric_id_models, tmp_path):
    images = make_images(20, seed=3)
    labels = np.array(["a", "b"] * 10)
    datasets = [(images, labels), (images[::-1] // 2 * 2, labels[::-1]), (make_images(20, seed=4), labels)]
    original, duplicates, unrelated = (
        visionkit.evaluate(numeric_id_models[0], dataset) for dataset in datasets
    )
    assert "re-encoded duplicates" in visionkit.compare(original, duplicates).entries[1].verdict
    with pytest.raises(DataError, match="not tested on the same images"):
        visionkit.compare(original, unrelated)


def test_compare_detects_renumbered_files_of_format_1_run(make_photos, tmp_path):
    photos = make_photos(tmp_path / "photos")
    format_1_run = convert_to_format_1(visionkit.train(photos, tmp_path / "old", recipe=SMALL_RECIPE).folder)
    assert "name" not in str(
        visionkit.compare(format_1_run, visionkit.train(photos, tmp_path / "same", recipe=SMALL_RECIPE))
        .entries[1]
        .verdict
    )
    files = sorted(photos.glob("red/*"))
    for file, content in zip(files, [f.read_bytes() for f in [*files[1:], files[0]]], strict=True):
        file.write_bytes(content)
    with pytest.raises(DataError, match="not tested on the same images"):
        visionkit.compare(format_1_run, visionkit.train(photos, tmp_path / "new", recipe=SMALL_RECIPE))


def test_prune_matches_training_arrays_to_image_files(tmp_path):
    parent = visionkit.train(
        (IMAGES[:IMAGE_COUNT], [*map(get_label, range(IMAGE_COUNT))]), tmp_path / "old", recipe=SMALL_RECIPE
    )
    child = visionkit.prune(
        parent,
        tmp_path / "new",
        old_data=write_patient_directories(tmp_path / "files", range(IMAGE_COUNT)),
        **CHILD_RUN_OPTIONS,
    )
    test_indices = {int(row["path"].split("#")[1]) for row in read_csv(parent.folder / "predictions.csv")}
    assert {
        find_image_index(row["path"]) for row in read_csv(child.folder / "predictions.csv")
    } == test_indices


@pytest.mark.parametrize("band_count", [1, 2, 5])
def test_leakage_check_detects_rotated_duplicates_from_hashes(band_count):
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 256, (24, 8, 8, band_count), np.uint8)
    images = np.stack([np.atleast_3d(cv2.resize(image, (96, 96))) for image in coarse])
    train_data = ImageDataset(images[:20], np.arange(20) % 2)
    training_hashes = TrainingHashes(
        frozenset(train_data.store.content_hashes), train_data.store.perceptual_hashes, frozenset(), {}, None
    )
    rotated_data = ImageDataset(np.rot90(images[16:], axes=(1, 2)).copy(), np.arange(8) % 2)
    assert (
        compute_leakage_levels(rotated_data, training_hashes).tolist()
        == [LeakageLevel.DUPLICATE] * 4 + [LeakageLevel.NONE] * 4
    )


def test_edited_split_file_emits_warning(numeric_id_models, tmp_path, capsys):
    run = shutil.copytree(numeric_id_models[0], tmp_path / "run")
    find_run_images(RunDirectory(run))
    assert "edited" not in capsys.readouterr().err
    (run / "split.csv").write_text((run / "split.csv").read_text().replace(",a,", ",b,", 1))
    find_run_images(RunDirectory(run))
    assert "the edits are ignored" in capsys.readouterr().err


def test_engine_test_excludes_images_from_previous_train_call(tmp_path):
    images = make_images(120, seed=1)
    labels = np.arange(120) % 2
    engine = Engine(visionkit.build("model", "compact_convnet", num_classes=2, width=8))
    engine.train((images[:70], labels[:70]), 1)
    engine.callbacks.append(Checkpoint(tmp_path))
    engine.train((images, labels), 1)
    test_count = visionkit.evaluate(tmp_path, (images, labels)).metrics["test"]["n"]
    assert engine.test((images, labels)).n == test_count < 18
