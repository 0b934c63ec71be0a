// Rendering of the model and image state. These functions do not modify that state.
import { getTask } from "./tasks.js";
import { formatNames, formatPercent, formatProbability, getElement, setText } from "./text.js";

// The list item of each failed save, which is reused to preserve keyboard focus.
const itemsByRequest = new WeakMap();

export function renderModel(model) {
  const { strings, isMultilabel, describeOutputs } = getTask(model);
  const classList = model.classes.length <= 6 ? `: ${model.classes.join(", ")}` : "";
  const outputs = describeOutputs?.(model) ?? `has ${model.classes.length} ${strings.classNoun}${classList}`;
  setText("model-info", `The model ${outputs}. Uploads are limited to ${model.max_megabytes} MB and ${model.max_megapixels} megapixels.`);
  setText("privacy", model.feedback
    ? "An image is stored only when you save it. “visionkit update” trains on saved images, except the model’s validation and test images and their duplicates."
    : `No image is stored.${describeOutputs ? "" : " To correct labels, start the server with --feedback DIRECTORY."}`);
  setText("save", strings.saveButton);
  setText("feedback-title", strings.formTitle);
  getElement("new-class").placeholder = getElement("new-class").ariaLabel = strings.placeholder;
  getElement("feedback").hidden = !model.feedback;
  getElement("class").hidden = isMultilabel;
  getElement("add-label").hidden = !isMultilabel;
  document.body.classList.toggle("multilabel", isMultilabel);
}

export function renderImage(model, images, image) {
  const index = images.indexOf(image);
  document.body.classList.add("has-image");
  getElement("toolbar").hidden = false;
  // Unlike `disabled`, `ariaDisabled` preserves the keyboard focus.
  getElement("previous").ariaDisabled = index === 0;
  getElement("next").ariaDisabled = index === images.length - 1;
  setText("position", `${index + 1} of ${images.length}`);
  setText("file-name", image.file.name);
  setText("loading", !image.prediction && !image.error && "Predicting…");
  setText("error", image.error && `Cannot ${image.prediction ? "display" : "classify"} ${image.file.name}: ${image.error.message}.`);
  getElement("retry").hidden = !image.error;
  getElement("summary").hidden = getElement("prediction").hidden = !image.prediction;
  renderPreview(model, image);
  if (image.prediction) renderPrediction(model, image);
}

function renderPreview(model, { explanation, prediction, heatmapLabel, error }) {
  const { image: imageUrl, grad_cam: overlayUrl, label } = explanation ?? {};
  const isHeatmapEnabled = Boolean(overlayUrl && prediction) && getElement("show-heatmap").checked;
  const hasOverlay = isHeatmapEnabled && overlayUrl !== imageUrl;
  getElement("drop-hint").hidden = Boolean(imageUrl) || !getElement("loading").hidden || Boolean(prediction);
  getElement("preview").hidden = !imageUrl;
  getElement("preview").alt = hasOverlay ? `The image, with the heatmap for ${label}` : "The image";
  if (imageUrl) getElement("preview").src = hasOverlay ? overlayUrl : imageUrl;
  getElement("heatmap-toggle").hidden = !overlayUrl;
  if (!isHeatmapEnabled) return setText("legend", "");
  if (getTask(model).describeHeatmap) return setText("legend", getTask(model).describeHeatmap(hasOverlay));
  const isPredicted = getTask(model).getPredictedLabels(prediction).includes(label);
  const description = hasOverlay
    ? `Red regions contribute most to “${label}”${isPredicted ? "" : ", but the model does not predict it"}.`
    : `No region contributes to “${label}”, so the heatmap is empty.`;
  const requestStatus = `The heatmap for “${heatmapLabel}” ${error ? "failed to load." : "is loading…"}`;
  setText("legend", `${description} ${heatmapLabel === label ? "Select a class to see its heatmap." : requestStatus}`);
}

function describeReviewReasons(model, prediction) {
  const sentences = [];
  if (prediction.review_reasons.includes("multi_frame")) {
    sentences.push("this file has several frames, and only the first was read.");
  }
  if (prediction.unfamiliar) {
    sentences.push("this image is out-of-distribution (unlike the training images). Do not rely on the prediction.");
  } else if (prediction.review_reasons.includes("low_confidence")) {
    sentences.push(`the confidence is too low for the target accuracy of ${formatPercent(model.review_accuracy)}.`);
  }
  return sentences.join(" Also, ");
}

function renderPrediction(model, image) {
  const task = getTask(model);
  const { prediction, form } = image;
  const [label, confidence] = task.formatHeading(prediction);
  setText("label", label);
  setText("confidence", confidence);
  setText("review", prediction.needs_review && `Needs review: ${describeReviewReasons(model, prediction)}`);
  setText("decision-rule", task.describeDecisionRule(model, prediction));
  renderRows(model, image);
  task.renderForm(model, form);
  if (getElement("new-class").value !== form.inputText) getElement("new-class").value = form.inputText;
  setText("save-message", form.status?.text);
  getElement("save-status").className = form.status?.kind ?? "";
}

// Return the most probable classes, the predicted labels, and the labels that exist only in feedback.
export function listVisibleLabels(model, { prediction, form: { selectedLabels, toggledLabels }, showAll }) {
  const task = getTask(model);
  const { probabilities = {} } = prediction;
  const hasCheckboxes = task.isMultilabel && model.feedback;
  const required = new Set([...task.getPredictedLabels(prediction), ...(hasCheckboxes ? [...selectedLabels, ...toggledLabels] : [])]);
  const ranked = Object.keys(probabilities).sort((a, b) => probabilities[b] - probabilities[a]);
  const topLabels = ranked.filter((name, rank) => showAll || rank < task.maxRowCount || required.has(name));
  return [...new Set([...topLabels, ...(hasCheckboxes ? [...model.new_classes, ...required] : [])])];
}

function renderRows(model, image) {
  const task = getTask(model);
  const names = listVisibleLabels(model, image);
  const list = getElement("probabilities");
  const probabilities = new Map(Object.entries(image.prediction.probabilities ?? {}));
  const thresholds = new Map(Object.entries(model.thresholds));
  const hasHeatmap = Boolean(image.explanation?.grad_cam);
  const hasCheckboxes = task.isMultilabel && model.feedback;
  // Row elements are reused to preserve keyboard focus.
  while (list.children.length > names.length) list.lastElementChild.remove();
  while (list.children.length < names.length) list.append(getElement("row").content.firstElementChild.cloneNode(true));
  names.forEach((name, index) => {
    const findInRow = (selector) => list.children[index].querySelector(selector);
    findInRow(".checkbox").hidden = !hasCheckboxes;
    Object.assign(findInRow("input"), { value: name, ariaLabel: name, checked: image.form.selectedLabels.includes(name) });
    Object.assign(findInRow("button"), {
      value: name,
      disabled: !hasHeatmap || !probabilities.has(name),
      ariaPressed: hasHeatmap && getElement("show-heatmap").checked && name === image.explanation.label,
      className: task.getPredictedLabels(image.prediction).includes(name) ? "predicted" : "",
      title: thresholds.has(name) ? `Threshold: ${formatProbability(thresholds.get(name))}` : "",
    });
    findInRow(".class").textContent = name;
    findInRow(".probability").textContent = probabilities.has(name) ? formatProbability(probabilities.get(name)) : "new";
    findInRow(".bar").hidden = !probabilities.has(name);
    findInRow("i").style.width = `${100 * (probabilities.get(name) ?? 0)}%`;
    findInRow("u").hidden = !thresholds.has(name);
    findInRow("u").style.left = `${100 * (thresholds.get(name) ?? 0)}%`;
  });
  const hiddenCount = probabilities.size - names.filter((name) => probabilities.has(name)).length;
  getElement("hidden-labels").hidden = !hiddenCount;
  setText("hidden-count", `and ${hiddenCount} less probable${hasCheckboxes ? ", saved as unknown unless you show them" : ""}`);
}

export function renderFailedSaves(requests, onRetry, onDismiss) {
  const items = requests.map((request) => {
    const item = itemsByRequest.get(request) ?? getElement("failure").content.firstElementChild.cloneNode(true);
    itemsByRequest.set(request, item);
    const text = `${request.fields.file.name} was not saved with ${formatNames(request.labels) || "no label"}: ${request.reason}.`;
    if (item.firstElementChild.textContent !== text) item.firstElementChild.textContent = text;
    item.querySelector(".retry").onclick = () => onRetry(request);
    item.querySelector(".dismiss").onclick = () => onDismiss(request);
    return item;
  });
  const list = getElement("failed-saves");
  for (const item of new Set(list.children).difference(new Set(items))) item.remove();
  list.append(...items.filter((item) => !item.isConnected));
}
