// The server's HTTP API. Each error's message names the cause and the remedy.

export class AuthorizationError extends Error {}

// Resolve to the response text. XMLHttpRequest is used because fetch cannot report the progress of an upload.
export function sendRequest(path, key, { body, signal, onUpload, onText } = {}) {
  const { promise, resolve, reject } = Promise.withResolvers();
  signal?.throwIfAborted();
  const request = new XMLHttpRequest();
  request.open(body ? "POST" : "GET", path);
  // A header takes one character for each byte.
  request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  request.upload.onprogress = ({ loaded, total }) => onUpload?.(loaded / total);
  request.onprogress = () => request.status === 200 && onText?.(request.responseText);
  request.onload = () => (request.status === 200 ? resolve(request.responseText) : reject(createError(request, key)));
  request.onerror = () => reject(new Error("The server cannot be reached. Check that it is running, then retry."));
  request.onabort = () => reject(signal?.reason ?? new Error("The request was interrupted. Retry."));
  signal?.addEventListener("abort", () => request.abort());
  request.send(body);
  return promise;
}

function createError({ status, responseText }, key) {
  if (status === 401) {
    return new AuthorizationError(key ? "This API key is wrong. Check it." : "Enter this server's API key.");
  }
  try {
    return new Error(JSON.parse(responseText).error.message, { cause: { status } });
  } catch {
    const remedy = status === 413 ? "Compress or split the file." : "Check that the server is running, then retry.";
    return new Error(`A proxy in front of the server answered with HTTP status ${status}. ${remedy}`);
  }
}

export async function fetchModels(key, signal) {
  const text = await sendRequest("v1/models", key, { signal });
  try {
    return JSON.parse(text).data;
  } catch {
    throw new Error("A proxy or a login page answered in place of the server. Log in on another tab, then retry.");
  }
}

// Call onSegment with each delta event, and resolve to the last event, which has the text and the subtitles.
export async function streamTranscription(file, { model, key, signal, onUpload, onSegment }) {
  const body = new FormData();
  body.set("model", model);
  body.set("stream", "true");
  body.append("include[]", "subtitles");
  body.append("include[]", "progress");
  body.set("file", file);
  let offset = 0;
  let lastEvent;
  const onText = (text) => {
    const events = text.slice(offset).split("\n\n");
    offset = text.length - events.pop().length;
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      lastEvent = JSON.parse(event.slice("data: ".length));
      if (lastEvent.type === "transcript.text.delta") onSegment(lastEvent);
    }
  };
  onText(await sendRequest("v1/audio/transcriptions", key, { body, signal, onUpload, onText }));
  if (lastEvent?.type === "transcript.text.done") return lastEvent;
  throw new Error(lastEvent?.error?.message ?? "The connection ended before the transcript was complete. Retry.");
}
