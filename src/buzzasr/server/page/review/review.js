// The open segment and the actions on it. Requests that change something are sent one at a time, in order.

import { AuthorizationError } from "../api.js";
import { replaceText, selectDoubtfulWord, setText, textArea } from "./editor.js";
import { formatTime, getElement, showMessage } from "./elements.js";
import { bindActions } from "./keys.js";
import { focusLetters, loadAlternatives, loadLetters, renderStatus, selectAlternative } from "./panels.js";
import { loadClip, playSpan, playWord, prefetchClip, togglePlayback, unloadClip } from "./player.js";
import { isConflict, isRejection, requestJson, setApiKey } from "./requests.js";

const POLL_INTERVAL_MILLISECONDS = 2000;
const DRAFT_DELAY_MILLISECONDS = 300;

const main = document.querySelector("main");
// The server's version of the open segment. Its `text` is the draft, if it has one.
let segment;
let latestStatus;
let undoIds;
let redoIds = [];
const visitedIds = [];
let hasConflict = false;
let isOffline = false;
let draftTimer;
let lastTask = Promise.resolve();

// These change no stored data, and need no open request to finish.
const localActions = {
  togglePlayback,
  focusLetters,
  selectAlternative,
  replay: () => playSpan(),
  selectDoubtfulWord() {
    const word = selectDoubtfulWord();
    textArea.focus();
    if (word) playWord(word);
  },
  keepOwnText() {
    setConflict(false);
    scheduleDraft();
  },
  useOtherText() {
    setConflict(false);
    replaceText(segment.text);
  },
};

const serverActions = {
  confirm: () => confirmText(textArea.value),
  markNonSpeech: () => confirmText(""),
  mergePrevious: () => restructure("merge", { neighbor: "previous" }),
  mergeNext: () => restructure("merge", { neighbor: "next" }),
  openPrevious: () => navigate(segment.previous?.id, "This is the first segment of its recording."),
  openNext: () => navigate(segment.next?.id, "This is the last segment of its recording."),
  open: navigate,
  split() {
    const { value, selectionStart } = textArea;
    return restructure("split", { text: value.slice(0, selectionStart), second_text: value.slice(selectionStart) });
  },
  async skip() {
    await saveBeforeLeaving();
    await requestJson(`segments/${segment.id}/skip`, {});
    await openQueueHead();
  },
  async goBack() {
    if (!visitedIds.length) return showMessage("No segment was open before this one.");
    await saveBeforeLeaving();
    await openSegment(visitedIds.at(-1));
    visitedIds.pop();
  },
  undo: () => applyHistory("undo", undoIds, redoIds),
  redo: () => applyHistory("redo", redoIds, undoIds),
};

// Typing is undone before any stored edit is. Each returns whether it has changed the text.
const textActions = {
  undo() {
    if (textArea.value === segment.stored_text) return false;
    // A draft from an earlier visit has no steps in the browser's history.
    if (!runTextCommand("undo")) replaceText(segment.stored_text);
    return true;
  },
  redo: () => runTextCommand("redo"),
};

function runAction(name, argument) {
  if (isBusy() || !undoIds || !(segment || ["undo", "redo", "goBack"].includes(name))) return;
  if (name in localActions) return localActions[name](argument);
  if (segment && textActions[name]?.()) return;
  main.ariaBusy = true;
  showMessage("");
  enqueueTask(() => serverActions[name](argument)).then(() => (main.ariaBusy = false));
}

function isBusy() {
  return main.ariaBusy === "true";
}

function enqueueTask(task) {
  lastTask = lastTask.then(task).catch(resolveConflict).catch(reportError);
  return lastTask;
}

function reportError(error) {
  isOffline = !isRejection(error);
  showMessage(hasUnsavedText() ? `Not saved. ${error.message}` : error.message, true);
  if (error instanceof AuthorizationError && getElement("key-form").hidden) {
    getElement("key-form").hidden = false;
    getElement("key").focus();
  }
}

// Open the segment's new version. The user's own text stays in the editor until they choose between the two.
async function resolveConflict(error) {
  if (!isConflict(error)) throw error;
  const previous = segment;
  const current = await requestJson(`segments/${previous.id}`);
  const ownText = textArea.value;
  const hasOwnText = ownText !== previous.stored_text && ownText !== current.text;
  showSegment(current);
  if (!hasOwnText) return showMessage(`${error.message} This is its new version.`, true);
  setText(ownText, []);
  setConflict(true);
}

function setConflict(value) {
  hasConflict = value;
  getElement("conflict").hidden = !value;
  getElement("conflicting-text").textContent = value ? segment.text : "";
  if (segment) textArea.focus({ preventScroll: true });
}

function hasUnsavedText() {
  return Boolean(segment) && textArea.value !== segment.text;
}

// Return whether the browser's undo or redo has changed the text.
function runTextCommand(command) {
  const text = textArea.value;
  textArea.focus({ preventScroll: true });
  document.execCommand(command);
  return textArea.value !== text;
}

function scheduleDraft() {
  clearTimeout(draftTimer);
  draftTimer = setTimeout(enqueueTask, DRAFT_DELAY_MILLISECONDS, saveDraft);
  renderSegmentState();
}

async function saveDraft() {
  if (hasConflict || !hasUnsavedText()) return;
  const text = textArea.value;
  const { revision } = await requestJson(`segments/${segment.id}/draft`, { revision: segment.revision, text });
  Object.assign(segment, { revision, text });
  renderSegmentState();
}

async function saveBeforeLeaving() {
  if (hasConflict) throw new Error("Choose which text to keep first.", { cause: { status: 400 } });
  await saveDraft();
}

async function sendEdit(kind, fields) {
  const change = await requestJson(`segments/${segment.id}/${kind}`, { revision: segment.revision, ...fields });
  undoIds.push(change.change_id);
  redoIds = [];
  segment.text = textArea.value;
  return change.segment_id;
}

async function confirmText(text) {
  await sendEdit("confirm", { text });
  showMessage("Saved.");
  await openQueueHead();
}

async function restructure(kind, fields) {
  await saveBeforeLeaving();
  await openSegment(await sendEdit(kind, fields));
  showMessage("Saved. Listen to the new segment, and confirm it.");
  await refreshStatus();
}

async function applyHistory(action, sourceIds, targetIds) {
  if (!sourceIds.length) return showMessage(`There is nothing to ${action}.`);
  await saveBeforeLeaving();
  let result;
  try {
    result = await requestJson(`changes/${sourceIds.at(-1)}/${action}`, {});
  } catch (error) {
    if (!isConflict(error)) throw error;
    sourceIds.pop();
    return showMessage(`Cannot ${action} that edit: its segment has been edited again since.`, true);
  }
  targetIds.push(sourceIds.pop());
  if (result.segment_id) await openSegment(result.segment_id);
  showMessage(action === "undo" ? "Undone." : "Redone.");
  await refreshStatus();
}

async function navigate(id, missingMessage) {
  if (!id) return showMessage(missingMessage);
  await saveBeforeLeaving();
  visitedIds.push(segment.id);
  await openSegment(id);
}

async function openQueueHead() {
  await refreshStatus();
  if (segment) visitedIds.push(segment.id);
  const [head, following] = latestStatus.queue;
  if (!head) return showSegment(undefined);
  await openSegment(head.id);
  if (following) prefetchClip(following.id);
}

async function openSegment(id) {
  showSegment(await requestJson(`segments/${id}`));
}

function showSegment(newSegment) {
  segment = newSegment;
  getElement("segment").hidden = getElement("tools").hidden = !segment;
  setConflict(false);
  renderQueue();
  loadAlternatives(segment);
  if (!segment) return unloadClip();
  getElement("recording").textContent = [segment.recording, segment.speaker].filter(Boolean).join(", ");
  getElement("times").textContent = `${formatTime(segment.start)}, ${(segment.end - segment.start).toFixed(1)} s`;
  getElement("previous-text").textContent = segment.previous?.text ?? "";
  getElement("next-text").textContent = segment.next?.text ?? "";
  loadClip(segment.id, setText(segment.text, segment.words));
  renderSegmentState();
  getElement("editor").scrollIntoView({ block: "nearest" });
}

function renderSegmentState() {
  let state = segment.is_checked ? "Checked" : "Unchecked";
  if (segment.text !== segment.stored_text) state = "Draft saved, not confirmed";
  getElement("segment-state").textContent = hasUnsavedText() ? "Not saved yet" : state;
}

async function refreshStatus() {
  latestStatus = await requestJson("status");
  renderQueue();
}

function renderQueue() {
  renderStatus(latestStatus, segment?.id, (id) => runAction("open", id));
  let message = "Every segment is checked. Stop the command with Ctrl+C, and train on its output directory.";
  if (!latestStatus.segment_count) message = "No speech was transcribed.";
  if (latestStatus.is_transcribing) message = "Waiting for the next file to be transcribed…";
  getElement("empty-queue").textContent = segment || latestStatus.queue.length ? "" : message;
}

// This also connects, and saves a draft that was typed while the server was unreachable.
async function synchronize() {
  await refreshStatus();
  undoIds ??= (await requestJson("changes")).change_ids;
  getElement("key-form").hidden = true;
  if (isOffline) showMessage("");
  isOffline = false;
  await saveDraft();
  if (segment || !latestStatus.queue.length) return;
  await loadLetters();
  await openQueueHead();
}

async function poll() {
  if (!document.hidden && !isBusy() && getElement("key-form").hidden) await enqueueTask(synchronize);
  setTimeout(poll, POLL_INTERVAL_MILLISECONDS);
}

bindActions(runAction);
textArea.oninput = scheduleDraft;
textArea.onbeforeinput = (event) => {
  // Text that is typed during an action would be replaced by the next segment.
  const isLineBreak = event.inputType === "insertLineBreak";
  if (isBusy() || isLineBreak) event.preventDefault();
  // A phone's keyboard may report no key.
  if (isLineBreak) runAction("confirm");
};
getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value);
  enqueueTask(synchronize);
};
document.onvisibilitychange = () => getElement("key-form").hidden && enqueueTask(synchronize);
window.onbeforeunload = (event) => {
  if (hasUnsavedText()) event.preventDefault();
};
poll();
