// The actions that keyboard shortcuts and buttons trigger.

import { classActions } from "./classes.js";
import { getElement } from "./dom.js";
import { editItems, reportIgnoredInput, revertEdit } from "./edits.js";
import { fetchPage, focusItem, focusNextUnreviewed, openQueue, showPage } from "./navigation.js";
import { QUEUES, canConfirmAll, getConfirmableItems, getDuplicates, getFocusedItem, getItems, getLabels, getPrediction, getProposedLabels, getTargetItems, hasConflict, isExcluded, needsReview, state } from "./state.js";
import { render } from "./view.js";

function setSelection(items, source = "keyboard") {
  Object.assign(state, { selection: new Set(items), selectionSource: source });
  render();
}

// An edited selection stays for further labels, but does not carry over into the next selection.
const getExtendableSelection = () => (state.selectionSource === "edit" ? [] : [...state.selection]);
const getSelectableItems = () => getItems().filter((item) => item.seenAt !== undefined);

function resolveConflict() {
  const item = getFocusedItem();
  if (!item || !(hasConflict(item) || getItems().some(needsReview))) return actions.showNextPage();
  const labels = getProposedLabels(item);
  if (!labels || !hasConflict(item)) return focusNextUnreviewed();
  editItems(getDuplicates(item).filter((duplicate) => !duplicate.read_error), () => labels);
}

export const actions = {
  ...classActions,
  openQueue,
  browseClass: (name) => openQueue("class", name),
  findSimilar: () => getFocusedItem() && !getFocusedItem().read_error && openQueue("similar", getFocusedItem().id),
  restartQueue: () => fetchPage(state.view, 0),
  showNextPage: () => getItems().length && fetchPage(state.view, state.view.pageIndex + 1),
  showPreviousPage() {
    const { pageIndex, parentView } = state.view;
    if (pageIndex > 0) showPage(state.view, pageIndex - 1);
    else if (parentView) showPage(parentView);
  },
  switchQueue(offset) {
    const names = [...getElement("queues").children].map((tab) => tab.dataset.argument);
    openQueue(names.at((names.indexOf(state.view.queue) + offset) % names.length));
  },

  assignEmptyLabels: () => editItems(getTargetItems(), () => []),
  confirmLabels() {
    if (state.isLoading) return reportIgnoredInput("the images were still loading");
    const { queue } = state.view;
    if (queue === "conflicts") return resolveConflict();
    const isBrowsing = ["class", "similar", "excluded"].includes(queue);
    if (!isBrowsing && !state.selection.size && !getItems().some(needsReview)) return actions.showNextPage();
    const items = getTargetItems().filter(getProposedLabels);
    if (isBrowsing || QUEUES[queue].verifiesLabels) return editItems(items, getProposedLabels);
    // Advancing from an item that was just labelled must not mark its label as verified.
    items.some(needsReview) ? editItems(items.filter(needsReview), getProposedLabels) : focusNextUnreviewed();
  },
  confirmAll() {
    const items = getConfirmableItems();
    if (items.length && !canConfirmAll()) return reportIgnoredInput("these images had only just appeared");
    editItems(items, state.view.queue === "conflicts" ? () => "keep_conflict" : getProposedLabels);
    if (!getItems().some(needsReview)) actions.showNextPage();
  },
  toggleExclusion() {
    const action = getTargetItems().every(isExcluded) ? "restore" : "exclude";
    editItems(getTargetItems(), () => action, { advanceFocus: action === "exclude" });
  },
  clearLabels: () => editItems(getTargetItems().filter(getLabels), () => "clear", { advanceFocus: false }),
  undoEdit: () => revertEdit("undoStack", "redoStack", "Undone"),
  redoEdit: () => revertEdit("redoStack", "undoStack", "Redone"),

  moveFocus(offset, extendSelection) {
    const index = Math.max(0, Math.min(state.focusIndex + offset, getItems().length - 1));
    const range = getItems().slice(Math.min(index, state.focusIndex), Math.max(index, state.focusIndex) + 1);
    if (extendSelection) setSelection([...getExtendableSelection(), ...range]);
    else if (state.selectionSource !== "keyboard") state.selection.clear(); // only `S` needs to move between selected items
    focusItem(index);
  },
  toggleSelection(source) {
    const item = getFocusedItem();
    if (item) setSelection(new Set(getExtendableSelection()).symmetricDifference(new Set([item])), source);
  },
  selectAll: () => setSelection(getSelectableItems().filter((item) => !getItems().some(needsReview) || needsReview(item))),
  selectSamePrediction: () => setSelection(getSelectableItems().filter((item) => needsReview(item) && String(getPrediction(item)) === String(getPrediction(getFocusedItem())))),
  toggleViewer() {
    state.isViewerOpen = !state.isViewerOpen && Boolean(getFocusedItem());
    setSelection([]); // shortcuts must act only on visible items
  },
  toggleBrightness() {
    state.isBrightened = !state.isBrightened;
    render();
  },
  handleEscape() {
    if (state.isViewerOpen) return actions.toggleViewer();
    if (state.selection.size) return setSelection([]);
    if (state.view.parentView) showPage(state.view.parentView);
  },
  resizeThumbnails(factor) {
    state.thumbnailSize = Math.max(70, Math.min(600, state.thumbnailSize * factor));
    localStorage.setItem("size", state.thumbnailSize);
    fetchPage(state.view, state.view.pageIndex);
  },
  focusSearch: () => getElement("class-query").focus(),
  showHelp: () => getElement("help").showModal(),
};
