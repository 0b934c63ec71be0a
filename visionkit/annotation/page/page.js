// The entry point: event handlers and initialization.

import { actions } from "./actions.js";
import { fetchWithRetry } from "./api.js";
import { setSearchQuery } from "./classes.js";
import { getElement } from "./dom.js";
import { reportIgnoredInput } from "./edits.js";
import { handleKeyDown, handlePointerDown } from "./keyboard.js";
import { focusGrid, focusItem, openQueue, refreshSummary } from "./navigation.js";
import { getItems, state } from "./state.js";
import { render, renderGrid, renderToolbars, resetClippedItems } from "./view.js";
import { updateZoom } from "./viewer.js";

// The first click of a double click advances the focus, so the second would edit another image.
const EDIT_ACTIONS = ["assignClass", "assignEmptyLabels", "confirmLabels", "confirmAll", "toggleExclusion"];
// The system's double-click interval, often 500 ms, would also ignore deliberate clicks on one class.
const DOUBLE_CLICK_INTERVAL_MS = 300;
let previousClickTime = 0;

addEventListener("keydown", handleKeyDown);
addEventListener("pointerdown", handlePointerDown);

addEventListener("click", (event) => {
  const control = event.target.closest("[data-action]");
  if (!control) return;
  // Focus the grid after a mouse click, so that Enter confirms instead of activating the button again.
  if (event.detail) focusGrid();
  const { action, argument } = control.dataset;
  const isDoubleClick = event.detail > 1 && event.timeStamp - previousClickTime < DOUBLE_CLICK_INTERVAL_MS;
  previousClickTime = event.timeStamp;
  if (isDoubleClick && EDIT_ACTIONS.includes(action)) return reportIgnoredInput("a double click counts once");
  actions[action](argument);
});

getElement("grid").addEventListener("click", (event) => {
  const index = Number(event.target.closest(".item")?.dataset.index);
  if (!getItems()[index]) return;
  if (event.shiftKey) return actions.moveFocus(index - state.focusIndex, true);
  focusItem(index);
  if (event.detail === 2) actions.toggleViewer();
  else if (state.view.queue !== "conflicts") actions.toggleSelection("click");
});

getElement("grid").addEventListener("scroll", renderToolbars);
// An on-screen keyboard can submit the form without a `keydown` event for Enter.
getElement("class-search").addEventListener("submit", (event) => {
  event.preventDefault();
  actions.submitSearch();
});
getElement("class-query").addEventListener("input", (event) => setSearchQuery(event.target.value));
getElement("multilabel").addEventListener("change", actions.setMultilabel);
getElement("canvas").addEventListener("click", updateZoom);
getElement("canvas").addEventListener("pointermove", updateZoom);
addEventListener("focus", refreshSummary);

let previousWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== previousWidth && !state.isLoading) renderGrid(); // an on-screen keyboard changes only the height
  previousWidth = innerWidth;
  focusItem(state.focusIndex);
  resetClippedItems();
});

state.summary = await fetchWithRetry("summary");
const { queue_sizes: queueSizes, has_model: hasModel, classes } = state.summary;
const defaultQueue = [hasModel && "uncertain", "next", "conflicts", "label_errors"].find((name) => queueSizes[name]);
render();
getElement(classes.length ? "grid" : "class-query").focus({ preventScroll: true });
await openQueue(Object.hasOwn(queueSizes, location.hash.slice(1)) ? location.hash.slice(1) : (defaultQueue ?? "next"));
