// Page state and event handlers. `view.js` renders the state.
import { listDroppedFiles, MAX_FILE_COUNT, readIntoMemory } from "./files.js";
import { renderInPlace, scrollToResults } from "./layout.js";
import { ConnectionError, sendRequest } from "./requests.js";
import { getTask } from "./tasks.js";
import { getElement, setText } from "./text.js";
import { listVisibleLabels, renderFailedSaves, renderImage, renderModel } from "./view.js";

const POLL_INTERVAL_SECONDS = 3;

const images = [];
// Copies of an image share one form state, because the server stores one label for them.
const formsByContentHash = new Map();
// Each form's latest save request, until the server confirms it.
const pendingSaves = new Map();
let model = null;
let currentImage = null;
let connectionError = null;
// Save requests are serialized, so that the last write wins.
let saveQueue = Promise.resolve();

const createFormState = () => ({ selectedLabels: null, toggledLabels: [], inputText: "", status: null });

// Call `sendRequest`, and display a connection error until `refreshModel` succeeds.
async function callServer(route, fields) {
  try {
    return await sendRequest(route, fields);
  } catch (error) {
    if (route === "model" || error instanceof ConnectionError) connectionError = error;
    renderPage();
    throw error;
  }
}

// Fetch the model metadata. Reload the current image if the model was replaced or the connection was restored.
async function refreshModel() {
  const latestModel = await callServer("model");
  const isChanged = JSON.stringify(latestModel) !== JSON.stringify(model);
  if (!isChanged && !connectionError) return;
  const isReplaced = model !== null && latestModel.id !== model.id;
  connectionError = null;
  model = latestModel;
  renderModel(model);
  if (isReplaced) {
    setText("notice", "The server’s model has changed. The predictions and classes are now those of the new model.");
    for (const form of formsByContentHash.values()) Object.assign(form, createFormState());
  }
  if (currentImage && (isReplaced || currentImage.error instanceof ConnectionError)) openImage(currentImage);
  renderPage();
}

async function pollServer() {
  if (!document.hidden) await refreshModel().catch(() => {}); // `callServer` displays the error
  setTimeout(pollServer, 1000 * POLL_INTERVAL_SECONDS);
}

function addFiles(files) {
  if (!files.length) return;
  setText("notice", files.length > MAX_FILE_COUNT && `Only the first ${MAX_FILE_COUNT} files were added.`);
  const firstIndex = images.length;
  images.push(...files.slice(0, MAX_FILE_COUNT).map((file) => ({ file })));
  openImage(images[firstIndex]);
}

// Only the current image retains its content and explanation. Responses for a stale `requestId` are discarded.
async function openImage(image) {
  if (currentImage && currentImage !== image) {
    Object.assign(currentImage, { content: null, explanation: null, requestId: null });
    scrollToResults();
  }
  const requestId = Symbol();
  currentImage = Object.assign(image, { requestId, prediction: null, error: null, explanation: null });
  renderPage();
  try {
    await refreshModel();
    if (image.requestId !== requestId) return;
    const { content, contentHash } = image.content ? image : await readIntoMemory(image.file, model.max_megabytes);
    if (image.requestId !== requestId) return;
    if (!formsByContentHash.has(contentHash)) formsByContentHash.set(contentHash, createFormState());
    Object.assign(image, { content, contentHash, form: formsByContentHash.get(contentHash) });
    const prediction = await callServer("predict", { file: content });
    if (image.requestId !== requestId) return;
    const predictedLabels = getTask(model).getPredictedLabels(prediction);
    image.prediction = prediction;
    image.form.selectedLabels ??= predictedLabels;
    const candidates = predictedLabels.length ? predictedLabels : model.classes;
    loadHeatmap(candidates.reduce((a, b) => (prediction.probabilities?.[b] > prediction.probabilities?.[a] ? b : a)));
  } catch (error) {
    if (image.requestId === requestId) image.error = error;
  }
  renderPage();
}

async function loadHeatmap(label) {
  const image = Object.assign(currentImage, { heatmapLabel: label, error: null });
  const { requestId } = image;
  const result = await callServer("explain", { file: image.content, label }).then(
    (response) => ({ explanation: { ...response, label } }),
    (error) => ({ error }),
  );
  if (image.requestId === requestId && image.heatmapLabel === label) Object.assign(image, result);
  renderPage();
}

function openAdjacentImage(offset) {
  const image = images[images.indexOf(currentImage) + offset];
  if (!image) return;
  setText("notice", "");
  openImage(image);
}

// Apply `changes` and replace the save status, which describes the previous labels.
function updateForm(changes) {
  const { form } = currentImage;
  Object.assign(form, { status: form.status && { text: "Unsaved changes." } }, changes);
  renderPage();
}

function toggleLabel(name, isSelected) {
  const { selectedLabels, toggledLabels } = currentImage.form;
  const labels = selectedLabels.filter((label) => label !== name);
  updateForm({ selectedLabels: isSelected ? [...labels, name] : labels, toggledLabels: [...toggledLabels, name] });
}

// Select the label in the text input. Return false if it is invalid.
function addInputLabel() {
  const name = currentImage.form.inputText.trim();
  if (name.includes("|")) {
    updateForm({ status: { kind: "failed", text: "A label cannot contain “|”." } });
    return false;
  }
  if (name) {
    const existingLabels = [...model.classes, ...listVisibleLabels(model, currentImage)];
    const match = existingLabels.includes(name) ? name : existingLabels.find((label) => label.toLowerCase() === name.toLowerCase());
    currentImage.form.inputText = "";
    toggleLabel(match ?? name, true);
  }
  return true;
}

function submitFeedback(event) {
  event.preventDefault();
  const { form, content } = currentImage;
  const task = getTask(model);
  if (task.isMultilabel && !addInputLabel()) return;
  if (!task.isMultilabel && !form.selectedLabels.length && !form.inputText.trim()) return getElement("new-class").focus();
  const fields = { file: content, ...task.getFormFields(form, listVisibleLabels(model, currentImage)) };
  form.status = {};
  enqueueSave({ form, fields, status: form.status, labels: task.isMultilabel ? form.selectedLabels : [fields.label], modelId: model.id });
}

function enqueueSave(request) {
  const { form, status } = request;
  pendingSaves.set(form, Object.assign(request, { error: null }));
  Object.assign(status, { kind: "", text: "Saving…" });
  renderPage();
  saveQueue = saveQueue.then(async () => {
    try {
      await refreshModel();
      if (request.modelId !== model.id) throw new Error("the server’s model has changed, so label the image again");
      const response = await callServer("feedback", request.fields);
      const [selectedLabels, text] = getTask(model).parseFeedbackResponse(response);
      const holdoutNote = response.held_out ? " This image is held out for evaluation, so an update will not train on it." : "";
      await refreshModel().catch(() => {}); // updates `model.new_classes`
      Object.assign(status, { kind: "succeeded", text: text + holdoutNote });
      if (form.status === status) Object.assign(form, { selectedLabels, toggledLabels: [], inputText: "" });
      if (pendingSaves.get(form) === request) pendingSaves.delete(form);
    } catch (error) {
      request.error = error;
    }
    renderPage();
  });
}

function dismissSave(request) {
  pendingSaves.delete(request.form);
  renderPage();
}

// A failed save appears in the form while its labels are displayed, and otherwise among the alerts.
function renderPage() {
  const failedSaves = [...pendingSaves.values()].filter(({ error }) => error);
  for (const request of failedSaves) {
    const isRestored = request.error instanceof ConnectionError && !connectionError;
    request.reason = isRestored ? "the connection was lost. It is restored, so try again" : request.error.message;
    Object.assign(request.status, { kind: "failed", text: `Not saved: ${request.reason}.` });
  }
  const isInForm = ({ form, status }) => form === currentImage.form && status === form.status && currentImage.prediction;
  renderInPlace(() => {
    setText("offline", connectionError && `No connection: ${connectionError.message}. Retrying automatically.`);
    renderFailedSaves(failedSaves.filter((request) => !isInForm(request)), enqueueSave, dismissSave);
    if (currentImage) renderImage(model, images, currentImage);
  });
}

getElement("file").onchange = ({ target }) => {
  addFiles([...target.files]);
  target.value = ""; // so that selecting the same file again fires a change event
};
getElement("add-images").onclick = () => getElement("file").click();
getElement("previous").onclick = () => openAdjacentImage(-1);
getElement("next").onclick = () => openAdjacentImage(1);
getElement("retry").onclick = () => openImage(currentImage);
getElement("show-heatmap").onchange = renderPage;
getElement("show-all").onclick = () => {
  currentImage.showAll = true;
  renderPage();
};
getElement("probabilities").onclick = ({ target }) => {
  const button = target.closest("button:enabled");
  if (!button) return;
  getElement("show-heatmap").checked = true;
  loadHeatmap(button.value);
  renderPage();
};
getElement("probabilities").onchange = ({ target }) => toggleLabel(target.value, target.checked);
getElement("class").onchange = ({ target }) => updateForm({ selectedLabels: target.value ? [target.value] : [] });
getElement("new-class").oninput = ({ target }) => updateForm({ inputText: target.value });
getElement("add-label").onclick = addInputLabel;
getElement("feedback").onsubmit = submitFeedback;
document.onpaste = (event) => addFiles([...event.clipboardData.files]);
document.onkeydown = (event) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (offset && !hasModifier && !event.target.matches("select, #new-class")) openAdjacentImage(offset);
};
window.onbeforeunload = (event) => {
  if (pendingSaves.size) event.preventDefault();
};
for (const type of ["dragover", "dragleave"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
  });
}
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  listDroppedFiles(event.dataTransfer).then(
    (files) => (files.length ? addFiles(files) : setText("notice", "The dropped items contain no files.")),
    () => setText("notice", "The directory cannot be read."),
  );
};
pollServer();
