from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from buzzasr.corpus.splitting import create_held_out_split
from buzzasr.corpus.types import Utterance

PAIRS = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 80)), min_size=2, max_size=120)


def create_utterances(pairs):
    """`pairs` are (speaker, sentence) numbers. Speaker 0 is unknown."""
    utterances = []
    for index, (speaker, sentence) in enumerate(pairs):
        name = f"s{speaker}" if speaker else None
        utterances.append(Utterance(Path(f"{index}.wav"), f"sentence {sentence}", "eng", "c", str(index), speaker=name))
    return utterances


@given(PAIRS)
def test_the_rows_are_partitioned_and_neither_split_is_empty(pairs):
    utterances = create_utterances(pairs)
    split = create_held_out_split(utterances)
    assert split.train
    assert split.held_out
    assert sorted(split.train + split.held_out + split.dropped, key=lambda row: int(row.origin)) == utterances


@given(PAIRS)
def test_the_splits_are_disjoint_as_reported(pairs):
    split = create_held_out_split(create_utterances(pairs))
    if "speakers" in split.disjoint_in:
        assert {row.speaker for row in split.train}.isdisjoint(row.speaker for row in split.held_out)
    if "sentences" in split.disjoint_in:
        assert {row.text for row in split.train}.isdisjoint(row.text for row in split.held_out)


def test_a_sentence_that_all_speakers_share_is_dropped_from_the_held_out_split():
    pairs = [(speaker, speaker * 100 + index if index else 0) for speaker in range(1, 11) for index in range(30)]
    split = create_held_out_split(create_utterances(pairs))
    assert split.disjoint_in == ("speakers", "sentences")
    assert len(split.held_out) == 29
    assert len(split.dropped) == 1


def test_two_speakers_give_a_split_by_sentence():
    split = create_held_out_split(create_utterances((speaker, index) for speaker in (1, 2) for index in range(50)))
    assert split.disjoint_in == ("sentences",)
    assert len(split.held_out) == 10
