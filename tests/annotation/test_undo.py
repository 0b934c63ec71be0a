"""Model-based tests of undo and redo, against a reference model that snapshots every previous state."""

import copy
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from visionkit.annotation.api import build_review_api
from visionkit.annotation.editor import ManifestEditor
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow

ABSENT, UNKNOWN, PRESENT = range(3)
INITIAL_LABELS = [("red",), ("blue",), None]
IMAGE_INDICES = st.integers(0, len(INITIAL_LABELS) - 1)
CLASS_INDICES = st.integers(0, 5)


class PageSimulator:
    """API client that caches the last fetched annotations and classes, as the review page does."""

    def __init__(self, client, session, manifest_path, is_multilabel):
        manifest = ReviewManifest(manifest_path)
        rows = [
            ManifestRow(
                manifest_path.with_name(f"{index}.png"), Annotation(labels, "given" if labels else "")
            )
            for index, labels in enumerate(INITIAL_LABELS)
        ]
        manifest.save(rows, is_multilabel=is_multilabel, classes=["red", "blue"])
        self.client = client
        self.manifest_path = manifest_path
        self.row_ids = [*manifest.rows]
        session.editor._manifest = manifest
        self.refresh_state()

    def read_manifest(self):
        manifest = ReviewManifest(self.manifest_path)
        return [row.annotation for row in manifest.rows.values()], manifest.classes

    def refresh_state(self):
        self.annotations, self.classes = self.read_manifest()

    def post_request(self, path, body):
        response = self.client.post(path, json=body)
        assert response.status_code == 200, response.text
        self.refresh_state()
        return response.json()

    def annotate_image(self, image_index, action):
        change = {
            "id": self.row_ids[image_index],
            "before": self.annotations[image_index],
            "action": action,
            "visible_classes": self.classes,
        }
        return self.post_request("/labels", [change])

    def get_undo_error(self, undo_record):
        original_state = self.read_manifest()
        response = self.client.post("/undo", json=undo_record)
        assert (response.status_code, self.read_manifest()) == (422, original_state)
        return response.json()["error"]


@pytest.fixture
def create_page(tmp_path):
    session = SimpleNamespace(editor=ManifestEditor(None))
    manifest_counter = itertools.count()
    with TestClient(build_review_api(session), base_url="http://localhost") as client:
        yield lambda is_multilabel: PageSimulator(
            client, session, tmp_path / f"{next(manifest_counter)}.csv", is_multilabel
        )


@dataclass
class ReferenceModel:
    """Expected manifest state.

    Attributes:
        label_states: For each image, None if it is unlabelled, else a mapping from class name to `ABSENT`,
            `UNKNOWN` or `PRESENT`. An omitted class is `ABSENT`.
        excluded_mask: Whether each image is excluded.
        classes: The class names, in manifest order.
    """

    label_states: list
    excluded_mask: list
    classes: list

    def get_annotated_states(self):
        return [states for states in self.label_states if states is not None]


def format_labels(states):
    return {
        f"{name} (unknown)" if state == UNKNOWN else name for name, state in states.items() if state != ABSENT
    }


class AnnotationStateMachine(RuleBasedStateMachine):
    def __init__(self, page, is_multilabel):
        super().__init__()
        self.page = page
        self.is_multilabel = is_multilabel
        self.undo_stack = []
        self.redo_stack = []
        self.unused_class_names = (f"class{index}" for index in itertools.count())
        label_states = [labels and dict.fromkeys(labels, PRESENT) for labels in INITIAL_LABELS]
        self.model = ReferenceModel(label_states, [False] * len(INITIAL_LABELS), ["red", "blue"])

    def record_action(self, undo_record):
        self.undo_stack.append((undo_record, copy.deepcopy(self.model)))
        self.redo_stack.clear()

    @rule(image_index=IMAGE_INDICES, class_index=CLASS_INDICES)
    def press_class_hotkey(self, image_index, class_index):
        model = self.model
        class_name = self.page.classes[class_index % len(self.page.classes)]
        displayed_labels = self.page.annotations[image_index].labels or ()
        other_labels = [text for text in displayed_labels if text.removesuffix(" (unknown)") != class_name]
        undisplayed_states = {name: UNKNOWN for name in model.classes if name not in self.page.classes}
        is_deselected = self.is_multilabel and class_name in displayed_labels
        new_labels = (other_labels if self.is_multilabel else []) + ([] if is_deselected else [class_name])
        self.record_action(self.page.annotate_image(image_index, new_labels))
        states = model.label_states[image_index]
        retained_states = undisplayed_states if model.excluded_mask[image_index] or states is None else states
        model.label_states[image_index] = (retained_states if self.is_multilabel else {}) | {
            class_name: ABSENT if is_deselected else PRESENT
        }
        model.excluded_mask[image_index] = False

    @rule(image_index=IMAGE_INDICES)
    def clear_labels(self, image_index):
        self.record_action(self.page.annotate_image(image_index, "clear"))
        self.model.label_states[image_index] = None
        self.model.excluded_mask[image_index] = False

    @rule(image_index=IMAGE_INDICES)
    def toggle_exclusion(self, image_index):
        is_excluded = self.model.excluded_mask[image_index]
        self.record_action(self.page.annotate_image(image_index, "restore" if is_excluded else "exclude"))
        self.model.excluded_mask[image_index] = not is_excluded

    @rule(from_other_client=st.booleans())
    def add_class(self, from_other_client):
        name = next(self.unused_class_names)
        self.page.client.post("/classes", json={"name": name})
        if not from_other_client:
            self.page.refresh_state()
        for model in (self.model, *(snapshot for _, snapshot in self.undo_stack + self.redo_stack)):
            model.classes.append(name)
            for states in model.get_annotated_states() if self.is_multilabel else ():
                states[name] = UNKNOWN

    @rule(class_index=CLASS_INDICES, operation=st.sampled_from(["rename", "swap_case", "merge", "remove"]))
    def rename_class(self, class_index, operation):
        model = self.model
        old_name = model.classes[class_index % len(model.classes)]
        other_names = [name for name in model.classes if name != old_name]
        is_in_use = any(states.get(old_name) == PRESENT for states in model.get_annotated_states())
        if not other_names or (operation == "remove" and is_in_use):
            return
        new_name = {
            "rename": next(self.unused_class_names),
            "swap_case": old_name.swapcase(),
            "merge": other_names[0],
            "remove": "",
        }[operation]
        self.record_action(self.page.post_request("/rename", {"old_name": old_name, "new_name": new_name}))
        model.classes = (
            other_names
            if new_name in ("", *other_names)
            else [new_name if name == old_name else name for name in model.classes]
        )
        for states in model.get_annotated_states():
            state = states.pop(old_name, ABSENT)
            states |= {new_name: max(state, states.get(new_name, ABSENT))} if new_name else {}

    def revert_action(self, source_stack, target_stack):
        undo_record, snapshot = source_stack.pop()
        target_stack.append((self.page.post_request("/undo", undo_record), self.model))
        self.model = snapshot

    @precondition(lambda self: self.undo_stack)
    @rule(action_count=st.integers(1, 3))
    def undo_actions(self, action_count):
        for _ in self.undo_stack[:action_count]:
            self.revert_action(self.undo_stack, self.redo_stack)

    @precondition(lambda self: self.redo_stack)
    @rule()
    def redo_action(self):
        self.revert_action(self.redo_stack, self.undo_stack)

    @invariant()
    def assert_manifest_matches_model(self):
        annotations, classes = self.page.read_manifest()
        actual_labels = [
            None if annotation.retained_labels is None else set(annotation.retained_labels)
            for annotation in annotations
        ]
        assert actual_labels == [
            None if states is None else format_labels(states) for states in self.model.label_states
        ]
        assert [annotation.is_excluded for annotation in annotations] == self.model.excluded_mask
        assert classes == self.model.classes


@pytest.mark.parametrize("is_multilabel", [True, False])
def test_random_action_sequences_match_reference_model(create_page, is_multilabel):
    run_state_machine_as_test(
        lambda: AnnotationStateMachine(create_page(is_multilabel), is_multilabel),
        settings=settings(max_examples=40 if is_multilabel else 10, stateful_step_count=15),
    )


def test_undo_clear_marks_subsequently_added_class_unknown(create_page):
    page = create_page(is_multilabel=True)
    undo_record = page.annotate_image(0, "clear")
    page.post_request("/classes", {"name": "dent"})
    for _ in range(2):  # the page retries after a lost response
        page.post_request("/undo", undo_record)
        assert page.annotations[0] == (("dent (unknown)", "red"), "given")


@pytest.mark.parametrize("is_multilabel", [True, False])
@pytest.mark.parametrize("new_names", [["rust"], ["rust", "amber"], ["rust", "red", "amber"], ["blue"]])
def test_edit_with_former_class_name_saves_current_name(create_page, is_multilabel, new_names):
    page = create_page(is_multilabel)
    other_editor = ManifestEditor(ReviewManifest(page.manifest_path))  # as in another process
    for old_name, new_name in itertools.pairwise(["red", *new_names]):
        other_editor.rename_class(old_name, new_name)
    for image_index in (0, 2):
        page.annotate_image(image_index, ["red"])
        assert page.annotations[image_index].labels == (new_names[-1],)
    assert set(page.classes) == {new_names[-1], "blue"}


def test_edit_after_undone_rename_saves_restored_name(create_page):
    page = create_page(is_multilabel=False)
    page.post_request("/undo", page.post_request("/rename", {"old_name": "red", "new_name": "rust"}))
    page.annotate_image(2, ["rust"])
    assert (page.annotations[2].labels, page.classes) == (("red",), ["red", "blue"])


def test_edit_rejects_deleted_class(create_page):
    page = create_page(is_multilabel=False)
    page.post_request("/classes", {"name": "dent"})
    page.post_request("/rename", {"old_name": "dent", "new_name": ""})
    response = page.client.post(
        "/labels", json=[{"id": page.row_ids[2], "before": [None, ""], "action": ["dent"]}]
    )
    assert "'dent' no longer exists" in response.json()["error"]
    assert page.read_manifest() == (page.annotations, ["red", "blue"])


def test_undo_rename_restores_class_name_and_order_idempotently(create_page):
    page = create_page(is_multilabel=False)
    undo_record = page.post_request("/rename", {"old_name": "red", "new_name": "Red"})
    for _ in range(2):
        redo_record = page.post_request("/undo", undo_record)
        assert (page.annotations[0].labels, page.classes) == (("red",), ["red", "blue"])
    page.post_request("/undo", redo_record)
    assert (page.annotations[0].labels, page.classes) == (("Red",), ["Red", "blue"])


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/multilabel", {"is_multilabel": False}, "multi-label"),
        ("/classes", {"name": "RED"}, "classes have changed"),
        ("/rename", {"old_name": "blue", "new_name": "navy"}, "classes have changed"),
    ],
)
def test_undo_rejects_stale_edit(create_page, path, body, expected_message):
    page = create_page(is_multilabel=True)
    undo_record = page.post_request("/rename", {"old_name": "red", "new_name": "rust"})
    page.post_request(path, body)
    assert expected_message in page.get_undo_error(undo_record)


def test_undo_rejects_rename_after_new_name_is_assigned(create_page):
    page = create_page(is_multilabel=False)
    undo_record = page.post_request("/rename", {"old_name": "red", "new_name": "rust"})
    page.annotate_image(2, ["rust"])
    assert "classes have changed" in page.get_undo_error(undo_record)
