"""Small random models with a CTC head, for the tests of ONNX graphs."""

from dataclasses import replace

import torch
from helpers import read_demo_rows

from buzzasr.decoding.types import RescoringWeights
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.models.base import CtcHead
from buzzasr.models.serialization import load_bundle, save_bundle


def write_joint_model(base_directory, directory, **weights):
    """Save the base with a random CTC head and an n-gram model. By default, the decoder only rescores."""
    lines = [row["text"] for row in read_demo_rows("train", 50)]
    lm = estimate_ngram_lm(lines)
    bundle = load_bundle(base_directory)
    torch.manual_seed(0)
    head = CtcHead("".join(sorted(set("".join(lines)))), bundle.model.encoder.width)
    with torch.no_grad():
        head.linear.weight *= 10
    decoding_weights = RescoringWeights.create_default(lm).model_copy(update={"decoder_proposes": False} | weights)
    model = bundle.model.replace_ctc_head(head)
    parts = {"lm": lm, "decoding_weights": decoding_weights, "language_tokens": {"kat": "ka"}, "short_context": True}
    directory.mkdir(exist_ok=True)
    save_bundle(replace(bundle, model=model, **parts), directory)
    return directory
