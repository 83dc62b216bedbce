from collections import Counter
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from training.run_helpers import DATASET_STATISTICS

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.corpus.audio_store import StoredAudio
from buzzasr.tokenizer.whisper import MAX_TOKENS
from buzzasr.training.examples import IGNORE_INDEX, MAX_LABEL_TOKENS, Clip
from buzzasr.training.recipes import resolve_paper_recipe
from buzzasr.training.samplers import SpeechSampler, TextSampler

LANGUAGE_ID = 50300
FIRST_TOKEN_ID = 300
# For each clip: its sample count, token count and language id.
CLIP_SPECS = st.lists(
    st.tuples(
        st.integers(1600, WINDOW_SAMPLES),
        st.integers(1, MAX_LABEL_TOKENS),
        st.sampled_from([LANGUAGE_ID, LANGUAGE_ID + 1]),
    ),
    min_size=1,
    max_size=40,
)
SETTINGS = st.fixed_dictionaries(
    {"packed_share": st.sampled_from([0, 0.5, 1]), "seed": st.integers(0, 9), "prompt_share": st.just(0.7)}
)
VARIED_CLIP_SPECS = [(SAMPLE_RATE * (1 + index % 9), 3, LANGUAGE_ID) for index in range(40)]


def create_config(**settings):
    return resolve_paper_recipe("full", False, None, DATASET_STATISTICS, {}, settings)


def create_speech_sampler(tokenizer, clip_specs, **settings):
    """Clip number n consists of the token FIRST_TOKEN_ID + n."""
    clips = [
        Clip(StoredAudio(index, length, 1), [FIRST_TOKEN_ID + index] * token_count, language_id, "")
        for index, (length, token_count, language_id) in enumerate(clip_specs)
    ]
    return SpeechSampler(clips, tokenizer, create_config(**settings))


def sample_examples(tokenizer, clip_specs, **settings):
    batches = create_speech_sampler(tokenizer, clip_specs, **settings).sample_epoch(0)
    return [example for batch in batches for example in batch]


@pytest.fixture(scope="module")
def packed_examples(whisper_tokenizer):
    settings = {"packed_share": 1, "timestamp_share": 1, "non_speech_share": 0, "prompt_share": 0.5}
    return sample_examples(whisper_tokenizer, [(70_000, 3, LANGUAGE_ID)] * 60, **settings)


@pytest.fixture(scope="module")
def full_windows(packed_examples):
    return [example for example in packed_examples if example.length == WINDOW_SAMPLES]


@given(clip_specs=CLIP_SPECS, settings=SETTINGS)
def test_an_epoch_contains_each_complete_clip_once(whisper_tokenizer, clip_specs, settings):
    examples = sample_examples(whisper_tokenizer, clip_specs, **settings)
    expected_counts = {FIRST_TOKEN_ID + index: token_count for index, (_, token_count, _) in enumerate(clip_specs)}
    assert Counter(label for example in examples for label in example.labels if 300 <= label < 400) == expected_counts
    expected_seconds = sum(length for length, _, _ in clip_specs) / SAMPLE_RATE
    assert sum(example.speech_seconds for example in examples) == pytest.approx(expected_seconds)


@given(clip_specs=CLIP_SPECS, settings=SETTINGS)
def test_every_example_is_a_valid_whisper_window(whisper_tokenizer, clip_specs, settings):
    for example in sample_examples(whisper_tokenizer, clip_specs, **settings):
        assert len(example.inputs) == len(example.labels) <= MAX_TOKENS
        assert example.length <= WINDOW_SAMPLES
        assert example.inputs.count(whisper_tokenizer.start_id) == 1
        start = example.inputs.index(whisper_tokenizer.start_id)
        assert set(example.labels[:start]) <= {IGNORE_INDEX}
        assert example.labels[start + 3 :] == [*example.inputs[start + 4 :], whisper_tokenizer.end_id]
        assert all(example.labels[start] == segment.clip.language_id for segment in example.segments)
        assert all(first.end <= second.start for first, second in pairwise(example.segments))


def test_timestamps_are_the_segment_boundaries(whisper_tokenizer, full_windows):
    first_id = whisper_tokenizer.first_timestamp_id
    for example in full_windows:
        timestamps = [(label - first_id) * 0.02 for label in example.labels if label >= first_id]
        boundaries = [offset for segment in example.segments for offset in (segment.start, segment.end)]
        expected = [offset / SAMPLE_RATE for offset in boundaries if offset <= WINDOW_SAMPLES]
        assert timestamps == pytest.approx(expected, abs=0.011)


def test_short_windows_are_packed_too(packed_examples):
    assert 3 in {len(example.segments) for example in packed_examples if example.length < WINDOW_SAMPLES}


def test_some_full_windows_have_a_prompt(whisper_tokenizer, full_windows):
    first_tokens = {example.inputs[0] for example in full_windows}
    assert first_tokens == {whisper_tokenizer.start_id, whisper_tokenizer.previous_text_id}


def test_some_full_windows_end_in_a_truncated_clip(full_windows):
    assert {example.segments[-1].end > WINDOW_SAMPLES for example in full_windows} == {True, False}


def test_non_speech_has_the_no_speech_label_and_no_text(whisper_tokenizer):
    examples = sample_examples(whisper_tokenizer, [(32_000, 3, LANGUAGE_ID)] * 30, non_speech_share=0.5)
    non_speech_examples = [example for example in examples if not example.segments]
    assert non_speech_examples
    for example in non_speech_examples:
        assert example.labels[0] == whisper_tokenizer.no_speech_id
        assert min(set(example.labels) - {IGNORE_INDEX}) == whisper_tokenizer.end_id


@pytest.mark.parametrize("kind", ["speech", "text"])
@given(index=st.integers(0, 40))
def test_a_batch_depends_only_on_the_seed_and_its_index(whisper_tokenizer, kind, index):
    def create_sampler():
        if kind == "speech":
            return create_speech_sampler(whisper_tokenizer, VARIED_CLIP_SPECS)
        return TextSampler([(f"a{number}", LANGUAGE_ID) for number in range(40)], whisper_tokenizer, create_config())

    expected = next(islice(create_sampler().iterate_batches(), index, None))
    assert next(create_sampler().iterate_batches(index)) == expected


def test_different_seeds_give_different_epochs(whisper_tokenizer):
    first, second = (sample_examples(whisper_tokenizer, VARIED_CLIP_SPECS, seed=seed) for seed in (1, 2))
    assert first != second
