"""A Whisper with analytically constructed weights, so that its text and attention do not depend on a training run.

Each word is a pure tone, and words occur in ascending order. The encoder marks each frame with its tone. After a word,
the decoder attends to the lowest tone above it and emits that word, or attends to silence and ends.
"""

import numpy as np
import torch

from buzzasr.audio import SAMPLE_RATE
from buzzasr.models.base import AsrModel, CtcHead, ModelBundle
from buzzasr.models.serialization import save_bundle
from buzzasr.models.whisper.features import LogMel
from buzzasr.models.whisper.model import WhisperConfig, WhisperDecoder, WhisperEncoder

WORDS = list("abcdefghijklmnop")

_FREQUENCIES = np.geomspace(700, 7000, len(WORDS))
_WIDTH = 32
# The channels after those of the words. Silence in the encoder corresponds to the end token in the decoder.
_SILENCE = len(WORDS)
_START = _SILENCE + 1


def make_tone(word_index, seconds):
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    envelope = np.minimum(1, np.minimum(times, seconds - times) / 0.02)
    return (0.3 * envelope * np.sin(2 * np.pi * _FREQUENCIES[word_index] * times)).astype(np.float32)


def make_utterance(word_indices):
    """Return the samples, and each word's start and end in seconds. Durations and pauses are irregular."""
    generator = np.random.default_rng(0)
    parts = []
    for word_index in word_indices:
        parts.append(np.zeros(generator.integers(4000, 12_000), np.float32))
        parts.append(make_tone(word_index, generator.uniform(0.3, 0.7)))
    spans = np.cumsum([len(part) for part in parts]).reshape(-1, 2) / SAMPLE_RATE
    return np.concatenate(parts), spans


@torch.no_grad()
def save_tone_whisper(directory, tokenizer):
    config = WhisperConfig(tokenizer.size, 80, _WIDTH, 1, 1, _WIDTH, 1, 1, _WIDTH)
    encoder = WhisperEncoder(config)
    decoder = WhisperDecoder(config)
    for name, parameter in [*encoder.named_parameters(), *decoder.named_parameters()]:
        parameter.fill_(1 if name.endswith("layer_norm.weight") else 0)
    _set_encoder_weights(encoder)
    _set_cross_attention_weights(decoder.layers[0].encoder_attn)
    ctc_head = CtcHead("".join(WORDS) + " ", _WIDTH)
    ctc_head.linear.bias.zero_()
    # The blank and the space are both silence.
    ctc_head.linear.weight.copy_(3 * torch.eye(_WIDTH)[[_SILENCE, *range(len(WORDS)), _SILENCE]])
    model = AsrModel(encoder, ctc_head, _replace_embedding(decoder, tokenizer))
    save_bundle(ModelBundle(model, tokenizer, short_context=True), directory)
    return directory


def _set_encoder_weights(encoder):
    for word_index in range(len(WORDS)):
        spectrum = LogMel(80)(torch.from_numpy(make_tone(word_index, 0.2))[None])[0, :, 10]
        encoder.conv1.weight[word_index, spectrum.argmax(), 1] = 200
        encoder.conv1.bias[word_index] = -200 * (spectrum.max() - 0.15)
    encoder.conv1.bias[_SILENCE] = 1
    encoder.conv2.weight[:, :, 1] = torch.eye(_WIDTH)


def _replace_embedding(decoder, tokenizer):
    word_ids = [token_id for [token_id] in tokenizer.encode(WORDS)]
    embedding = torch.zeros(tokenizer.size, _WIDTH)
    embedding[[*word_ids, tokenizer.end_id, tokenizer.no_timestamps_id], range(_START + 1)] = 1
    embedding[tokenizer.transcribe_id, _SILENCE] = 0.5
    return decoder.replace_embedding(embedding, [*sorted(word_ids), *range(tokenizer.end_id, tokenizer.size)])


def _set_cross_attention_weights(attention):
    # From the previous token's channel to the attention score of each tone.
    scores = torch.zeros(_WIDTH, _WIDTH)
    scores[_SILENCE] = 1
    for previous, first_allowed in [(_START, 0), *((index, index + 1) for index in range(len(WORDS)))]:
        for word_index in range(first_allowed, len(WORDS)):
            scores[word_index, previous] = 2 + len(WORDS) - word_index
    # Undo the centring of the layer norms: the last channel is always 0 before them.
    undo_centring = torch.eye(_WIDTH)
    undo_centring[:, -1] -= 1
    attention.q_proj.weight.copy_(3 * scores @ undo_centring)
    attention.k_proj.weight.copy_(undo_centring)
    attention.v_proj.weight.copy_(undo_centring)
    attention.out_proj.weight.copy_(torch.eye(_WIDTH))
