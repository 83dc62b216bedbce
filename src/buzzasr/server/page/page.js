import { AuthorizationError, fetchModels, streamTranscription } from "./api.js";
import { startRecorder, streamCaptions } from "./microphone.js";
import { appendSegment, clearTranscript, formatTime, showCaption } from "./transcript.js";

const getElement = (id) => document.getElementById(id);
const getKey = () => getElement("key").value.trim();
// One of idle, opening, recording, transcribing and failed.
let state = "idle";
let recorder;
let currentFile;
let abortController;
let hasUnsavedRecording = false;
let hasUnsavedTranscript = false;

function setState(newState, message, isError = false) {
  state = newState;
  const usesMicrophone = state === "opening" || state === "recording";
  getElement("status").textContent = message;
  getElement("status").classList.toggle("error", isError);
  getElement("record").textContent = state === "recording" ? "Stop" : "Record";
  getElement("record").disabled = state === "opening";
  getElement("file").disabled = usesMicrophone;
  getElement("model").disabled = usesMicrophone;
  getElement("progress").hidden = state !== "transcribing";
  getElement("cancel").hidden = state !== "transcribing";
  getElement("retry").hidden = state !== "failed";
}

// Without a fraction, the bar is indeterminate.
function showProgress(message, fraction) {
  setState("transcribing", message);
  if (fraction === undefined) getElement("progress").removeAttribute("value");
  else getElement("progress").value = fraction;
}

function setObjectUrl(element, property, blob) {
  URL.revokeObjectURL(element[property]);
  element[property] = URL.createObjectURL(blob);
}

function setDownload(id, blob, name) {
  setObjectUrl(getElement(id), "href", blob);
  getElement(id).download = name;
}

async function listModels(signal) {
  const models = await fetchModels(getKey(), signal);
  const select = getElement("model");
  const options = models.map(({ id, languages }) => {
    const languageNames = languages.map(({ name }) => name).join(", ");
    return new Option(languageNames ? `${languageNames} (${id})` : id, id, false, id === select.value);
  });
  if (models.length > 1) options.unshift(new Option("Identify the language", ""));
  select.replaceChildren(...options);
}

async function transcribeFile(file, signal) {
  let isFirstSegment = true;
  const result = await streamTranscription(file, {
    model: getElement("model").value,
    key: getKey(),
    signal,
    onUpload: (fraction) => (fraction < 1 ? showProgress("Uploading…", fraction) : showProgress("Transcribing…")),
    onSegment: ({ start, end, delta, duration }) => {
      // Captions and an earlier transcript stay until there is text to replace them.
      if (isFirstSegment) clearResults();
      isFirstSegment = false;
      appendSegment(start, end, delta.trim());
      const position = duration ? `${formatTime(end)} of ${formatTime(duration)}` : formatTime(end);
      showProgress(`Transcribing… ${position}`, duration ? end / duration : undefined);
    },
  });
  if (isFirstSegment) clearResults();
  for (const [suffix, text] of Object.entries({ txt: `${result.text}\n`, ...result.subtitles })) {
    setDownload(suffix, new Blob([text]), `${file.name.replace(/\.[^.]*$/, "")}.${suffix}`);
  }
  getElement("downloads").hidden = !result.text;
  hasUnsavedTranscript = Boolean(result.text);
  const summary = result.text ? [`Done. Language: ${result.language}.`] : [];
  setState("idle", [...summary, ...(result.warnings ?? [])].join(" "));
}

// Check the server and the key, and then transcribe the current file, if there is one.
async function sendRequests() {
  abortController?.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  try {
    if (currentFile) showProgress("Uploading…");
    await listModels(signal);
    if (currentFile) await transcribeFile(currentFile, signal);
    else setState("idle", "Record some speech, or choose a file.");
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof AuthorizationError) getElement("key-field").hidden = false;
    setState("failed", error.message, true);
  }
}

function clearResults() {
  clearTranscript();
  getElement("downloads").hidden = true;
  hasUnsavedTranscript = false;
}

function openFile(file, isRecording) {
  currentFile = file;
  hasUnsavedRecording = isRecording;
  setObjectUrl(getElement("player"), "src", file);
  setDownload("save", file, file.name);
  getElement("save").hidden = !isRecording;
  getElement("file-name").textContent = isRecording ? "" : file.name;
  sendRequests();
}

function confirmReplacement() {
  return !hasUnsavedRecording || confirm("Your recording has not been saved. Discard it?");
}

async function startRecording() {
  abortController?.abort();
  getElement("player").pause();
  setState("opening", "Opening the microphone…");
  try {
    recorder = await startRecorder((file) => openFile(file, true));
  } catch (error) {
    return setState(currentFile ? "failed" : "idle", error.message, true);
  }
  clearResults();
  setState("recording", "Recording…");
  streamCaptions(recorder, {
    model: getElement("model").value,
    key: getKey(),
    onCaption: showCaption,
    onFailure: (cause) => setState("recording", `Recording, without live captions (${cause}).`),
  });
}

getElement("record").onclick = ({ detail: clickCount }) => {
  if (clickCount > 1) return;
  if (state === "recording") recorder.stop();
  else if (confirmReplacement()) startRecording();
};
getElement("file").onchange = ({ target }) => {
  const [file] = target.files;
  // Otherwise, choosing the same file again would fire no event.
  target.value = "";
  if (!file || target.disabled || !confirmReplacement()) return;
  clearResults();
  openFile(file, false);
};
getElement("cancel").onclick = () => {
  abortController.abort();
  setState("failed", "Cancelled.");
};
getElement("retry").onclick = sendRequests;
getElement("model").onchange = () => currentFile && sendRequests();
getElement("key").onchange = () => state === "failed" && sendRequests();
getElement("save").onclick = () => {
  hasUnsavedRecording = false;
};
for (const link of getElement("downloads").children) {
  link.onclick = () => {
    hasUnsavedTranscript = false;
  };
}
addEventListener("beforeunload", (event) => {
  const isBusy = state === "recording" || state === "transcribing";
  if (isBusy || hasUnsavedRecording || hasUnsavedTranscript) event.preventDefault();
});
sendRequests();
