import pytest
import torch

from buzzasr.models.serialization import load_bundle
from buzzasr.training.ctc_head_setup import create_ctc_head, merge_shared_rows

ENCODER_STATES = torch.ones(1, 32)


@pytest.fixture
def head(random_model_directory):
    """A head with shared rows, after one step towards ሉ. The transcripts lack ሙ and 7."""
    head = create_ctc_head(load_bundle(random_model_directory).model, " ለሉመሙ7", ["ለሉመ"], share_rows=True)
    loss = -head(ENCODER_STATES)[0, head.character_to_index["ሉ"]]
    loss.backward()
    torch.optim.SGD(head.parameters(), 0.1).step()
    return head


def test_an_unseen_syllable_learns_from_its_consonant_and_vowel(head):
    assert head.linear.weight[head.character_to_index["ሙ"]].sum() > 0


def test_an_unseen_character_without_phonetic_features_is_not_trained(head):
    assert head.linear.weight[head.character_to_index["7"]].sum() == 0


def test_merging_shared_rows_preserves_the_output(head):
    torch.testing.assert_close(merge_shared_rows(head)(ENCODER_STATES), head(ENCODER_STATES))
