// The list of segments or live captions, and their playback.

// Word timestamps end slightly before the sound does.
const END_MARGIN_SECONDS = 0.1;
const list = document.getElementById("transcript");
const player = document.getElementById("player");
let playingItem;

function appendItem() {
  const paragraph = document.createElement("p");
  paragraph.dir = "auto";
  const item = document.createElement("li");
  item.append(paragraph);
  list.append(item);
  return item;
}

export function clearTranscript() {
  list.replaceChildren();
  list.classList.remove("live");
}

export function showCaption(id, text, isFinal) {
  const isScrolledToEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 50;
  const item = list.lastElementChild?.dataset.id === id ? list.lastElementChild : appendItem();
  item.dataset.id = id;
  item.classList.toggle("partial", !isFinal);
  item.firstChild.textContent = text;
  if (!text) item.remove();
  list.classList.add("live");
  if (isScrolledToEnd) list.scrollTop = list.scrollHeight;
}

export function formatTime(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

export function appendSegment(start, end, text) {
  const item = appendItem();
  item.firstChild.textContent = text;
  Object.assign(item.dataset, { start, end });
  const playButton = document.createElement("button");
  playButton.textContent = formatTime(start);
  playButton.title = "Play or pause this segment";
  playButton.onclick = () => togglePlayback(item);
  item.prepend(playButton);
}

function togglePlayback(item) {
  if (item === playingItem) return player.pause();
  if (player.error) return document.getElementById("playback-error").scrollIntoView({ block: "nearest" });
  playingItem = item;
  player.currentTime = item.dataset.start;
  // A pause rejects this promise too. The player's error event reports real failures.
  player.play().catch(() => {});
  requestAnimationFrame(function checkEachFrame() {
    pauseAtSegmentEnd();
    if (item === playingItem) requestAnimationFrame(checkEachFrame);
  });
}

function pauseAtSegmentEnd() {
  if (playingItem && player.currentTime >= Number(playingItem.dataset.end) + END_MARGIN_SECONDS) player.pause();
}

function containsTime({ dataset }, seconds) {
  return dataset.start - END_MARGIN_SECONDS <= seconds && seconds < dataset.end;
}

player.onpause = () => (playingItem = undefined);
player.onseeking = () => {
  if (playingItem && !containsTime(playingItem, player.currentTime)) playingItem = undefined;
};
player.ontimeupdate = () => {
  // A background tab gets no animation frames.
  pauseAtSegmentEnd();
  for (const item of list.children) item.ariaCurrent = containsTime(item, player.currentTime);
};
player.onloadstart = player.onerror = () => {
  playingItem = undefined;
  player.hidden = Boolean(player.error);
  document.getElementById("playback-error").hidden = !player.error;
};
