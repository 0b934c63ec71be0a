// The page's state, and selectors that derive values from it.

export const UNKNOWN_SUFFIX = " (unknown)";
// How long an image must have been in view before it can be edited, and before `confirmAll` can include it.
const MIN_VIEW_TIME_MS = 300;
const MIN_PAGE_VIEW_TIME_MS = 1000;

export const QUEUES = {
  next: {
    title: "Label next",
    hint: "Selected by active learning. Correct the wrong predictions, then confirm the rest.",
    initialHint: "A diverse initial sample. Type a class name to label the focused image.",
    emptyText: "Every image has a label.",
  },
  unknown_labels: {
    title: "Unknown labels",
    hint: "Labelled before a class was added. Assign that class where it applies, then confirm the rest.",
    emptyText: "No label is unknown.",
    hideIfEmpty: true,
  },
  confident: {
    title: "Confident",
    hint: "Grouped by predicted class. Correct the wrong predictions, then confirm the rest.",
    emptyText: "There are no confident predictions yet. Label more images.",
  },
  random: {
    title: "Random check",
    hint: "A random sample, with predictions hidden. Label every image for an unbiased estimate.",
    emptyText: "Every image has a label.",
  },
  uncertain: { title: "Uncertain", hint: "Predictions, sorted by increasing confidence.", emptyText: "There are no uncertain predictions." },
  out_of_distribution: {
    title: "Out of distribution",
    hint: "Dissimilar to the training images: possibly a new class or a low-quality image.",
    emptyText: "No unlabelled image is out of distribution.",
  },
  label_errors: {
    title: "Suspect labels",
    hint: "The prediction differs from the label, and either may be wrong. Correct label errors, then keep the rest.",
    emptyText: "No likely label errors were found.",
    verifiesLabels: true,
  },
  conflicts: {
    title: "Label conflicts",
    hint: "Duplicates with different labels. Focus the correct one, or assign it a class, and press Enter to label them all.",
    emptyText: "No duplicates have conflicting labels.",
    verifiesLabels: true,
  },
  excluded: { title: "Excluded", hint: "Excluded from training. Press X or assign a label to restore an image.", emptyText: "No image is excluded.", hideIfEmpty: true },
  unreadable: { title: "Unreadable", hint: "Repair or exclude these files.", emptyText: "Every file is readable.", hideIfEmpty: true },
  class: { title: "Class", hint: "Sorted by increasing probability of this class.", emptyText: "No image has this label." },
  similar: { title: "Similar", hint: "Sorted by decreasing similarity to the first image.", emptyText: "There are no other images." },
};

export const state = {
  summary: { classes: [], queue_sizes: {}, metrics: {}, renamed_classes: [], is_multilabel: false },
  // The open queue, its fetched pages, and the index of the displayed page.
  view: { queue: "next", query: "", pages: [], pageIndex: 0 },
  isLoading: true,
  focusIndex: 0,
  selection: new Set(),
  selectionSource: "keyboard", // or "click", or "edit" once an edit has used the selection
  searchIndex: 0, // the highlighted option under the class field
  isViewerOpen: false,
  isBrightened: false,
  thumbnailSize: Number(localStorage.getItem("size")) || (innerWidth < 760 ? 112 : 180),
  savedAnnotations: new Map(), // the server's latest [labels, status], by item id
  pendingEdits: new Map(), // unsaved edits, by item id
  redoStack: [],
  undoStack: [],
};

export const getPage = () => state.view.pages[state.view.pageIndex];
export const getItems = () => (state.isLoading ? [] : (getPage()?.items ?? []));
export const getFocusedItem = () => getItems()[state.focusIndex];
export const getTargetItems = () => (state.selection.size ? [...state.selection] : getItems().slice(state.focusIndex, state.focusIndex + 1));

export const isUnknownLabel = (label) => label.endsWith(UNKNOWN_SUFFIX);
export const stripUnknownSuffix = (label) => (isUnknownLabel(label) ? label.slice(0, -UNKNOWN_SUFFIX.length) : label);

// Returns `label` with its class's current name. Items that were fetched before a rename have the former name.
export function getCurrentName(label) {
  const name = stripUnknownSuffix(label);
  const { classes, renamed_classes: renames } = state.summary;
  const newName = renames.find(([oldName]) => oldName === name)?.[1];
  return newName && !classes.some((entry) => entry.name === name) ? newName + label.slice(name.length) : label;
}

export const getPrediction = (item) => item.prediction?.map(getCurrentName);

export function getLabels(item) {
  const action = state.pendingEdits.get(item.id)?.action;
  if (action === "exclude" || action === "clear") return undefined;
  return Array.isArray(action) ? action : state.savedAnnotations.get(item.id)[0]?.map(getCurrentName);
}

export function isExcluded(item) {
  const action = state.pendingEdits.get(item.id)?.action;
  return action ? action === "exclude" : !getLabels(item) && state.savedAnnotations.get(item.id)[1].startsWith("left out");
}

export const getDuplicates = (item) => getItems().filter((other) => other.conflict_group === item.conflict_group && !isExcluded(other));
export const hasConflict = (item) => new Set(getDuplicates(item).filter(getLabels).map((other) => JSON.stringify(getLabels(other).toSorted()))).size > 1;

function isConflictKept(item) {
  const action = state.pendingEdits.get(item.id)?.action;
  return action ? action === "keep_conflict" : state.savedAnnotations.get(item.id)[1].includes("conflict kept");
}

// Unknown labels are omitted, because adding a class changes them without a review of the image.
const formatAnnotation = ([labels, status]) => JSON.stringify([labels?.filter((label) => !isUnknownLabel(label)), status]);

export function needsReview(item) {
  if (isExcluded(item) || item.read_error) return false;
  switch (state.view.queue) {
    case "conflicts":
      return Boolean(getLabels(item)) && hasConflict(item) && !isConflictKept(item);
    case "label_errors":
      return !state.pendingEdits.has(item.id) && formatAnnotation(state.savedAnnotations.get(item.id)) === formatAnnotation(item.annotation);
    case "unknown_labels":
      return Boolean(getLabels(item)?.some(isUnknownLabel));
    default:
      return !getLabels(item);
  }
}

// Returns the labels that confirming `item` would save, which are those that its tags display.
export function getProposedLabels(item) {
  if (isExcluded(item) || item.read_error) return undefined;
  const labels = getLabels(item) ?? getPrediction(item);
  return state.view.queue === "unknown_labels" ? labels?.filter((label) => !isUnknownLabel(label)) : labels;
}

// `item.seenAt` is the time at which its thumbnail and tags were first completely in view.
export const wasSeen = (item, minDurationMs = MIN_VIEW_TIME_MS) => performance.now() - item.seenAt >= minDurationMs;

// Returns no items while the viewer covers the grid, or in the `similar` queue, where only some are relevant.
export function getConfirmableItems() {
  if (state.isViewerOpen || state.view.queue === "similar") return [];
  return getItems().filter((item) => item.seenAt !== undefined && needsReview(item) && getProposedLabels(item));
}

export const canConfirmAll = () => getConfirmableItems().every((item) => wasSeen(item, MIN_PAGE_VIEW_TIME_MS));
