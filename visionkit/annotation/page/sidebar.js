// The class list and the progress statistics.

import { createButton, createElement, formatCount, formatNumber, formatPercent, getElement, updateChildren } from "./dom.js";
import { getCurrentName, getFocusedItem, getProposedLabels, getTargetItems, state } from "./state.js";
import { applyClassColor } from "./tags.js";

const LOW_RECALL_THRESHOLD = 0.7;
const TARGET_SAMPLE_SIZE = 30;
const MAX_ROW_COUNT = 300;

export const getSearchQuery = () => getElement("class-query").value.trim();

// Returns the options for the class field's text. The first is what was typed, and never a partial match.
export function listSearchOptions() {
  const { classes, aliases } = state.summary;
  const text = getSearchQuery();
  if (!text) return [];
  const query = text.toLowerCase();
  const resolvedClass = new Map(aliases).get(query); // such as `cat` for `cats`
  const namedClass = classes.find(({ name }) => name === text) ?? classes.find(({ name }) => name.toLowerCase() === query) ?? classes.find(({ name }) => name === resolvedClass);
  // `A` and `a` can be different classes, but `Cat` and `cat` cannot.
  const isExisting = text.length > 1 ? namedClass?.name.toLowerCase() === query : namedClass?.name === text;
  const getOffset = ({ name }) => name.toLowerCase().indexOf(query);
  const partialMatches = classes.filter((entry) => entry !== namedClass && getOffset(entry) >= 0).sort((a, b) => getOffset(a) - getOffset(b));
  return [namedClass, !isExisting && { name: text, isNew: true }, ...partialMatches].filter(Boolean).slice(0, MAX_ROW_COUNT);
}

function createActionRow(action, shortcut, text) {
  return createButton({ className: "class-action" }, { action }, createElement("kbd", {}, shortcut), createElement("span", {}, text));
}

function createClassRow({ name, count, recall }, shortcut, maxCount) {
  const isAssigned = state.summary.is_multilabel && getTargetItems().length > 0 && getTargetItems().every((item) => getProposedLabels(item)?.includes(name));
  const recallBadge = (recall ?? 1) < LOW_RECALL_THRESHOLD && createElement("small", { className: "low-recall", title: `Recall: ${formatPercent(recall)} of this class's images are predicted correctly` }, `⚠ ${formatPercent(recall)} recall`);
  const assignButton = createButton({ className: "assign", title: name, ariaPressed: String(isAssigned) }, { action: "assignClass", argument: name }, createElement("kbd", {}, shortcut), createElement("bdi", {}, name), recallBadge);
  const browseButton = createButton({ className: "count", title: "Show this class's images" }, { action: "browseClass", argument: name }, formatNumber(count));
  const row = applyClassColor(createElement("div", { className: "class" }, assignButton, browseButton), name);
  row.style.setProperty("--fill", `${Math.round((100 * count) / maxCount)}%`);
  return row;
}

export function renderClasses() {
  const { classes, is_multilabel: isMultilabel } = state.summary;
  const maxCount = Math.max(1, ...classes.map(({ count }) => count));
  let rows = listSearchOptions().map((option, index) => {
    const shortcut = index === state.searchIndex ? "Enter" : option.isNew ? "⇧ Enter" : index > state.searchIndex ? "↓" : "↑";
    const row = option.isNew ? createActionRow("createClass", shortcut, `New class “${option.name}”`) : createClassRow(option, shortcut, maxCount);
    row.classList.toggle("highlighted", index === state.searchIndex);
    return row;
  });
  if (!rows.length) {
    rows = classes.slice(0, MAX_ROW_COUNT).map((entry, index) => createClassRow(entry, index < 10 ? String((index + 1) % 10) : "", maxCount));
    if (isMultilabel) rows.push(createActionRow("assignEmptyLabels", "O", "None of these"));
  }
  updateChildren("classes", rows.length ? rows : [createElement("p", {}, "No classes yet. Type the focused image's class above and press Enter. Each class gets a number key.")]);
  // Up to ten classes all have number keys, so the top classes would be redundant.
  getElement("top-classes").hidden = classes.length <= 10;
  updateChildren("top-classes", (getFocusedItem()?.top_classes ?? []).map(([fetchedName, probability], rank) => {
    const name = getCurrentName(fetchedName);
    return createButton({}, { action: "assignClass", argument: name }, createElement("kbd", {}, "QWE"[rank]), createElement("bdi", {}, name), createElement("small", {}, formatPercent(probability)));
  }));
}

export function renderStatistics() {
  const { labelled_count: labelledCount = 0, pending_count: pendingCount = 0, random_sample_size: sampleSize = 0 } = state.summary;
  const { random: randomMetric, all: overallMetric } = state.summary.metrics;
  getElement("label-count").replaceChildren(createElement("strong", {}, formatNumber(labelledCount)), ` labelled, ${formatNumber(pendingCount)} remaining`);
  Object.assign(getElement("progress"), { max: labelledCount + pendingCount || 1, value: labelledCount });
  if (randomMetric) {
    const { name, value, low, high, image_count: imageCount } = randomMetric;
    const details = ` (95% confidence interval ${formatPercent(low)} to ${formatPercent(high)}) on ${formatCount(imageCount, pendingCount ? "random image" : "image")}, cross-validated.`;
    getElement("random-metric").replaceChildren(createElement("strong", {}, `${formatPercent(value)} ${name}`), details);
  } else {
    const hint = `For an unbiased estimate, label ${Math.max(TARGET_SAMPLE_SIZE - sampleSize, 10)}${sampleSize ? " more" : ""} in Random check.`;
    getElement("random-metric").textContent = pendingCount && labelledCount ? hint : "";
  }
  const showsOverallMetric = overallMetric && overallMetric.image_count !== randomMetric?.image_count;
  getElement("overall-metric").textContent = showsOverallMetric ? `${formatPercent(overallMetric.value)} ${overallMetric.name} on all ${formatNumber(overallMetric.image_count)} labels, cross-validated. They are not a random sample.` : "";
  getElement("multilabel").checked = state.summary.is_multilabel;
  getElement("command").textContent = state.summary.train_command;
}
