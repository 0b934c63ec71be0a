// Keyboard input: shortcuts and the class field.

import { actions } from "./actions.js";
import { setSearchQuery } from "./classes.js";
import { createElement, getElement } from "./dom.js";
import { focusGrid } from "./navigation.js";
import { state } from "./state.js";
import { clearKeystrokes, detectTypedName, extendTypedName } from "./typed_names.js";
import { computeLayout } from "./view.js";
import { updateZoom } from "./viewer.js";

const searchInput = getElement("class-query");
const getRowStride = () => (state.isViewerOpen || state.view.queue === "conflicts" ? 1 : computeLayout().columnCount);
const createMoveHandler = (getOffset) => (shiftKey) => actions.moveFocus(getOffset(), shiftKey && !state.isViewerOpen);
const createTopClassHandler = (rank) => () => getElement("top-classes").children[rank]?.click();

// Each entry has the keys and description for the help dialog, the handler for each key, and an optional condition.
const SHORTCUTS = [
  ["1 … 9, 0", "Assign one of the first ten classes. In multi-label mode, toggle that label", {}],
  ["/", "Type a class name. Enter assigns or adds exactly that name, and ↓ picks a suggestion", { "/": actions.focusSearch }],
  ["Q W E", "With more than ten classes, assign one of the three most likely", { q: createTopClassHandler(0), w: createTopClassHandler(1), e: createTopClassHandler(2) }, () => getElement("top-classes").firstChild?.checkVisibility()],
  ["Enter", "Confirm the prediction, or keep the label", { enter: (shiftKey) => (shiftKey ? actions.confirmAll() : actions.confirmLabels()) }],
  ["⇧ Enter", "Confirm the remaining images that were in view, and go to the next page", {}],
  ["← ↑ → ↓", "Move the focus; with ⇧, extend the selection", {
    arrowleft: createMoveHandler(() => -1),
    arrowright: createMoveHandler(() => 1),
    arrowup: createMoveHandler(() => -getRowStride()),
    arrowdown: createMoveHandler(getRowStride),
  }],
  ["S, G, A", "Select this image, all with the same prediction, or all", { s: () => actions.toggleSelection(), g: actions.selectSamePrediction, a: actions.selectAll }, () => !state.isViewerOpen],
  ["Space", "Enlarge the image", { " ": actions.toggleViewer }],
  ["M", "Zoom into the enlarged image", { m: () => updateZoom({}) }, () => state.isViewerOpen],
  ["B", "Brighten dark images (display only)", { b: actions.toggleBrightness }],
  ["F", "Find similar images", { f: actions.findSimilar }],
  ["X", "Exclude or restore the image", { x: actions.toggleExclusion }],
  ["O", "Mark all labels as absent (multi-label only)", { o: actions.assignEmptyLabels }, () => state.summary.is_multilabel],
  ["Backspace", "Remove the label", { backspace: actions.clearLabels, delete: actions.clearLabels }],
  ["Z, ⇧ Z", "Undo, redo", { z: (shiftKey) => (shiftKey ? actions.redoEdit() : actions.undoEdit()) }],
  ["N, P", "Next page, previous page", { n: actions.showNextPage, p: actions.showPreviousPage }],
  ["J, K", "Previous queue, next queue", { j: () => actions.switchQueue(-1), k: () => actions.switchQueue(1) }],
  ["+, −", "Change the thumbnail size", { "+": () => actions.resizeThumbnails(1.3), "=": () => actions.resizeThumbnails(1.3), "-": () => actions.resizeThumbnails(1 / 1.3) }],
  ["Esc", "Close, clear the selection, or go back", { escape: actions.handleEscape }],
  ["?", "Show this help", { "?": actions.showHelp }],
];
getElement("shortcuts").append(...SHORTCUTS.flatMap(([keys, description]) => [createElement("dt", {}, createElement("kbd", {}, keys)), createElement("dd", {}, description)]));

function findHandler(event, key) {
  // `event.code` supports keyboard layouts in which digits require Shift.
  const digit = /^\d$/.test(key) ? key : !event.shiftKey && /^Digit\d$/.test(event.code) && event.code.at(-1);
  const keyedClass = digit && state.summary.classes[(Number(digit) + 9) % 10];
  if (keyedClass) return () => actions.assignClass(keyedClass.name);
  return SHORTCUTS.find(([, , handlers, isEnabled = () => true]) => Object.hasOwn(handlers, key) && isEnabled())?.[2][key];
}

// The class field keeps the focus after Enter, for the next name. A key that cannot start a name leaves it.
let isAfterSubmit = false;

function isShortcutAfterSubmit(event, key) {
  if (event.ctrlKey || event.metaKey) return key === "z";
  if (/^\d$/.test(key)) return !state.summary.classes.some(({ name }) => /^\d/.test(name));
  return key.startsWith("arrow") || ["enter", " ", "?"].includes(key);
}

function handleSearchKey(event, key) {
  // The user must see an extended name before Enter assigns it.
  if (extendTypedName(event, key) && key === "enter") return event.preventDefault();
  if (key === "escape") {
    setSearchQuery("");
    focusGrid();
  } else if (key === "enter") {
    event.shiftKey ? actions.createClass() : actions.submitSearch();
    isAfterSubmit = true;
    if (matchMedia("(pointer: coarse)").matches) focusGrid(); // an on-screen keyboard would cover the images
  } else if (key === "arrowdown" || key === "arrowup") {
    actions.moveSearchHighlight(key === "arrowdown" ? 1 : -1);
  } else if (key !== "/" || searchInput.value) {
    return;
  }
  event.preventDefault();
}

export function handlePointerDown() {
  isAfterSubmit = false;
  clearKeystrokes();
}

export function handleKeyDown(event) {
  if (document.querySelector("dialog[open]") || event.isComposing || !event.key || ["Shift", "Control", "Meta"].includes(event.key)) return;
  const key = event.key.toLowerCase();
  const isLeavingSearch = isAfterSubmit && !searchInput.value && isShortcutAfterSubmit(event, key);
  isAfterSubmit = false;
  if (event.target === searchInput && !isLeavingSearch) return handleSearchKey(event, key);
  if (isLeavingSearch) focusGrid();
  if (event.altKey || ((event.ctrlKey || event.metaKey) && !["z", "a"].includes(key))) return;
  // A focused button handles these keys itself, and would click on every key repeat.
  if (event.target.closest("button") && ["enter", " "].includes(key)) return event.repeat && event.preventDefault();
  const handler = findHandler(event, key);
  const isTyping = !event.repeat && detectTypedName(event, key, { hasHandler: Boolean(handler), canStartWithDigit: isLeavingSearch });
  if (isTyping || handler) event.preventDefault();
  // Key repeat must not label images that the user has not inspected.
  if (!isTyping && (!event.repeat || key.startsWith("arrow"))) handler?.(event.shiftKey);
}
