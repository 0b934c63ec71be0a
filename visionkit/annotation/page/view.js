// Renders the state. This module modifies only each item's `element`, `seenAt` and `read_error`.

import { createButton, createElement, formatCount, formatNumber, formatPercent, getElement, updateChildren } from "./dom.js";
import { renderClasses, renderStatistics } from "./sidebar.js";
import { QUEUES, canConfirmAll, getConfirmableItems, getCurrentName, getFocusedItem, getItems, getLabels, getProposedLabels, getTargetItems, isExcluded, needsReview, state } from "./state.js";
import { createItemTags } from "./tags.js";
import { loadThumbnail } from "./thumbnails.js";
import { renderViewer } from "./viewer.js";

const GRID_GAP = 8;
const TAG_HEIGHT = 26;
const TAG_LINE_HEIGHT = 15;
const CHARACTER_WIDTH = 8;
const VIEW_TIME_POLL_INTERVAL_MS = 100;

// Returns the grid dimensions at which the items fit without scrolling.
export function computeLayout() {
  const { clientWidth, clientHeight } = getElement("viewport");
  const size = state.thumbnailSize * (state.view.queue === "conflicts" ? 1.25 : 1);
  const width = clientWidth - GRID_GAP - 6;
  const height = clientHeight - GRID_GAP - 6;
  const columnCount = Math.max(2, Math.round(width / (size + GRID_GAP)));
  const itemWidth = Math.floor(width / columnCount - GRID_GAP);
  // Long class names can differ in any part, so they wrap instead of being truncated.
  const maxNameLength = Math.max(0, ...state.summary.classes.map(({ name }) => name.length));
  const tagHeight = TAG_HEIGHT + ((maxNameLength + 1) * CHARACTER_WIDTH > itemWidth ? TAG_LINE_HEIGHT : 0);
  const captionHeight = state.summary.is_multilabel ? tagHeight + 2 * TAG_HEIGHT : tagHeight * (state.view.queue === "label_errors" ? 2 : 1);
  const rowCount = Math.max(1, Math.floor(height / (itemWidth + captionHeight + GRID_GAP) + 0.4));
  const imageHeight = Math.floor(Math.max(60, Math.min(1.15 * itemWidth, height / rowCount - captionHeight - GRID_GAP)));
  return { columnCount, itemWidth, imageHeight, itemCount: Math.min(200, columnCount * rowCount) };
}

async function loadItemImage(item, imageSize) {
  const image = item.element.firstChild;
  const { isLoaded, error } = item.read_error ? { error: item.read_error } : await loadThumbnail(image, item.id, imageSize);
  if (image !== item.element.firstChild) return; // the grid was rendered again
  if (isLoaded || error) item.element.ariaBusy = "false";
  if (!error) return renderToolbars();
  item.read_error = error;
  image.replaceWith(createElement("p", { className: "read-error" }, createElement("strong", {}, `Unreadable: ${error}`), createElement("br"), item.name));
  queueMicrotask(render);
}

export function renderGrid() {
  const { columnCount, itemWidth, imageHeight } = computeLayout();
  const grid = getElement("grid");
  grid.style.setProperty("--columns", columnCount);
  grid.style.setProperty("--item-width", `${itemWidth}px`);
  grid.style.setProperty("--image-height", `${imageHeight}px`);
  const imageSize = 128 * Math.ceil((1.3 * itemWidth * Math.min(devicePixelRatio, 2)) / 128);
  const groups = [];
  const elements = getItems().map((item, index) => {
    const image = createElement("img", { alt: "", draggable: false });
    item.element = createElement("figure", { id: `item-${index}`, className: "item", title: item.name, role: "option", ariaBusy: "true" }, image, createElement("figcaption"));
    Object.assign(item.element.dataset, { index, name: item.name });
    loadItemImage(item, imageSize);
    if (item.conflict_group !== undefined) (groups[item.conflict_group] ??= createElement("div", { className: "conflict-group" })).append(item.element);
    return item.element;
  });
  grid.classList.toggle("grouped", groups.length > 0);
  grid.replaceChildren(...(groups.length ? groups : elements));
  grid.scrollTop = 0;
  render();
  document.querySelector('nav [aria-current="true"]')?.scrollIntoView({ inline: "nearest" });
}

// Returns whether `item` is completely inside the grid's scroll area, or fills it.
function isInGridView(item) {
  const gridBounds = getElement("grid").getBoundingClientRect();
  const { top, bottom, height } = item.element.getBoundingClientRect();
  const visibleHeight = Math.min(bottom, gridBounds.bottom) - Math.max(top, gridBounds.top);
  return visibleHeight >= Math.min(height, gridBounds.height - 2 * GRID_GAP) - 2;
}

// Counts the items in view, at least one row. Tags may exceed `computeLayout`'s caption height.
export const countVisibleItems = () => Math.max(getItems().filter(isInGridView).length, computeLayout().columnCount);

function markSeenItems() {
  const isInView = getElement("viewer").hidden ? isInGridView : (item) => item === getFocusedItem();
  getItems().filter((item) => item.seenAt === undefined && item.element.ariaBusy === "false" && isInView(item)).forEach((item) => (item.seenAt = performance.now()));
}

// Marks the items that a smaller window clips as unseen, except those that the user is about to edit.
export function resetClippedItems() {
  getItems().filter((item) => !isInGridView(item) && !getTargetItems().includes(item)).forEach((item) => delete item.seenAt);
  renderToolbars();
}

export function render() {
  getElement("viewport").classList.toggle("bright", state.isBrightened);
  getElement("grid").ariaBusy = String(state.isLoading);
  getElement("grid").setAttribute("aria-activedescendant", `item-${state.focusIndex}`);
  getItems().forEach((item, index) => {
    const cssClasses = { focused: index === state.focusIndex, excluded: isExcluded(item), unsaved: state.pendingEdits.has(item.id), test: item.is_test };
    Object.entries(cssClasses).forEach(([name, isEnabled]) => item.element.classList.toggle(name, isEnabled));
    item.element.ariaSelected = String(state.selection.has(item));
    item.element.lastChild.replaceChildren(...createItemTags(item));
  });
  const { queue, pageIndex } = state.view;
  getElement("empty-state").hidden = state.isLoading || getItems().length > 0;
  const hasSkippedItems = pageIndex > 0 && state.summary.queue_sizes[queue] !== 0;
  getElement("empty-state").firstChild.textContent = hasSkippedItems ? "You have reached the end of this queue." : QUEUES[queue].emptyText;
  getElement("empty-state").lastChild.hidden = !hasSkippedItems;
  renderQueueTabs();
  renderClasses();
  renderStatistics();
  renderViewer();
  renderToolbars();
}

function renderQueueTabs() {
  const sizes = state.summary.queue_sizes;
  const visibleQueues = Object.entries(QUEUES).filter(([name, { hideIfEmpty }]) => name in sizes && (!hideIfEmpty || sizes[name] || name === state.view.queue));
  updateChildren("queues", visibleQueues.map(([name, { title, verifiesLabels }]) => {
    const badge = name === "random" ? "" : createElement("small", { className: verifiesLabels && sizes[name] ? "warning" : "" }, formatNumber(sizes[name]));
    return createButton({ ariaCurrent: String(name === state.view.queue) }, { action: "openQueue", argument: name }, title, badge);
  }));
}

function formatCaption(item) {
  const showsPrediction = getProposedLabels(item) && !getLabels(item);
  const modelText = item.model_labels && `model prediction: ${item.model_labels.map(getCurrentName).join(", ") || "none"}`;
  return [item.name, showsPrediction && `${formatPercent(item.confidence)} confidence`, modelText].filter(Boolean).join(" · ");
}

let toolbarTimer;

export function renderToolbars() {
  markSeenItems();
  const { queue, query, pageIndex, parentView } = state.view;
  const { title, hint, initialHint, verifiesLabels } = QUEUES[queue];
  const items = getItems();
  const targets = getTargetItems();
  const focusedItem = getFocusedItem();
  const confirmableCount = getConfirmableItems().length;
  const isPageComplete = !items.some(needsReview);
  const updateButton = (id, isEnabled, text) => {
    getElement(id).disabled = !isEnabled;
    if (text) getElement(id).firstChild.textContent = text;
  };
  getElement("title").textContent = queue === "class" ? getCurrentName(query) : queue === "similar" ? title : "";
  getElement("hint").textContent =
    initialHint && !state.summary.classes.length ? initialHint
    : initialHint && items.length && !items.some((item) => item.prediction) ? "Label a few images of each class. Predictions appear on the next page."
    : hint;
  getElement("rename").hidden = queue !== "class";
  updateButton("previous", pageIndex > 0 || parentView);
  updateButton("next", items.length, isPageComplete || queue === "similar" ? "Next page" : "Skip");
  getElement("next").classList.toggle("primary", isPageComplete && items.length > 0);
  // The button stays when it is disabled, so that a repeated click does not land on another button.
  getElement("confirm-all").classList.toggle("primary", confirmableCount > 0 && queue !== "conflicts");
  updateButton("confirm-all", confirmableCount && canConfirmAll(), `${verifiesLabels ? "Keep" : "Confirm"} ${confirmableCount ? formatCount(confirmableCount, "label") : "all"}`);
  clearTimeout(toolbarTimer);
  if (!canConfirmAll()) toolbarTimer = setTimeout(renderToolbars, VIEW_TIME_POLL_INTERVAL_MS);
  getElement("selection-status").textContent = state.selection.size ? `${state.selection.size} selected` : focusedItem ? formatCaption(focusedItem) : "";
  updateButton("confirm", targets.some(getProposedLabels), queue === "conflicts" ? "Use this label" : targets.length && targets.every(getLabels) && queue !== "unknown_labels" ? "Keep" : "Confirm");
  updateButton("enlarge", focusedItem && !focusedItem.read_error);
  updateButton("similar", focusedItem && !focusedItem.read_error);
  updateButton("exclude", targets.length, targets.length && targets.every(isExcluded) ? "Restore" : "Exclude");
  updateButton("undo", state.undoStack.length || state.pendingEdits.size);
}
