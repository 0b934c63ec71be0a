// The actions that assign, create and rename classes.

import { enqueueSave, fetchWithRetry } from "./api.js";
import { formatCount, getElement, showNotification } from "./dom.js";
import { applyLabel, postTransaction, reportUndoableAction } from "./edits.js";
import { classCreations, fetchPage, getPosition, openQueue, refreshSummary } from "./navigation.js";
import { getSearchQuery, listSearchOptions } from "./sidebar.js";
import { getCurrentName, state } from "./state.js";
import { render } from "./view.js";

export function setSearchQuery(text) {
  const input = getElement("class-query");
  if (input.value !== text) input.value = text; // an assignment would interrupt an input method's composition
  state.searchIndex = 0;
  render();
}

function assignClass(name) {
  setSearchQuery("");
  applyLabel(name);
}

function createClass() {
  const name = getSearchQuery();
  if (!name) return;
  const options = listSearchOptions();
  if (!options.some(({ isNew }) => isNew)) return assignClass(options[0].name);
  state.summary.classes.push({ name, count: 0 }); // so that its shortcut works immediately
  classCreations.startedCount += 1;
  enqueueSave(async () => {
    try {
      const edits = await fetchWithRetry("classes", { name });
      edits.forEach(({ id, after }) => state.savedAnnotations.set(id, after));
      const unknownNote = edits.length ? ` It is unknown in ${formatCount(edits.length, "labelled image")}: see Unknown labels.` : "";
      showNotification(`Added the class “${name}”.${unknownNote}`);
    } catch (error) {
      state.summary.classes = state.summary.classes.filter((entry) => entry.name !== name);
      if (!getSearchQuery()) setSearchQuery(name);
      throw error;
    } finally {
      classCreations.finishedCount += 1;
      refreshSummary();
    }
  });
  assignClass(name);
}

function submitSearch() {
  const option = listSearchOptions()[state.searchIndex];
  if (option) option.isNew ? createClass() : assignClass(option.name);
}

function moveSearchHighlight(offset) {
  state.searchIndex = Math.max(0, Math.min(state.searchIndex + offset, listSearchOptions().length - 1));
  render();
  document.querySelector("#classes .highlighted")?.scrollIntoView({ block: "nearest" });
}

function renameClass() {
  const oldName = getCurrentName(state.view.query);
  const position = getPosition();
  const form = getElement("rename-dialog").querySelector("form");
  form.newName.value = oldName;
  form.onsubmit = ({ submitter }) => {
    const newName = form.newName.value.trim();
    if (!submitter.value || newName === oldName) return;
    enqueueSave(async () => {
      const transaction = await postTransaction("rename", { old_name: oldName, new_name: newName }, state.undoStack, position);
      const isMerged = transaction.classes_after.length < transaction.classes_before.length;
      const description = isMerged ? `Merged “${oldName}” into “${newName}”` : `Renamed “${oldName}” to “${newName}”`;
      reportUndoableAction(newName ? `${description} in ${formatCount(transaction.edits.length, "image")}` : `Deleted “${oldName}”`);
      if (!newName) openQueue("next");
    });
  };
  getElement("rename-dialog").showModal();
}

function setMultilabel() {
  const body = { is_multilabel: getElement("multilabel").checked };
  getElement("help").close();
  enqueueSave(async () => {
    try {
      state.summary.is_multilabel = await fetchWithRetry("multilabel", body);
      Object.assign(state, { undoStack: [], redoStack: [] }); // their labels are invalid in the new mode
      fetchPage(state.view, 0);
    } finally {
      refreshSummary();
    }
  });
}

export const classActions = { assignClass, createClass, submitSearch, moveSearchHighlight, renameClass, setMultilabel };
