// The letters, the alternative readings, the queue and the totals.

import { insertText, replaceText, textArea } from "./editor.js";
import { createElement, formatTime, getElement, showMessage } from "./elements.js";
import { MODIFIER_NAME } from "./keys.js";
import { requestJson } from "./requests.js";

const letters = getElement("letters");
const alternatives = getElement("alternatives");
const wordSegmenter = new Intl.Segmenter(undefined, { granularity: "word" });
let alternativesSegment;
let isLoadingAlternatives = false;
let renderedQueue;

export async function loadLetters() {
  const buttons = (await requestJson("letters")).letters.map(({ text, label, name }, index) => {
    const button = createElement("button", { title: name, tabIndex: index ? -1 : 0 }, label);
    button.onclick = ({ shiftKey }) => insertText(shiftKey ? text.toUpperCase() : text);
    return button;
  });
  letters.replaceChildren(...buttons);
}

export function focusLetters() {
  letters.querySelector("[tabindex='0']")?.focus();
}

// The toolbar is one tab stop, and the arrow keys move within it.
letters.onkeydown = (event) => {
  const buttons = [...letters.children];
  const step = letters.matches(":dir(rtl)") ? -1 : 1;
  const rowLength = buttons.filter(({ offsetTop }) => offsetTop === buttons[0].offsetTop).length;
  const offset = { ArrowRight: step, ArrowLeft: -step, ArrowDown: rowLength, ArrowUp: -rowLength }[event.key];
  if (offset) {
    const target = buttons[buttons.indexOf(event.target) + offset] ?? event.target;
    event.target.tabIndex = -1;
    target.tabIndex = 0;
    target.focus();
  } else if (event.key === "Escape") {
    textArea.focus();
  } else if (event.key === "Enter") {
    event.target.onclick(event);
  } else {
    return;
  }
  event.preventDefault();
  event.stopPropagation();
};

// The model runs for each request, so only one is sent at a time, for the latest segment.
export async function loadAlternatives(segment) {
  alternativesSegment = segment;
  alternatives.replaceChildren();
  if (isLoadingAlternatives || !segment) return;
  isLoadingAlternatives = true;
  try {
    const texts = (await requestJson(`segments/${segment.id}/alternatives`)).alternatives;
    if (segment === alternativesSegment) {
      alternatives.replaceChildren(...texts.map((text, index) => createAlternative(text, index, segment.stored_text)));
    }
  } catch (error) {
    if (segment === alternativesSegment) showMessage(error.message, true);
  }
  isLoadingAlternatives = false;
  if (segment !== alternativesSegment) loadAlternatives(alternativesSegment);
}

export function selectAlternative(index) {
  alternatives.children[index]?.firstChild.click();
}

function splitWords(text) {
  return Array.from(wordSegmenter.segment(text), ({ segment }) => segment);
}

function createAlternative(text, index, storedText) {
  const storedWords = new Set(splitWords(storedText));
  const nodes = splitWords(text).map((word) => (storedWords.has(word) ? word : createElement("mark", {}, word)));
  const shortcut = createElement("kbd", { ariaHidden: true }, `${MODIFIER_NAME}+${index + 1}`);
  const reading = createElement("span", { dir: "auto" }, ...nodes);
  return createElement("li", {}, createElement("button", { onclick: () => replaceText(text) }, reading, shortcut));
}

export function renderStatus(status, currentId, onSelect) {
  const minutes = (status.checked_seconds / 60).toFixed(1);
  const counts = `${status.checked_count.toLocaleString("en")} of ${status.segment_count.toLocaleString("en")}`;
  getElement("totals").textContent = `${counts} segments checked, ${minutes} minutes`;
  const percentage = Math.floor((100 * status.finished_count) / status.recording_count);
  const progress = `Transcribing: ${percentage}%, ${Math.floor(status.finished_count)} of ${status.recording_count} files`;
  getElement("transcription-progress").textContent = status.is_transcribing ? progress : "";

  const errors = getElement("errors");
  errors.hidden = !status.error_count;
  errors.firstChild.textContent = `Problems: ${status.error_count}`;
  errors.lastChild.replaceChildren(...status.errors.map((message) => createElement("li", {}, message)));

  // Replacing equal buttons would take the focus from one of them.
  const queue = JSON.stringify([status.queue, currentId]);
  if (queue === renderedQueue) return;
  renderedQueue = queue;
  const items = status.queue.map(({ id, recording, start, text }) => {
    const title = createElement("small", {}, `${formatTime(start)} `, createElement("bdi", {}, recording));
    const preview = createElement("span", { dir: "auto", lang: "" }, text);
    const properties = { ariaCurrent: id === currentId, onclick: () => onSelect(id) };
    return createElement("li", {}, createElement("button", properties, title, preview));
  });
  getElement("queue").replaceChildren(...items);
}
