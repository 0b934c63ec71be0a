// HTTP requests with retries, and the queue that serializes saves.

import { formatCount, getElement, showNotification } from "./dom.js";

const TIMEOUT_MS = 20000;
const RETRY_DELAY_MS = 1500;

// A 4xx response other than 429, for which a retry cannot succeed.
export class ClientError extends Error {
  constructor(payload, status) {
    super(payload.error);
    Object.assign(this, { currentAnnotations: payload.current_annotations, status });
  }
}

export async function fetchJson(path, body) {
  const options = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  let response, payload;
  try {
    response = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
    payload = await response.json();
  } catch {
    throw new Error(response ? "Server error: see the server's console." : "The server is not responding. Check that it is running.");
  }
  if (response.ok) return payload;
  throw response.status < 500 && response.status !== 429 ? new ClientError(payload, response.status) : new Error(payload.error);
}

const requestErrors = new Map();
let unsavedCount = 0;

function renderSaveStatus() {
  const [error] = requestErrors.values();
  const warning = unsavedCount ? ` ${formatCount(unsavedCount, "action")} not saved yet: keep this page open.` : "";
  Object.assign(getElement("request-error"), { hidden: !error, textContent: error ? `${error}${warning} Retrying…` : "" });
  const status = !unsavedCount ? "All saved" : error ? "Not saved" : "Saving…";
  Object.assign(getElement("save-status"), { textContent: status, className: !unsavedCount ? "" : error ? "error" : "busy" });
}

// Retries until the request succeeds or throws a `ClientError`, and displays the latest error meanwhile.
export async function fetchWithRetry(path, body) {
  const requestId = Symbol();
  try {
    for (;;) {
      try {
        return await fetchJson(path, body);
      } catch (error) {
        if (error instanceof ClientError) throw error;
        requestErrors.set(requestId, error.message);
        renderSaveStatus();
        await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      }
    }
  } finally {
    requestErrors.delete(requestId);
    renderSaveStatus();
  }
}

let saveQueue = Promise.resolve();

// Runs `task` after the previously queued tasks, so that keyboard input never waits for a disk write.
export function enqueueSave(task) {
  unsavedCount += 1;
  renderSaveStatus();
  saveQueue = saveQueue
    .then(task)
    .catch((error) => showNotification(error.message, { isError: true }))
    .finally(() => {
      unsavedCount -= 1;
      renderSaveStatus();
    });
  return saveQueue;
}

export const waitForSaves = () => saveQueue;

addEventListener("beforeunload", (event) => unsavedCount && event.preventDefault());
