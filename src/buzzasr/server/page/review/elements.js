// DOM helpers. Text is only ever inserted as text nodes.

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function showMessage(text, isError = false) {
  const status = getElement("status");
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("error", isError);
}

export function formatTime(seconds) {
  const clock = new Date(1000 * seconds).toISOString().slice(14, 19);
  return seconds < 3600 ? clock : `${Math.floor(seconds / 3600)}:${clock}`;
}
