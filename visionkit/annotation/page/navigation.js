// Fetching the summary and the pages of a queue, and moving between pages and items.

import { fetchWithRetry, waitForSaves } from "./api.js";
import { getElement, showNotification } from "./dom.js";
import { getCurrentName, getFocusedItem, getItems, getPage, needsReview, state } from "./state.js";
import { computeLayout, countVisibleItems, render, renderGrid } from "./view.js";

const REFRESH_INTERVAL_MS = 150;
const QUEUES_SORTED_BY_PREDICTION = ["next", "uncertain"];
let isRefreshing = false;
let isSummaryStale = false;
let latestRequestId;
// A summary that overlaps a class creation is discarded, because it would remove the new class's shortcut.
export const classCreations = { startedCount: 0, finishedCount: 0 };

// Fetches the counts and metrics. Concurrent calls are coalesced, so at most one request is in flight.
export async function refreshSummary() {
  isSummaryStale = true;
  getElement("statistics").ariaBusy = "true";
  if (isRefreshing) return;
  isRefreshing = true;
  try {
    while (isSummaryStale) {
      await waitForSaves();
      isSummaryStale = false;
      const { finishedCount } = classCreations;
      const summary = await fetchWithRetry("summary");
      if (classCreations.startedCount === finishedCount) state.summary = summary;
      getElement("statistics").ariaBusy = String(isSummaryStale);
      render();
      await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
    }
  } finally {
    isRefreshing = false;
  }
}

// Displays a fetched page, and discards the response of any request for another page.
export function showPage(view, pageIndex = view.pageIndex) {
  latestRequestId = undefined;
  Object.assign(state, { view: Object.assign(view, { pageIndex }), isLoading: false, selection: new Set() });
  state.focusIndex = Math.max(0, getItems().findIndex(needsReview));
  if (view.queue in state.summary.queue_sizes) history.replaceState(null, "", `#${view.queue}`);
  renderGrid();
}

export async function fetchPage(view, pageIndex) {
  const requestId = (latestRequestId = Symbol());
  Object.assign(state, { view, isLoading: true, selection: new Set() });
  render();
  await waitForSaves();
  const skippedIds = view.pages.slice(0, pageIndex).flatMap(({ items }) => items.map((item) => item.id));
  let page = { items: [] };
  try {
    page = await fetchWithRetry("queue", { queue: view.queue, query: getCurrentName(view.query), skipped_ids: skippedIds, count: computeLayout().itemCount });
  } catch (error) {
    showNotification(error.message, { isError: true });
  }
  if (requestId !== latestRequestId) return;
  page.items.forEach((item) => state.savedAnnotations.set(item.id, item.annotation));
  if (QUEUES_SORTED_BY_PREDICTION.includes(view.queue)) {
    page.items.sort((a, b) => String(a.prediction).localeCompare(String(b.prediction)) || b.confidence - a.confidence);
  }
  view.pages.splice(pageIndex, Infinity, page);
  showPage(view, pageIndex);
  // Items that overflow the grid are deferred to the next page.
  if (view.queue !== "conflicts" && page.items.splice(countVisibleItems()).length) showPage(view, pageIndex);
  refreshSummary();
}

export function openQueue(queue, query = "") {
  const parentView = query ? state.view : undefined;
  state.isViewerOpen = false;
  return fetchPage({ queue, query, pages: [], pageIndex: 0, parentView }, 0);
}

export function focusItem(index) {
  state.focusIndex = Math.max(0, Math.min(index, getItems().length - 1));
  const element = getFocusedItem()?.element;
  for (const target of [element?.closest(".conflict-group"), element]) target?.scrollIntoView({ block: "nearest" });
  render();
}

export function focusNextUnreviewed() {
  const nextItem = [...getItems().slice(state.focusIndex), ...getItems().slice(0, state.focusIndex)].find(needsReview);
  state.selection.clear();
  focusItem(nextItem ? getItems().indexOf(nextItem) : state.focusIndex);
}

export const focusGrid = () => getElement("grid").focus({ preventScroll: true });

export function getPosition() {
  const { view, focusIndex, selection } = state;
  return { view, pageIndex: view.pageIndex, page: state.isLoading ? undefined : getPage(), focusIndex, selection: new Set(selection) };
}

export function restorePosition({ view, pageIndex, page, focusIndex, selection }) {
  if (!page) return;
  if (state.isLoading || getPage() !== page) {
    view.pages.splice(pageIndex, Infinity, page);
    showPage(view, pageIndex);
  }
  state.selection = new Set(selection);
  focusItem(focusIndex);
}
