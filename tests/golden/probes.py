"""Measurements that tools/make_golden_outputs.py stores, and that the tests repeat on the current code."""

import contextlib
import io
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import buzzasr
from buzzasr.audio import read_audio
from buzzasr.cli.main import main
from buzzasr.models.serialization import load_bundle

# Paths are relative to the directory into which the archives are extracted.
TRAINING_CLIPS = [f"corpus/train-{index}.opus" for index in range(4)]

_WINDOW_SAMPLES = 30 * 16_000
_CTC_FRAME_COUNT = 20


def transcribe_training_clips(model_path, decoding):
    results = buzzasr.transcribe(model_path, TRAINING_CLIPS, decoding=decoding, device="cpu")
    return [result.text for result in results]


@torch.no_grad()
def compute_log_probabilities(model_directory):
    """Score the first training row with the decoder, and with the CTC head and n-gram model if they exist."""
    bundle = load_bundle(Path(model_directory))
    model = bundle.model
    tokenizer = bundle.tokenizer
    text = json.loads(Path("corpus/train.jsonl").read_text("utf-8").splitlines()[0])["text"]
    samples = read_audio(Path(TRAINING_CLIPS[0]))
    window = torch.from_numpy(np.pad(samples, (0, _WINDOW_SAMPLES - len(samples))))
    prefix = [tokenizer.start_id, tokenizer.language_ids["ka"], tokenizer.transcribe_id, tokenizer.no_timestamps_id]
    text_ids = tokenizer.encode([text])[0]
    output = model(window[None], torch.tensor([_WINDOW_SAMPLES]), torch.tensor([prefix + text_ids]))

    decoder_scores = output.decoder_logits[0, len(prefix) - 1 :].log_softmax(dim=-1)
    label_indices = model.decoder.token_id_to_index[[*text_ids, tokenizer.end_id]]
    scores = {"decoder": decoder_scores.gather(1, label_indices[:, None])[:, 0].tolist()}
    if model.ctc_head:
        character_index = model.ctc_head.character_to_index[text[0]]
        scores["ctc"] = output.ctc_log_probs[0, :_CTC_FRAME_COUNT, character_index].tolist()
        scores["ngram"] = bundle.lm.score_lines([text, text[::-1]]).tolist()
    return scores


def run_json_command(command):
    """Run a command line, and parse its standard output. `demo` gets the golden base and corpus."""
    output = io.StringIO()
    with (
        patch.multiple("buzzasr.example.demo", _BASE="base", DEMO_CORPUS=Path("corpus")),
        contextlib.redirect_stdout(output),
    ):
        try:
            main(command.split())
        except SystemExit as error:
            if error.code:
                raise
    return json.loads(output.getvalue())
