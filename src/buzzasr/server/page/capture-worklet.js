const BLOCK_SECONDS = 0.05;

// Posts the microphone's samples as blocks of 16-bit PCM.
class CaptureProcessor extends AudioWorkletProcessor {
  #block = new Int16Array(Math.round(BLOCK_SECONDS * sampleRate));
  #length = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#block[this.#length++] = 32767 * Math.max(-1, Math.min(1, sample));
      if (this.#length === this.#block.length) {
        this.port.postMessage(this.#block.buffer);
        this.#length = 0;
      }
    }
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
