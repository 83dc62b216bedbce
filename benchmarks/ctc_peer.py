"""A w2v-BERT with random weights, and the model that transformers' usual CTC recipe fine-tunes."""

from pathlib import Path

import torch
from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2BertConfig, Wav2Vec2BertForCTC, Wav2Vec2BertModel

# Width, heads and layers.
ENCODER_SHAPES = {"w2v-bert": (1024, 16, 24), "small-w2v-bert": (64, 2, 2)}


def write_random_encoder(directory: Path, shape: str) -> Path:
    """Write a model of one of `ENCODER_SHAPES` to `directory`, which is returned."""
    width, head_count, layer_count = ENCODER_SHAPES[shape]
    config = Wav2Vec2BertConfig(
        hidden_size=width, num_attention_heads=head_count, num_hidden_layers=layer_count, intermediate_size=4 * width
    )
    torch.manual_seed(0)
    Wav2Vec2BertModel(config).half().save_pretrained(directory)
    SeamlessM4TFeatureExtractor().save_pretrained(directory)
    return directory


def load_ctc_model(base: str, rows: list[dict]) -> tuple[Wav2Vec2BertForCTC, list[dict]]:
    """Return `base` with a new head for the characters of `rows`, and the rows with their labels. Id 0 is the blank."""
    ids = {character: index for index, character in enumerate(sorted({*"".join(row["text"] for row in rows)}), 1)}
    model = Wav2Vec2BertForCTC.from_pretrained(
        base, vocab_size=1 + len(ids), pad_token_id=0, layerdrop=0.0, ctc_loss_reduction="mean", dtype=torch.float32
    )
    return model, [row | {"labels": [ids[character] for character in row["text"]]} for row in rows]
