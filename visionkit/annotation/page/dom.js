// DOM helpers. User-supplied text is inserted only as text nodes and attribute values, never as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export function createButton(properties, dataset, ...children) {
  const element = createElement("button", { type: "button", ...properties }, ...children);
  Object.assign(element.dataset, dataset);
  return element;
}

// Replaces only the changed children: replacing a button between mousedown and mouseup would cancel its click.
export function updateChildren(id, children) {
  const parent = getElement(id);
  const oldChildren = [...parent.children];
  children.forEach((child, index) => (oldChildren[index] ? oldChildren[index].isEqualNode(child) || oldChildren[index].replaceWith(child) : parent.append(child)));
  oldChildren.slice(children.length).forEach((child) => child.remove());
}

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
// Rounds down, so that a fraction below 1 is never displayed as 100%.
export const formatPercent = (fraction) => `${Math.floor(100 * fraction + 1e-9)}%`;

let notificationTimer;

export function showNotification(text, { isError = false } = {}) {
  const element = getElement("notification");
  Object.assign(element, { textContent: text, hidden: false, className: isError ? "error" : "" });
  clearTimeout(notificationTimer);
  notificationTimer = setTimeout(() => (element.hidden = true), isError ? 12000 : 8000);
}

// Hides a notification that a later action has outdated. An error stays until its timeout.
export function dismissNotification() {
  if (!getElement("notification").classList.contains("error")) getElement("notification").hidden = true;
}
