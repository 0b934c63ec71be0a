// The tags that display an image's labels and predictions.

import { createElement, formatPercent } from "./dom.js";
import { getLabels, getPrediction, isExcluded, isUnknownLabel, needsReview, state, stripUnknownSuffix } from "./state.js";

const CLASS_HUES = [215, 28, 165, 285, 340, 95, 190, 50, 250, 0];

export function applyClassColor(element, name) {
  const index = state.summary.classes.findIndex((entry) => entry.name === name);
  element.style.setProperty("--hue", CLASS_HUES[index] ?? Math.round(137.5 * index) % 360);
  element.classList.toggle("neutral", index < 0);
  return element;
}

function createTag(name, kind) {
  const words = name.split(/(?<=_)/).flatMap((word) => [word, createElement("wbr")]);
  return applyClassColor(createElement("span", { className: `tag ${kind}`, title: name }, createElement("bdi", {}, ...words), kind === "prediction" && "?"), name);
}

// Unknown labels share one trailing tag, so that they do not displace the positive labels.
export function createLabelTags(labels) {
  const unknownClasses = labels.filter(isUnknownLabel).map(stripUnknownSuffix);
  const positiveTags = labels.filter((name) => !isUnknownLabel(name)).map((name) => createTag(name, "label"));
  if (unknownClasses.length) {
    const isProposedAbsent = state.view.queue === "unknown_labels";
    return [...positiveTags, isProposedAbsent ? createTag(`not ${unknownClasses.join(", not ")}`, "prediction") : createTag(`unknown: ${unknownClasses.join(", ")}`, "muted")];
  }
  return positiveTags.length ? positiveTags : [createTag("none", "label")];
}

export function createItemTags(item) {
  if (isExcluded(item)) return [createTag("excluded", "muted")];
  const labels = getLabels(item);
  const prediction = item.read_error ? undefined : getPrediction(item);
  if (labels) {
    const labelTags = createLabelTags(labels);
    if (state.view.queue !== "label_errors" || !needsReview(item) || !prediction) return labelTags;
    const predictionTags = prediction.filter((name) => !labels.includes(name)).map((name) => createTag(name, "prediction"));
    const unpredictedLabels = state.summary.is_multilabel ? labels.filter((name) => !isUnknownLabel(name) && !prediction.includes(name)) : [];
    return [...labelTags, ...predictionTags, ...unpredictedLabels.map((name) => createTag(`not ${name}`, "prediction"))];
  }
  if (!prediction) return [createTag("no label", "muted")];
  const tags = (prediction.length ? prediction : ["none"]).map((name) => createTag(name, "prediction"));
  tags.forEach((tag, index) => tag.style.setProperty("--fill", formatPercent(item.probabilities[index] ?? item.confidence)));
  return tags;
}
