// Record the microphone, and caption it through the Realtime API.

// About a minute of audio that the server has not read.
const MAX_BUFFERED_BYTES = 8 * 2 ** 20;
const MICROPHONE_ERRORS = {
  NotAllowedError: "Access to the microphone was refused. Allow it in the browser's site settings, or choose a file.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
};

// Resolve to a running recorder. onStop gets the file once it stops, as it also does if the microphone is unplugged.
export async function startRecorder(onStop) {
  if (!navigator.mediaDevices) throw new Error("Browsers record only over HTTPS or on localhost. Choose a file.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(({ name }) => {
    throw new Error(MICROPHONE_ERRORS[name] ?? "The microphone cannot be opened. Close other programs that use it.");
  });
  const recorder = new MediaRecorder(microphone);
  recorder.ondataavailable = ({ data }) => {
    microphone.getTracks().forEach((track) => track.stop());
    const suffix = /\/(\w+)/.exec(data.type)?.[1] ?? "webm";
    onStop(new File([data], `recording.${suffix}`, { type: data.type }));
  };
  recorder.start();
  return recorder;
}

// Until the recorder stops, call onCaption(itemId, text, isFinal) whenever the text of an utterance changes.
export async function streamCaptions(recorder, { model, key, onCaption, onFailure }) {
  const context = new AudioContext();
  // A subprotocol cannot contain most punctuation.
  const encodedKey = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  const subprotocols = key ? ["realtime", `openai-insecure-api-key.${encodedKey}`] : ["realtime"];
  const socket = new WebSocket(`v1/realtime?${new URLSearchParams({ intent: "transcription", model })}`, subprotocols);
  const input = { format: { type: "audio/pcm", rate: context.sampleRate } };
  const unsentEvents = [{ type: "session.update", session: { type: "transcription", audio: { input } } }];
  let partialText = "";

  function sendEvents() {
    if (socket.readyState !== WebSocket.OPEN) return;
    for (const event of unsentEvents.splice(0)) socket.send(JSON.stringify(event));
    if (socket.bufferedAmount > MAX_BUFFERED_BYTES) stopCaptions("the server is too slow");
  }

  function stopCaptions(cause) {
    socket.onclose = null;
    socket.onmessage = null;
    socket.close();
    if (context.state !== "closed") context.close();
    if (recorder.state === "recording") onFailure(cause);
  }

  socket.onclose = () => stopCaptions("the server refused or closed the connection");
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "error") {
      stopCaptions(event.error.message);
    } else if (event.type === "conversation.item.input_audio_transcription.delta") {
      partialText += event.delta;
      onCaption(event.item_id, partialText, false);
    } else if (event.type === "conversation.item.input_audio_transcription.completed") {
      partialText = "";
      onCaption(event.item_id, event.transcript, true);
    }
  };
  recorder.addEventListener("stop", stopCaptions);

  try {
    await context.audioWorklet.addModule("page/capture-worklet.js");
    const capture = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
    capture.port.onmessage = ({ data }) => {
      const audio = btoa(String.fromCharCode(...new Uint8Array(data)));
      unsentEvents.push({ type: "input_audio_buffer.append", audio });
      sendEvents();
    };
    // The processor's output is silent.
    context.createMediaStreamSource(recorder.stream).connect(capture).connect(context.destination);
  } catch {
    stopCaptions("the browser cannot process the audio");
  }
}
