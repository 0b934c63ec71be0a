import io
import json
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from visionkit.datasets import open_data
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.shortcuts import find_shortcuts
from visionkit.datasets.shortcuts.sample import draw_sample


def generate_images(count, image_size=48, channel_count=3):
    low_resolution_planes = np.random.default_rng(0).integers(
        40, 216, (channel_count * count, 6, 6), np.uint8
    )
    planes = np.array(
        [Image.fromarray(plane).resize((image_size, image_size)) for plane in low_resolution_planes]
    )
    return np.moveaxis(planes.reshape(count, channel_count, image_size, image_size), 1, -1).copy()


def run_shortcut_search(images, labels, *, groups=None, rows=None, **columns):
    labels = np.asarray(labels)
    all_indices = np.arange(len(images))
    label_matrix = labels if labels.ndim == 2 else np.eye(labels.max() + 1, dtype=np.int8)[labels]
    column_values = [{name: str(values[index]) for name, values in columns.items()} for index in all_indices]
    classes = ["cat", "dog", "fox", *(f"kind {index}" for index in range(3, label_matrix.shape[1]))]
    store = ImageStore(images, [str(index) for index in all_indices])
    groups = all_indices if groups is None else groups
    rows = all_indices if rows is None else rows
    return find_shortcuts(store, label_matrix, classes[: label_matrix.shape[1]], groups, column_values, rows)


def list_class_features(shortcuts):
    return [(shortcut.class_name, shortcut.cue) for shortcut in shortcuts]


def encode_image(pixels, format="JPEG", mode="RGB", size=None, **options):
    image = Image.fromarray(pixels).resize(size or pixels.shape[:2]).convert(mode)
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


THREE_CLASS_LABELS = np.arange(90) % 3
BINARY_LABELS = np.arange(60) % 2
SMALL_IMAGES = generate_images(90, image_size=8)


@pytest.mark.parametrize(
    ("default_options", "class_options", "feature_name", "expected_description"),
    [
        ({}, {"size": (12, 9)}, "width and height", "12 x 9 (100%), against 8 x 8 (100%)"),
        ({}, {"format": "PNG"}, "format", "PNG (100%), against JPEG"),
        ({"format": "TIFF"}, {"format": "TIFF", "mode": "L"}, "mode", "grey (100%), against RGB"),
        ({"quality": 90}, {"quality": 60}, "JPEG quality", "about 60 (100%), against about 90"),
    ],
)
def test_file_metadata_shortcut_is_detected(
    default_options, class_options, feature_name, expected_description
):
    encoded_images = [
        encode_image(pixels, **(class_options if label == 1 else default_options))
        for pixels, label in zip(SMALL_IMAGES, THREE_CLASS_LABELS, strict=True)
    ]
    [shortcut] = run_shortcut_search(encoded_images, THREE_CLASS_LABELS)
    assert (shortcut.class_name, shortcut.cue, shortcut.sensitivity, shortcut.precision) == (
        "dog",
        feature_name,
        1,
        1,
    )
    assert all(fragment in shortcut.text for fragment in ("'dog'", feature_name, expected_description))
    assert {THREE_CLASS_LABELS[int(path)] for path in shortcut.examples} == {1}
    assert {THREE_CLASS_LABELS[int(path)] for path in shortcut.counterexamples} <= {0, 2}
    assert json.loads(json.dumps(shortcut.to_dict()))["class"] == "dog"


@pytest.mark.parametrize("label", [0, 1])
def test_binary_jpeg_shortcut_is_attributed_to_lower_quality_class(label):
    encoded_images = [
        encode_image(SMALL_IMAGES[index], quality=60 if image_label == label else 90)
        for index, image_label in enumerate(BINARY_LABELS)
    ]
    assert list_class_features(run_shortcut_search(encoded_images, BINARY_LABELS)) == [
        (["cat", "dog"][label], "JPEG quality")
    ]


def encode_dicom(plane, bit_depth):
    pydicom = pytest.importorskip("pydicom")
    dicom_dataset = pydicom.Dataset()
    dicom_dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dicom_dataset.SOPInstanceUID = "1.2.3"
    dicom_dataset.set_pixel_data(plane.astype(np.uint16), "MONOCHROME2", bit_depth)
    dicom_dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "DICOM", "array"])
def test_bit_depth_shortcut_is_detected(image_format):
    def convert_plane(plane, is_high_bit_depth):
        if image_format == "DICOM":
            return encode_dicom(plane, 16 if is_high_bit_depth else 12)
        plane = plane.astype(np.uint16) * 257 if is_high_bit_depth else plane
        return (
            plane
            if image_format == "array"
            else encode_image(plane, image_format, "I;16" if is_high_bit_depth else "L")
        )

    [shortcut] = run_shortcut_search(
        [
            convert_plane(pixels[..., 0], label == 2)
            for pixels, label in zip(SMALL_IMAGES, THREE_CLASS_LABELS, strict=True)
        ],
        THREE_CLASS_LABELS,
    )
    assert list_class_features([shortcut]) == [("fox", "depth")]
    assert "16-bit (100%)" in shortcut.text


def test_correlated_features_merge_into_one_file_and_one_column_shortcut():
    class_mask = THREE_CLASS_LABELS == 0
    encoded_images = [
        encode_image(pixels, "PNG", "L", (9 + index % 7, 9 + index))
        if class_mask[index]
        else encode_image(pixels)
        for index, pixels in enumerate(SMALL_IMAGES)
    ]
    shortcuts = run_shortcut_search(
        encoded_images,
        THREE_CLASS_LABELS,
        site=np.where(class_mask, "Oslo", "Lima"),
        scanner=np.where(class_mask, "A", "B"),
    )
    assert list_class_features(shortcuts) == [("cat", "width and height"), ("cat", "column 'site'")]
    assert [shortcut.other_cues for shortcut in shortcuts] == [("format", "mode"), ("column 'scanner'",)]


def test_classes_with_shared_source_are_reported_together():
    labels = np.arange(90) % 9
    [shortcut] = run_shortcut_search(SMALL_IMAGES, labels, site=np.where(labels < 4, "Oslo", "Lima"))
    assert (shortcut.class_name, *shortcut.other_classes) == ("cat", "dog", "fox", "kind 3")


def cycle_class_values(*values):
    """Return a value for each of `THREE_CLASS_LABELS`, cycling through `values[label]`."""
    return [values[label][index // 3 % len(values[label])] for index, label in enumerate(THREE_CLASS_LABELS)]


@pytest.mark.parametrize(
    ("column_name", "values"),
    [
        ("site", cycle_class_values(["Oslo"], ["Lima"], ["Pune"])),
        ("HospitalID", cycle_class_values([1, 2], [3, 4], [5, 6])),
        ("siteid", THREE_CLASS_LABELS),
        ("scanner_type", cycle_class_values(["A"], ["B", "C"], ["B", "C"])),
        ("Patient Sex", cycle_class_values(["F"], ["M"] * 9 + ["F"], ["M"])),
        ("view", cycle_class_values(["AP"], ["PA"], ["PA", ""])),
        ("age", cycle_class_values(range(2, 9), range(30, 60), range(31, 61))),
        ("taken", cycle_class_values([f"{day}/03/2020" for day in range(1, 31)], ["1/2/2015"], ["1/2/2015"])),
        (
            "seen",
            [
                f"{2020 if label == 0 else 2015}-03-{index % 28 + 1:02} 10:{index % 60:02}"
                for index, label in enumerate(THREE_CLASS_LABELS)
            ],
        ),
        ("where", cycle_class_values(["St Mary's Hospital"], ["City Clinic"], ["City Clinic"])),
        ("rig", cycle_class_values(["p"] * 14 + ["q"], ["q"] * 14 + ["p"], ["q"])),
    ],
)
def test_confounding_column_is_detected(column_name, values):
    assert list_class_features(
        run_shortcut_search(SMALL_IMAGES, THREE_CLASS_LABELS, **{column_name: values})
    ) == [("cat", f"column '{column_name}'")]


@pytest.mark.parametrize(
    ("column_name", "values"),
    [
        ("class_id", THREE_CLASS_LABELS),
        ("y", THREE_CLASS_LABELS),
        ("view", cycle_class_values(["cat"], ["dog"], ["fox"])),
        ("source_filename", cycle_class_values(["a.png", "b.png"], ["c.png"], ["d.png"])),
        ("is_dog", THREE_CLASS_LABELS == 1),
        ("benign_malignant", cycle_class_values(["benign"], ["benign"], ["malignant"])),
        ("code", cycle_class_values(["C50.1", "C50.2"], ["D24"], ["N60.1", "N60.2"])),
        ("family", cycle_class_values(["Felidae"], ["Canidae"], ["Canidae"])),
        ("source_label", cycle_class_values(["chat"], ["chien"], ["renard"])),
        ("second reader", cycle_class_values(["Cat"] * 9 + ["Dog"], ["Dog"] * 9 + ["Fox"], ["Fox"])),
        ("diameter", cycle_class_values([""], range(30), range(30))),
        ("n", THREE_CLASS_LABELS * 30 + np.arange(90) // 3),
        ("patient_id", THREE_CLASS_LABELS * 30 + np.arange(90) // 9),
        ("source_id", THREE_CLASS_LABELS * 30 + np.arange(90) // 3),
        ("source", [f"old/{label}/{index}.png" for index, label in enumerate(THREE_CLASS_LABELS)]),
        ("reading", cycle_class_values(["it looks like a small one"] * 9 + ["no"], ["no"], ["no"])),
        ("site", cycle_class_values(["A", "A", "B"], ["A", "B", "B"], ["B", "B", "A"])),
    ],
)
def test_label_id_text_and_weak_columns_are_ignored(column_name, values):
    assert run_shortcut_search(SMALL_IMAGES, THREE_CLASS_LABELS, **{column_name: values}) == []


def add_marker(images, selected_mask, corner, color, size=5):
    rng = np.random.default_rng(1)
    images = images.copy()
    for index in np.flatnonzero(selected_mask):
        top, left = np.array(corner) * (images.shape[1] - size - 2) + rng.integers(0, 3, 2)
        images[index, top : top + size, left : left + size] = color
    return images


@pytest.mark.parametrize(
    ("corner", "color", "expected_region"),
    [
        ((0, 0), 255, "top left corner"),
        ((0, 1), 128, "top right corner"),
        ((1, 0), 0, "bottom left corner"),
        ((1, 1), (200, 30, 30), "bottom right corner"),
    ],
)
@pytest.mark.parametrize("label", [0, 1])
def test_marker_is_reported_once_for_marked_class(corner, color, expected_region, label):
    [shortcut] = run_shortcut_search(
        add_marker(generate_images(60), label == BINARY_LABELS, corner, color), BINARY_LABELS
    )
    assert list_class_features([shortcut]) == [(["cat", "dog"][label], expected_region)]
    left, top, right, bottom = shortcut.box
    assert top <= 0.07 + 0.86 * corner[0] <= bottom
    assert left <= 0.07 + 0.86 * corner[1] <= right
    assert (right - left) * (bottom - top) < 0.1


def test_text_overlay_on_class_majority_is_detected():
    images = [Image.fromarray(pixels) for pixels in generate_images(90, image_size=128)]
    for index in np.flatnonzero(THREE_CLASS_LABELS == 2)[:25]:
        ImageDraw.Draw(images[index]).text((50 + index % 7, 113 + index % 4), "SUPINE", "yellow")
    assert list_class_features(run_shortcut_search(images, THREE_CLASS_LABELS)) == [("fox", "bottom edge")]


def test_marker_is_detected_when_content_also_predicts_class():
    images = generate_images(90)
    images[THREE_CLASS_LABELS == 0, 14:34, 14:34] = (0, 0, 255)
    assert run_shortcut_search(images, THREE_CLASS_LABELS) == []
    assert list_class_features(
        run_shortcut_search(add_marker(images, THREE_CLASS_LABELS == 0, (0, 0), 255), THREE_CLASS_LABELS)
    ) == [("cat", "top left corner")]


def test_letterbox_yields_single_shortcut():
    images = generate_images(90)
    images[THREE_CLASS_LABELS == 1, :7] = images[THREE_CLASS_LABELS == 1, -7:] = 0
    [shortcut] = run_shortcut_search(images, THREE_CLASS_LABELS)
    assert list_class_features([shortcut]) in ([("dog", "top edge")], [("dog", "bottom edge")])
    assert (shortcut.box[0], shortcut.box[2]) == (0, 1)


@pytest.mark.parametrize("channel_count", [1, 2, 7])
def test_marker_is_detected_for_any_channel_count(channel_count):
    images = add_marker(generate_images(60, channel_count=channel_count), BINARY_LABELS == 1, (0, 0), 255)
    assert list_class_features(run_shortcut_search(images, BINARY_LABELS)) == [("dog", "top left corner")]


def test_global_class_signal_is_not_shortcut():
    images = generate_images(90)
    images[THREE_CLASS_LABELS == 0, ::2] //= 2
    images[THREE_CLASS_LABELS == 1, ..., 1] += 39
    assert run_shortcut_search(images, THREE_CLASS_LABELS) == []


def test_multilabel_shortcuts_are_detected_with_unknown_labels():
    label_matrix = (np.random.default_rng(0).random((150, 3)) < 0.4).astype(np.int8)
    images = add_marker(generate_images(150), label_matrix[:, 1] == 1, (0, 1), 255)
    fox_labels = label_matrix[:, 2].copy()
    site = np.where(label_matrix[:, 0], "A", "B")
    label_matrix[::4] = -1
    shortcuts = run_shortcut_search(images, label_matrix, site=site, vulpine=fox_labels)
    assert sorted(list_class_features(shortcuts)) == [("cat", "column 'site'"), ("dog", "top right corner")]
    assert min(shortcut.precision for shortcut in shortcuts) > 0.95


def test_shortcut_in_few_groups_is_not_significant():
    patient_ids = np.arange(60) % 6
    images = add_marker(generate_images(60), BINARY_LABELS == 1, (0, 0), 255)
    assert run_shortcut_search(images, BINARY_LABELS, groups=patient_ids, scanner=BINARY_LABELS) == []


def test_marker_is_detected_with_few_site_level_groups():
    images = add_marker(generate_images(60), BINARY_LABELS == 1, (0, 0), 255)
    assert list_class_features(run_shortcut_search(images, BINARY_LABELS, groups=np.arange(60) // 20)) == [
        ("dog", "top left corner")
    ]


@pytest.mark.parametrize(("class_count", "count_per_class"), [(2, 20), (100, 8)])
def test_significance_test_rejects_noise_columns_and_accepts_confounder(class_count, count_per_class):
    rng = np.random.default_rng(0)
    labels = np.arange(class_count * count_per_class) % class_count
    images = generate_images(len(labels), image_size=24)
    noise_columns = {f"site {index}": rng.integers(0, 2 + 3 * index, len(labels)) for index in range(20)}
    shortcuts = run_shortcut_search(images, labels, scanner=labels == 1, **noise_columns)
    assert [shortcut.cue for shortcut in shortcuts] == ["column 'scanner'"]


@pytest.mark.parametrize("rows", [[], [0], [0, 1], [0, 3, 6], [0, 1, 2, 3]])
def test_too_few_samples_yield_no_shortcuts(rows):
    assert (
        run_shortcut_search(
            generate_images(90, image_size=16),
            THREE_CLASS_LABELS,
            rows=np.array(rows, int),
            site=THREE_CLASS_LABELS,
            age=range(90),
        )
        == []
    )


def test_draw_sample_is_bounded_and_preserves_rare_classes_and_groups():
    labels = np.where(np.arange(70_000) < 30, 2, np.arange(70_000) % 2)
    groups = np.arange(70_000) // 2
    sample = draw_sample(np.eye(3, dtype=np.int8)[labels], groups, np.arange(70_000))
    assert len(sample.rows) <= 900
    assert sample.positive_mask[:, 2].sum() == 15
    assert sample.weights.sum() == pytest.approx(70_000 - 15)
    assert len(set(zip(groups[sample.rows], sample.folds, strict=True))) == len(set(groups[sample.rows]))


def test_search_is_deterministic_and_preserves_global_rng_state():
    images = add_marker(generate_images(60), BINARY_LABELS == 1, (0, 0), 255)
    original_rng_state = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    assert run_shortcut_search(images, BINARY_LABELS) == run_shortcut_search(images, BINARY_LABELS) != []
    assert original_rng_state == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def test_chest_xray_dataset_has_image_size_shortcut(shared_data):
    dataset = open_data(shared_data / "suite/chest_xray.csv")
    [shortcut] = run_shortcut_search(
        dataset.paths[::3], dataset.labels[::3], groups=np.array(dataset.user_groups[::3])
    )
    assert shortcut.cue == "width and height"
    assert {dataset.classes[dataset.labels[::3][int(path)]] for path in shortcut.examples} == {"Covid-19"}
    assert min(shortcut.sensitivity, shortcut.precision) > 0.9


def test_land_use_dataset_has_no_shortcuts(shared_data):
    dataset = open_data(shared_data / "suite/land_use.csv")
    assert run_shortcut_search(dataset.paths[::3], dataset.labels[::3]) == []
