// The enlarged view of the focused image.

import { fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { getFocusedItem, getItems, state } from "./state.js";
import { createItemTags, createLabelTags } from "./tags.js";
import { loadThumbnail } from "./thumbnails.js";

const VIEWER_IMAGE_SIZE = 2048;
let viewerItem;

export function renderViewer() {
  const item = state.isViewerOpen && getFocusedItem()?.read_error === null ? getFocusedItem() : undefined;
  getElement("viewer").hidden = !item;
  if (item) {
    const counter = createElement("span", {}, `${state.focusIndex + 1} of ${getItems().length}`);
    getElement("caption").replaceChildren(...createItemTags(item), counter);
  }
  if (item === viewerItem) return;
  viewerItem = item;
  if (!item) return;
  const image = getElement("canvas").firstChild;
  getElement("canvas").classList.remove("zoomed");
  image.src = item.element.querySelector("img").src || "data:,";
  loadThumbnail(image, item.id, VIEWER_IMAGE_SIZE, { isPriority: true });
  getElement("neighbors").replaceChildren();
  if (item.top_classes) renderNeighbors(item).catch(() => {}); // the neighbors are optional, so errors are ignored
}

async function renderNeighbors(item) {
  const neighbors = await fetchJson(`images/${item.id}/neighbors`);
  if (item !== viewerItem) return;
  getElement("neighbors").replaceChildren(createElement("p", {}, "Most similar labelled images"), ...neighbors.map(({ id, name, annotation: [labels] }) => {
    const image = createElement("img", { alt: "" });
    loadThumbnail(image, id, 256);
    return createElement("figure", { className: "item", title: name }, image, createElement("figcaption", {}, ...createLabelTags(labels)));
  }));
}

export function updateZoom(event) {
  const canvas = getElement("canvas");
  const { left, top, width, height } = canvas.getBoundingClientRect();
  if (event.type !== "pointermove") canvas.classList.toggle("zoomed");
  const isPointerEvent = event.clientX !== undefined;
  canvas.firstChild.style.transformOrigin = isPointerEvent ? `${(100 * (event.clientX - left)) / width}% ${(100 * (event.clientY - top)) / height}%` : "";
}
