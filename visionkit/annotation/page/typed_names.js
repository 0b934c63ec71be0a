// Class names that are typed outside the class field, where their first letters run as shortcuts.

import { setSearchQuery } from "./classes.js";
import { dismissNotification, getElement, showNotification } from "./dom.js";
import { createCheckpoint } from "./edits.js";
import { state } from "./state.js";

// The longest pause within a typed word. It is shorter after a key that edits, because users press those in series.
const WORD_TIMEOUT_MS = 1000;
const WORD_TIMEOUT_AFTER_EDIT_MS = 350;
// For a slow typist, the timeout is this multiple of the pause before the first key in the class field.
const SLOW_TIMEOUT_FACTOR = 3;
const MAX_SLOW_TIMEOUT_MS = 5000;
// Slow keystrokes with more edits are a deliberate series, which a mistyped key must not revert.
const MAX_SLOW_EDIT_COUNT = 2;
const MAX_KEYSTROKE_COUNT = 40;
const EDIT_KEY_PATTERN = /^[\dqwexoz]$/i;

const searchInput = getElement("class-query");
// The latest consecutive characters, which ran as shortcuts but may be part of a class name.
let keystrokes = [];

const joinCharacters = (start) => keystrokes.slice(start).map(({ character }) => character).join("");
const getTimeout = ({ character }) => (EDIT_KEY_PATTERN.test(character) ? WORD_TIMEOUT_AFTER_EDIT_MS : WORD_TIMEOUT_MS);
const isWithinTimeout = (previous, time, minTimeout = 0) => Boolean(previous) && time - previous.time <= Math.max(getTimeout(previous), minTimeout);
const findWordStart = (minTimeout) => keystrokes.findLastIndex(({ time }, index) => !isWithinTimeout(keystrokes[index - 1], time, minTimeout));

export function clearKeystrokes() {
  keystrokes = [];
}

// Returns whether `text` has several distinct letters, and is not a series of edits such as `qw`.
function resemblesName(text) {
  const letters = new Set(text.toLowerCase().match(/\p{L}/gu));
  return letters.size > 1 && ![...letters].every((letter) => EDIT_KEY_PATTERN.test(letter));
}

// Returns the index of the keystroke at which the name that Enter ends starts, or -1. A class name matches at any speed.
function findSubmittedName(time) {
  const classNames = state.summary.classes.map(({ name }) => name.toLowerCase());
  const wordStart = isWithinTimeout(keystrokes.at(-1), time) ? findWordStart() : -1;
  return keystrokes.findIndex((_, start) => {
    const text = joinCharacters(start).toLowerCase();
    return resemblesName(text) && (start === wordStart || classNames.includes(text));
  });
}

async function moveWordToSearch(start) {
  const text = joinCharacters(start);
  const pendingRevert = keystrokes[start].revertShortcuts();
  searchInput.focus();
  setSearchQuery(text);
  await pendingRevert; // a pending undo shortcut would replace the notification
  if (searchInput.value) showNotification(`Read “${text}” as the start of a class name, not as shortcuts. Esc cancels.`);
  else dismissNotification();
}

// Records a key outside the class field. Returns whether it has moved a name there: it has no shortcut, or is Enter after a name.
export function detectTypedName(event, key, { hasHandler, canStartWithDigit }) {
  const isLetter = /^\p{L}$/u.test(key) && (!hasHandler || !event.code.startsWith("Digit"));
  const isCharacter = isLetter || (/^[\d ]$/.test(key) && (canStartWithDigit || isWithinTimeout(keystrokes.at(-1), event.timeStamp)));
  if (!isCharacter || event.ctrlKey || event.metaKey) {
    const start = key === "enter" ? findSubmittedName(event.timeStamp) : -1;
    if (start >= 0) moveWordToSearch(start);
    clearKeystrokes();
    return start >= 0;
  }
  keystrokes = [...keystrokes, { character: event.key, time: event.timeStamp, revertShortcuts: createCheckpoint() }].slice(-MAX_KEYSTROKE_COUNT);
  if (!hasHandler) moveWordToSearch(findWordStart());
  return !hasHandler;
}

// Handles a key in the class field. The first one shows the typing speed: if slow, earlier letters belong to the name too.
// Returns whether they have been added.
export function extendTypedName(event, key) {
  let isExtended = false;
  if (keystrokes.length && searchInput.value === joinCharacters(findWordStart()) && /^(.|enter)$/u.test(key)) {
    const start = findWordStart(Math.min(SLOW_TIMEOUT_FACTOR * (event.timeStamp - keystrokes.at(-1).time), MAX_SLOW_TIMEOUT_MS));
    const editCount = keystrokes.slice(start, -1).filter(({ character }) => EDIT_KEY_PATTERN.test(character)).length;
    isExtended = start < findWordStart() && editCount <= MAX_SLOW_EDIT_COUNT;
    if (isExtended) moveWordToSearch(start);
  }
  clearKeystrokes();
  return isExtended;
}
