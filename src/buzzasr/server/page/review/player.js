// The waveform and the playback of one segment. Times are those of its recording.

import { getElement, showMessage } from "./elements.js";
import { requestJson } from "./requests.js";

const MAX_CACHED_CLIPS = 8;
const WORD_MARGIN_SECONDS = 0.25;

const audio = getElement("player");
const waveform = getElement("waveform");
const clipRequests = new Map();
let segmentId;
let clip;
let stopTime = Infinity;

export function prefetchClip(id) {
  if (!clipRequests.has(id)) {
    const request = requestJson(`segments/${id}/audio`);
    clipRequests.set(id, request);
    request.catch(() => clipRequests.delete(id));
    if (clipRequests.size > MAX_CACHED_CLIPS) clipRequests.delete(clipRequests.keys().next().value);
  }
  return clipRequests.get(id);
}

export function unloadClip() {
  segmentId = clip = undefined;
  audio.pause();
  URL.revokeObjectURL(audio.src);
  getElement("peaks").removeAttribute("d");
  getElement("doubtful-spans").replaceChildren();
}

export async function loadClip(id, doubtfulWords = []) {
  unloadClip();
  segmentId = id;
  try {
    const loadedClip = await prefetchClip(id);
    if (id !== segmentId) return;
    clip = loadedClip;
  } catch (error) {
    if (id === segmentId) showMessage(error.message, true);
    return;
  }
  const bytes = Uint8Array.from(atob(clip.flac), (character) => character.charCodeAt(0));
  audio.src = URL.createObjectURL(new Blob([bytes], { type: "audio/flac" }));
  drawWaveform(doubtfulWords);
  playSpan();
}

export function playSpan(start = 0, end = Infinity) {
  if (!clip) return segmentId && loadClip(segmentId);
  audio.currentTime = Math.max(0, start - clip.start);
  stopTime = end - clip.start;
  startPlayback();
}

export function playWord({ start, end }) {
  playSpan(start - WORD_MARGIN_SECONDS, end + WORD_MARGIN_SECONDS);
}

export function togglePlayback() {
  if (!clip) return playSpan();
  stopTime = Infinity;
  if (audio.paused) startPlayback();
  else audio.pause();
}

function startPlayback() {
  // A pause rejects this promise, and so does a browser before the user's first key or click.
  audio.play().catch(() => {});
}

function drawWaveform(doubtfulWords) {
  const { peaks, start, seconds } = clip;
  const bars = peaks.map((peak, index) => {
    const height = Math.max(0.01, 0.95 * peak);
    return `M${index / peaks.length} ${-height}h${1 / peaks.length}V${height}h${-1 / peaks.length}z`;
  });
  getElement("peaks").setAttribute("d", bars.join(""));
  const spans = doubtfulWords.map((word) => {
    const span = document.createElementNS(waveform.namespaceURI, "rect");
    const bounds = { x: (word.start - start) / seconds, y: -1, width: (word.end - word.start) / seconds, height: 2 };
    for (const [name, value] of Object.entries(bounds)) span.setAttribute(name, value);
    return span;
  });
  getElement("doubtful-spans").replaceChildren(...spans);
}

function followPlayback() {
  if (audio.currentTime >= stopTime) audio.pause();
  getElement("playhead").setAttribute("transform", `translate(${clip ? audio.currentTime / clip.seconds : 0})`);
  getElement("play").firstChild.textContent = audio.paused ? "Play" : "Pause";
  if (!audio.paused) requestAnimationFrame(followPlayback);
}

audio.onplay = followPlayback;
audio.onerror = () => clip && showMessage("This browser cannot play FLAC audio. Use another browser.", true);
waveform.onclick = ({ clientX }) => {
  const { left, width } = waveform.getBoundingClientRect();
  if (clip) playSpan(clip.start + (clip.seconds * (clientX - left)) / width);
};
