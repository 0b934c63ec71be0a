import { getElement } from "./text.js";

// The control that had the focus when it was hidden or disabled, as happens while the next image loads.
let displacedControl = null;

const isFocusable = (element) => element.checkVisibility() && !element.disabled;

// Scroll up to the start of the results. The sticky viewer and its toolbar keep their position.
export function scrollToResults() {
  scrollBy(0, Math.min(0, document.querySelector("main").getBoundingClientRect().top));
}

// Call `render`, and preserve the keyboard focus and the scroll position.
export function renderInPlace(render) {
  const results = getElement("results");
  const control = (document.activeElement === results && displacedControl) || document.activeElement;
  // A shorter page would scroll, which moves the toolbar from under the pointer.
  const main = document.querySelector("main");
  const { top, height } = main.getBoundingClientRect();
  main.style.minHeight = scrollY ? `${Math.min(height, innerHeight - top)}px` : "";
  render();
  if (control === document.body) return;
  const target = [control, control.form && getElement("save"), results].find((element) => element && isFocusable(element));
  displacedControl = target === results ? control : null;
  target.focus({ preventScroll: true });
}
