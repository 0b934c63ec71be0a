// The form that submits the images and feature values of one case.
import { formatProbability, getElement } from "./text.js";

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const createLine = (textContent, className = "") => createElement("p", { textContent, className });
const formatValue = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });

function renderPrediction({ error, path, value, interval, probabilities, deciding_images: images, review_reasons: reasons }) {
  if (error) return [createLine(path ? `${path}: ${error}` : error, "alert")];
  const lines = Object.entries(images).map(([label, name]) => `${label}: ${formatProbability(probabilities[label])}, deciding image ${name}`);
  if (interval) lines.push(`90% prediction interval ${interval.map(formatValue).join(" to ")}, deciding image ${path}`);
  const heading = value === undefined ? Object.keys(images).join(", ") || "No label" : formatValue(value);
  const warnings = reasons ? [createLine(`Needs review: ${reasons.join(", ").replaceAll("_", " ")}.`, "alert warning")] : [];
  return [createElement("h2", { textContent: heading }), ...warnings, ...lines.map((line) => createLine(line))];
}

getElement("case").addEventListener("submit", async (event) => {
  event.preventDefault();
  getElement("prediction").replaceChildren(createLine("Predicting…", "note"));
  const prediction = await fetch("predict", { method: "POST", body: new FormData(getElement("case")) })
    .then((response) => response.json())
    .catch(() => ({ error: "The server does not respond." }));
  getElement("prediction").replaceChildren(...renderPrediction(prediction));
});

const { features } = await (await fetch("model")).json();
for (const name of features) {
  const line = createElement("p");
  line.appendChild(createElement("label", { textContent: `${name} ` })).append(createElement("input", { name }));
  getElement("submit").before(line);
}
