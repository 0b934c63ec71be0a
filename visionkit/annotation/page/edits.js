// Saving and reverting edits. Every edit of an image passes through `editItems`, which refuses unseen images.

import { enqueueSave, fetchWithRetry, waitForSaves } from "./api.js";
import { dismissNotification, formatCount, getElement, showNotification } from "./dom.js";
import { focusNextUnreviewed, getPosition, refreshSummary, restorePosition } from "./navigation.js";
import { UNKNOWN_SUFFIX, getProposedLabels, getTargetItems, isUnknownLabel, state, wasSeen } from "./state.js";
import { render } from "./view.js";

const COMMAND_VERBS = { exclude: "Excluded", restore: "Restored", clear: "Removed the labels of", keep_conflict: "Kept the different labels of" };
const MAX_LISTED_LABELS = 4;

export const reportUndoableAction = (text) => showNotification(`${text}. Undo (Z) reverts this.`);
// An error outlasts the next edit, which a fast user makes before reading the notification.
export const reportIgnoredInput = (reason) => showNotification(`A key or click was ignored: ${reason}.`, { isError: true });

// Posts a transaction and pushes it onto `stack`, with the `position` that an undo returns to.
export async function postTransaction(path, body, stack, position) {
  try {
    const transaction = await fetchWithRetry(path, body);
    transaction.edits.forEach(({ id, after }) => state.savedAnnotations.set(id, after));
    stack.push({ transaction, position });
    if (path !== "undo") state.redoStack = [];
    return transaction;
  } catch (error) {
    Object.entries(error.currentAnnotations ?? {}).forEach(([id, annotation]) => state.savedAnnotations.set(id, annotation));
    throw error;
  } finally {
    refreshSummary();
  }
}

function describeEdits(edits) {
  const imageCount = formatCount(edits.length, "image");
  if (!Array.isArray(edits[0].action)) return `${COMMAND_VERBS[edits[0].action]} ${imageCount}`;
  const labels = edits.flatMap(({ action }) => (action.every(isUnknownLabel) ? ["none"] : action.filter((label) => !isUnknownLabel(label))));
  const groups = [...Map.groupBy(labels, String).values()].sort((a, b) => b.length - a.length);
  const counts = groups.slice(0, MAX_LISTED_LABELS).map((group) => `${group[0]} (${group.length})`);
  if (groups.length > MAX_LISTED_LABELS) counts.push(`and ${groups.length - MAX_LISTED_LABELS} more`);
  return `Labelled ${imageCount}: ${counts.join(", ")}`;
}

function getRefusalReason(items, edits) {
  if (items.some((item, index) => item.read_error && Array.isArray(edits[index].action))) return "an unreadable image cannot be labelled. Exclude it";
  return items.every((item) => wasSeen(item)) ? undefined : "an image was out of view or had only just appeared";
}

// Renders edits optimistically and queues their save. `getAction` returns labels or a key of `COMMAND_VERBS`.
export function editItems(items, getAction, { advanceFocus = true } = {}) {
  if (state.isLoading) return reportIgnoredInput("the images were still loading");
  if (!items.length) return;
  const visibleClasses = state.summary.is_multilabel ? state.summary.classes.map(({ name }) => name) : null;
  const edits = items.map((item) => ({ id: item.id, action: getAction(item), visible_classes: visibleClasses }));
  const refusalReason = getRefusalReason(items, edits);
  if (refusalReason) return reportIgnoredInput(refusalReason);
  const position = getPosition();
  const clearPendingEdits = () => edits.forEach((edit) => state.pendingEdits.get(edit.id) === edit && state.pendingEdits.delete(edit.id));
  edits.forEach((edit) => state.pendingEdits.set(edit.id, edit));
  enqueueSave(async () => {
    try {
      await postTransaction("labels", edits.map((edit) => ({ ...edit, before: state.savedAnnotations.get(edit.id) })), state.undoStack, position).finally(clearPendingEdits);
    } catch (error) {
      if (!state.pendingEdits.size) restorePosition(position);
      throw error;
    } finally {
      render();
    }
  });
  edits.length > 1 ? reportUndoableAction(describeEdits(edits)) : dismissNotification();
  state.selectionSource = "edit";
  advanceFocus ? focusNextUnreviewed() : render();
}

// In multi-label mode, toggles `name` and saves it with the item's other displayed labels.
export function applyLabel(name) {
  const items = getTargetItems();
  // In `conflicts` the focus stays, because Enter then copies the focused label to the duplicates.
  if (!state.summary.is_multilabel) return editItems(items, () => [name], { advanceFocus: state.view.queue !== "conflicts" });
  const shouldRemove = items.every((item) => getProposedLabels(item)?.includes(name));
  const getOtherLabels = (item) => (getProposedLabels(item) ?? []).filter((label) => label !== name && label !== name + UNKNOWN_SUFFIX);
  editItems(items, (item) => (shouldRemove ? getOtherLabels(item) : [...getOtherLabels(item), name]), { advanceFocus: false });
}

async function revertLastTransaction(sourceStack, targetStack) {
  const entry = sourceStack.pop();
  await postTransaction("undo", entry.transaction, targetStack, entry.position);
  return entry;
}

export function revertEdit(sourceStack, targetStack, messagePrefix) {
  enqueueSave(async () => {
    if (!state[sourceStack].length) return showNotification("There is no action to revert.");
    const { transaction, position } = await revertLastTransaction(state[sourceStack], state[targetStack]);
    const hasUserContinued = state.pendingEdits.size || document.activeElement === getElement("class-query");
    if (!hasUserContinued) restorePosition({ ...position, selection: [] });
    showNotification(`${messagePrefix}: ${formatCount(transaction.edits.length, "image")}.`);
  });
}

// Returns a function that reverts the navigation, edits and undos that follow this call, and resolves once that is saved.
export function createCheckpoint() {
  const position = getPosition();
  const { isViewerOpen, isBrightened, selectionSource } = state;
  const pendingDepth = waitForSaves().then(() => state.undoStack.length);
  return () => {
    Object.assign(state, { isViewerOpen, isBrightened, selectionSource });
    restorePosition(position);
    return enqueueSave(async () => {
      const depth = await pendingDepth;
      while (state.undoStack.length > depth) await revertLastTransaction(state.undoStack, []);
      while (state.undoStack.length < depth && state.redoStack.length) await revertLastTransaction(state.redoStack, state.undoStack);
    });
  };
}
