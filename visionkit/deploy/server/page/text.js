export const getElement = (id) => document.getElementById(id);

// File and class names are untrusted, so the page inserts them only through textContent.
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== (text || "")) element.textContent = text || ""; // screen readers announce every write
  element.hidden = !text;
}

export const formatProbability = (value) =>
  value > 0.999 ? ">99.9%" : value < 0.001 ? "<0.1%" : `${(100 * value).toFixed(1)}%`;
export const formatPercent = (fraction) => `${+(100 * fraction).toFixed(3)}%`;
export const formatNames = (names, type = "conjunction") =>
  new Intl.ListFormat("en-GB", { type }).format(names.map((name) => `“${name}”`));
