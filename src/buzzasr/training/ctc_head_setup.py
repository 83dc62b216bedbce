"""Initialise the CTC head for training, optionally with weight rows that similar characters share."""

import re
from collections import Counter
from collections.abc import Container, Sequence

import torch
from anyascii import anyascii
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from buzzasr.decoding.types import BLANK
from buzzasr.models.base import AsrModel, CtcHead

_ONSET_AND_RIME = re.compile("([^aeiou]*)(.*)")
_FEATURES_PER_CHARACTER = 4
_INITIAL_BLANK_PROBABILITY = 0.75


@torch.no_grad()
def create_ctc_head(base_model: AsrModel, alphabet: str, transcripts: Sequence[str], share_rows: bool) -> CtcHead:
    """Return a head for the characters of the base's head and `alphabet`, on the device of `base_model`.

    The base's characters keep their weights, and new ones start at their unigram probability in `transcripts`.
    With `share_rows`, characters with similar romanisations share parameters.
    """
    base_head = base_model.ctc_head
    width = base_model.encoder.width
    characters = "".join(dict.fromkeys((base_head.characters if base_head else "") + alphabet))
    character_counts = Counter(" ".join(transcripts))
    smoothed_counts = torch.tensor([character_counts[character] + 1.0 for character in characters])
    probabilities = smoothed_counts / smoothed_counts.sum() * (1 - _INITIAL_BLANK_PROBABILITY)
    head = CtcHead(characters, width)
    head.linear.weight.zero_()
    head.linear.bias[BLANK] = 0
    head.linear.bias[BLANK + 1 :] = (probabilities / _INITIAL_BLANK_PROBABILITY).log()
    if base_head:
        base_row_count = len(base_head.linear.bias)
        head.linear.weight[:base_row_count] = base_head.linear.weight.cpu()
        head.linear.bias[:base_row_count] = base_head.linear.bias.cpu()
    if share_rows:
        parametrize.register_parametrization(head.linear, "weight", _SharedRows(characters, character_counts, width))
    return head.to(base_model.device)


@torch.no_grad()
def merge_shared_rows(head: CtcHead) -> CtcHead:
    """Return an equivalent head with a plain weight matrix."""
    merged_head = CtcHead(head.characters, head.linear.in_features).to(head.linear.bias.device)
    merged_head.linear.weight.copy_(head.linear.weight)
    merged_head.linear.bias.copy_(head.linear.bias)
    return merged_head


class _SharedRows(nn.Module):
    """A parametrization of the head's weight: each character's row plus the rows of its phonetic features."""

    feature_indices: Tensor
    is_transcribed: Tensor

    def __init__(self, characters: str, transcribed_characters: Container[str], width: int) -> None:
        super().__init__()
        # Index 0 is padding, for the blank and for characters without features.
        padding = [0] * _FEATURES_PER_CHARACTER
        feature_to_index: dict[str, int] = {}
        feature_indices = [padding]
        for character in characters:
            features = _get_phonetic_features(character)
            indices = [feature_to_index.setdefault(feature, len(feature_to_index) + 1) for feature in features]
            feature_indices.append(indices or padding)
        is_transcribed = [True, *(character in transcribed_characters for character in characters)]
        self.register_buffer("feature_indices", torch.tensor(feature_indices), persistent=False)
        self.register_buffer("is_transcribed", torch.tensor(is_transcribed), persistent=False)
        # Checkpoints store this parameter by name.
        self.rows = nn.Parameter(torch.zeros(len(feature_to_index) + 1, width))

    def forward(self, weight: Tensor) -> Tensor:
        """`weight` and the result are (1 + characters) x width."""
        shared_weight = F.embedding(self.feature_indices, self.rows, padding_idx=0).sum(dim=1)
        # A character that is never a target would get only gradients that lower its logit.
        return torch.where(self.is_transcribed[:, None], weight, weight.detach()) + shared_weight


def _get_phonetic_features(character: str) -> list[str]:
    """Return features of a letter's romanisation: ለ and ሉ share an onset, ለ and መ a rime, and 马 and 妈 both."""
    romanization = anyascii(character).lower()
    match = _ONSET_AND_RIME.fullmatch(romanization)
    if not character.isalpha() or not romanization or not match:
        return []
    return [f"letter {character.lower()}", f"syllable {romanization}", f"onset {match[1]}", f"rime {match[2]}"]
