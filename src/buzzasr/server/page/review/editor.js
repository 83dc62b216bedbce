// The text area, and the highlights of its doubtful words.

import { createElement, getElement } from "./elements.js";

const DOUBTFUL_CONFIDENCE = 0.8;
const VERY_DOUBTFUL_CONFIDENCE = 0.5;

export const textArea = getElement("text");
// Each has its offsets `from` and `to` in `highlightedText`.
let doubtfulWords = [];
let highlightedText = "";

// Return the doubtful ones of `words`, which are successive parts of `text`.
export function setText(text, words) {
  let offset = 0;
  doubtfulWords = [];
  for (const word of words) {
    const from = text.indexOf(word.text, offset);
    if (from < 0) continue;
    offset = from + word.text.length;
    if (word.confidence < DOUBTFUL_CONFIDENCE) doubtfulWords.push({ ...word, from, to: offset });
  }
  textArea.value = highlightedText = text;
  renderHighlights();
  return doubtfulWords;
}

// Unlike setRangeText, execCommand keeps the browser's undo history.
export function insertText(text) {
  textArea.focus({ preventScroll: true });
  document.execCommand("insertText", false, text);
}

export function replaceText(text) {
  textArea.select();
  insertText(text);
}

// Select and return the first doubtful word after the text cursor, or else the first of all.
export function selectDoubtfulWord() {
  const word = doubtfulWords.find(({ from }) => from >= textArea.selectionEnd) ?? doubtfulWords[0];
  if (word) textArea.setSelectionRange(word.from, word.to);
  return word;
}

// Drop the highlights that the edit has touched, and shift those after it.
function updateHighlights() {
  const text = textArea.value;
  const maxLength = Math.min(text.length, highlightedText.length);
  let prefixLength = 0;
  while (prefixLength < maxLength && text[prefixLength] === highlightedText[prefixLength]) prefixLength++;
  let suffixLength = 0;
  while (prefixLength + suffixLength < maxLength && text.at(-1 - suffixLength) === highlightedText.at(-1 - suffixLength)) {
    suffixLength++;
  }
  const shift = text.length - highlightedText.length;
  const followingWords = doubtfulWords.filter(({ from }) => from >= highlightedText.length - suffixLength);
  doubtfulWords = [
    ...doubtfulWords.filter(({ to }) => to <= prefixLength),
    ...followingWords.map((word) => ({ ...word, from: word.from + shift, to: word.to + shift })),
  ];
  highlightedText = text;
  renderHighlights();
}

function renderHighlights() {
  const nodes = [];
  let offset = 0;
  for (const { from, to, text, confidence } of doubtfulWords) {
    const className = confidence < VERY_DOUBTFUL_CONFIDENCE ? "very-doubtful" : "";
    nodes.push(highlightedText.slice(offset, from), createElement("mark", { className }, text));
    offset = to;
  }
  // The space gives a final line break its height.
  getElement("highlights").replaceChildren(...nodes, `${highlightedText.slice(offset)} `);
}

textArea.addEventListener("input", updateHighlights);
