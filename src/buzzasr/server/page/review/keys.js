// The keyboard shortcuts. They name physical keys, so that they work in every keyboard layout.

import { createElement, getElement } from "./elements.js";

// On a Mac, Option types special letters. Elsewhere AltGr does, which is reported as Ctrl+Alt or as neither.
const IS_APPLE = /Mac|iPhone|iPad/.test(navigator.platform);
export const MODIFIER_NAME = IS_APPLE ? "Ctrl" : "Alt";
const COMMAND_NAME = IS_APPLE ? "Meta" : "Ctrl";
const KEY_LABELS = { Comma: ",", Period: ".", Escape: "Esc", Meta: "Cmd" };
const ALTERNATIVE_KEY = new RegExp(`^${MODIFIER_NAME}\\+Digit([1-5])$`);

const SHORTCUTS = [
  ["confirm", "Enter", "Confirm, and open the next in the queue"],
  ["togglePlayback", "Escape", "Play or pause"],
  ["replay", `${MODIFIER_NAME}+KeyR`, "Play from the start"],
  ["selectDoubtfulWord", `${MODIFIER_NAME}+KeyW`, "Select and play the next doubtful word"],
  ["focusLetters", `${MODIFIER_NAME}+KeyL`, "Choose a letter with the arrow keys and Enter; Shift gives a capital"],
  ["markNonSpeech", `${MODIFIER_NAME}+KeyN`, "Mark as not speech"],
  ["split", "Shift+Enter", "Split at the text cursor"],
  ["mergePrevious", `${MODIFIER_NAME}+KeyJ`, "Merge with the previous segment"],
  ["mergeNext", `${MODIFIER_NAME}+KeyK`, "Merge with the next segment"],
  ["openPrevious", `${MODIFIER_NAME}+Comma`, "Open the previous segment of the file"],
  ["openNext", `${MODIFIER_NAME}+Period`, "Open the next segment of the file"],
  ["skip", "PageDown", "Move to the end of the queue"],
  ["goBack", "PageUp", "Go back to the segment that was open before"],
  ["undo", `${COMMAND_NAME}+KeyZ`, "Undo"],
  ["redo", `${COMMAND_NAME}+Shift+KeyZ`, "Redo"],
].map(([action, keys, description]) => ({ action, keys, description, label: formatKeys(keys) }));

function formatKeys(keys) {
  return keys.replace(/\w+/g, (name) => KEY_LABELS[name] ?? name.replace(/^Key/, ""));
}

function describeEvent({ metaKey, ctrlKey, altKey, shiftKey, key, code }) {
  const modifiers = [metaKey && "Meta", ctrlKey && "Ctrl", altKey && "Alt", shiftKey && "Shift"].filter(Boolean);
  // A Latin layout, such as AZERTY or QWERTZ, has its letters on other keys.
  if (/^[a-z]$/i.test(key)) code = `Key${key.toUpperCase()}`;
  else if (/^(Enter|Escape|Page)/.test(key)) code = key;
  return [...modifiers, code].join("+");
}

// `runAction` takes the name of an action and its arguments.
export function bindActions(runAction) {
  for (const button of document.querySelectorAll("[data-action]")) {
    const shortcut = SHORTCUTS.find(({ action }) => action === button.dataset.action);
    if (shortcut) button.append(createElement("kbd", { ariaHidden: true }, shortcut.label));
    button.onclick = () => runAction(button.dataset.action);
  }
  for (const { label, description } of SHORTCUTS) {
    getElement("keys").lastChild.append(createElement("dt", {}, label), createElement("dd", {}, description));
  }
  // The text area keeps the focus, and so a phone keeps its keyboard open.
  document.onmousedown = (event) => {
    if (event.target.closest("button, svg")) event.preventDefault();
  };
  document.onkeydown = (event) => {
    // Safari ends a composition before it reports the Enter that ended it, with this key code.
    if (event.isComposing || event.keyCode === 229 || event.target.closest("form")) return;
    if (event.key === "Enter" && event.target.closest("button, summary")) return;
    const keys = describeEvent(event);
    const alternativeNumber = keys.match(ALTERNATIVE_KEY)?.[1];
    const action = alternativeNumber ? "selectAlternative" : SHORTCUTS.find((item) => item.keys === keys)?.action;
    if (!action) return;
    event.preventDefault();
    // A key that is held down must not confirm segments that nobody has heard.
    if (!event.repeat) runAction(action, alternativeNumber - 1);
  };
}
