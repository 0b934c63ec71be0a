// Task-specific behaviour for multi-class, multi-label, regression and anomaly models.
import { formatNames, formatPercent, formatProbability, getElement } from "./text.js";

const describeTarget = ({ sensitivity, specificity }) =>
  sensitivity ? `a sensitivity of ${formatPercent(sensitivity)}` : specificity && `a specificity of ${formatPercent(specificity)}`;

const multiclassTask = {
  strings: { classNoun: "classes", saveButton: "Save label", formTitle: "Select the correct class", placeholder: "Name of the new class" },
  maxRowCount: 10,
  isMultilabel: false,
  getPredictedLabels: (prediction) => [prediction.label],
  formatHeading: (prediction) => [prediction.label, formatProbability(prediction.confidence)],

  describeDecisionRule({ operating_points: [point] }, { probabilities, confidence }) {
    if (!point) return "";
    const positiveProbability = point.positive.reduce((sum, name) => sum + probabilities[name], 0);
    const differsFromArgmax = Object.values(probabilities).some((probability) => probability > confidence);
    return (
      (differsFromArgmax ? "The prediction is not the most probable class. " : "") +
      `The model predicts ${formatNames(point.positive, "disjunction")} at a${point.positive.length > 1 ? " combined" : ""} ` +
      `probability threshold of ${formatProbability(point.threshold)}` +
      `${describeTarget(point) ? `, selected for ${describeTarget(point)}` : ""}. This image has ${formatProbability(positiveProbability)}.`
    );
  },

  renderForm(model, { selectedLabels }) {
    const select = getElement("class");
    const names = [...new Set([...model.classes, ...model.new_classes, ...selectedLabels])];
    const options = [...names.map((name) => new Option(name, name)), new Option("A new class…", "")];
    const serializeValues = (list) => JSON.stringify([...list].map((option) => option.value));
    if (serializeValues(options) !== serializeValues(select.options)) select.replaceChildren(...options);
    select.value = selectedLabels[0] ?? "";
    getElement("new-class").hidden = selectedLabels.length > 0;
  },

  getFormFields: ({ selectedLabels, inputText }) => ({ label: selectedLabels[0] ?? inputText }),
  parseFeedbackResponse: ({ label, new_class: isNew }) => [[label], `Saved as “${label}”${isNew ? ", a new class" : ""}.`],
};

const multilabelTask = {
  strings: { classNoun: "labels", saveButton: "Save labels", formTitle: "Select the correct labels, if any", placeholder: "Another label" },
  maxRowCount: 30,
  isMultilabel: true,
  getPredictedLabels: (prediction) => prediction.labels,
  formatHeading: ({ labels, probabilities }) => [
    labels.toSorted((a, b) => probabilities[b] - probabilities[a]).join(", ") || "No label",
    "",
  ],

  describeDecisionRule: ({ operating_points: points, exclusive_labels: pairs, thresholds }, { labels, probabilities }) =>
    [
      "A label is predicted when its probability reaches the threshold marked on its bar.",
      ...pairs
        .flatMap((pair) => [pair, pair.toReversed()])
        .filter(([retained, suppressed]) => labels.includes(retained) && probabilities[suppressed] >= thresholds[suppressed])
        .map(([retained, suppressed]) => `${formatNames([retained])} excludes ${formatNames([suppressed])}.`),
      ...points
        .filter(describeTarget)
        .map((point) => `The threshold of ${formatNames(point.positive)} was selected for ${describeTarget(point)}.`),
    ].join(" "),

  renderForm() {
    getElement("new-class").hidden = false;
  },

  getFormFields: ({ selectedLabels }, visibleLabels) => ({ labels: selectedLabels.join("|"), shown: visibleLabels.join("|") }),
  parseFeedbackResponse: ({ labels, unknown, new_labels: newLabels }) => [
    labels,
    `Saved with ${formatNames(labels) || "no label"}.` +
      (newLabels.length ? ` New to the model: ${formatNames(newLabels)}. Training on a label also requires saved images without it.` : "") +
      (unknown.length ? ` ${unknown.length} hidden ${unknown.length > 1 ? "labels are" : "label is"} saved as unknown.` : ""),
  ],
};

// Show 3 significant digits of the interval's width, as the command line does.
function formatEstimate(value, interval) {
  if (!interval || interval[0] === interval[1]) return String(value);
  return value.toFixed(Math.min(20, Math.max(0, 2 - Math.floor(Math.log10(interval[1] - interval[0])))));
}

const regressionTask = {
  strings: {},
  // Only a task without class probabilities has `describeOutputs` and `describeHeatmap`.
  describeOutputs: (model) => `predicts ${formatNames(model.classes)}`,
  describeHeatmap: (hasOverlay) => `${hasOverlay ? "Red regions raise" : "No region raises"} the predicted value.`,
  isMultilabel: false,
  getPredictedLabels: () => [],
  formatHeading: ({ value, interval }) => [formatEstimate(value, interval), ""],
  describeDecisionRule: (model, { interval }) =>
    interval
      ? `The 90% prediction interval is ${interval.map((bound) => formatEstimate(bound, interval)).join(" to ")}.`
      : "The model has no prediction interval.",
  renderForm() {},
};

const anomalyTask = {
  ...regressionTask,
  describeOutputs: () => "detects images that are unlike its normal training images",
  describeHeatmap: () => "Red regions differ most from the normal images, even if the score is below the threshold.",
  formatHeading: ({ label, anomaly_score: score }) => [label, `score ${score.toFixed(3)}`],
  describeDecisionRule: () => "An image is anomalous if its score exceeds 1. The score is not a probability.",
};

export function getTask(model) {
  if (model.task === "anomaly") return anomalyTask;
  if (model.task === "regression") return regressionTask;
  // A plugin's task can have any name, but only a multi-label task has a threshold for every class.
  return model.classes.every((name) => Object.hasOwn(model.thresholds, name)) ? multilabelTask : multiclassTask;
}
