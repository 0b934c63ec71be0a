const GET_TIMEOUT_SECONDS = 10;
const POST_TIMEOUT_SECONDS = 60;
const UPLOAD_SECONDS_PER_MEGABYTE = 10;

// The server sent no response, so the request can be retried.
export class ConnectionError extends Error {}

export async function sendRequest(route, fields) {
  const timeoutSeconds = fields
    ? POST_TIMEOUT_SECONDS + UPLOAD_SECONDS_PER_MEGABYTE * Math.floor(fields.file.size / 1e6)
    : GET_TIMEOUT_SECONDS;
  const options = { signal: AbortSignal.timeout(1000 * timeoutSeconds) };
  if (fields) {
    Object.assign(options, { method: "POST", body: new FormData() });
    for (const [name, value] of Object.entries(fields)) options.body.append(name, value);
  }
  let response, text;
  try {
    response = await fetch(route, options);
    text = await response.text();
  } catch {
    throw new ConnectionError(`the server did not respond${options.signal.aborted ? ` within ${timeoutSeconds} seconds` : ""}`);
  }
  if (response.headers.get("content-type") !== "application/json") {
    throw new Error(`the server responded with status ${response.status}`);
  }
  const body = JSON.parse(text);
  if (!response.ok) throw new Error(body.error);
  return body;
}
