"""The `latency` command as a function, by the protocol of the paper's appendix H."""

import random
import time
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Unpack

from buzzasr.audio import WINDOW_SAMPLES, Samples
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.types import Clip, Utterance
from buzzasr.corpus.validation import iterate_usable_clips
from buzzasr.decoding.types import DecodingOptions
from buzzasr.errors import BuzzError
from buzzasr.inference.backend import load_backend
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import resolve_language_code, select_language_token
from buzzasr.text.scripts import get_script_group
from buzzasr.utils.hub import get_model_name
from buzzasr.utils.io import StrPath, to_list

_WARM_UP_CALL_COUNT = 3
_GREEDY_DECODING = DecodingOptions(max_tokens=256)


@dataclass(frozen=True)
class Timing:
    """The medians over the utterances of one language, for one model."""

    model: str
    language: str
    script: str
    utterances: int
    milliseconds: float
    tokens_per_second: float
    tokens: float


@dataclass(frozen=True)
class Latency:
    device: str
    timings: list[Timing]


def latency(
    model: StrPath | Iterable[StrPath],
    corpus: StrPath | Iterable[StrPath],
    *,
    language: str | None = None,
    utterances: int = 50,
    device: str = "auto",
    precision: str = "auto",
    **read_options: Unpack[ReadOptions],
) -> Latency:
    """Time the greedy decoding of each model, with batch size 1, on the same test `utterances` of each source."""
    timings = []
    clips: list[Clip] = []
    device_name = ""
    for model_path in to_list(model):
        driver = DecodingDriver(load_backend(model_path, device, precision), _GREEDY_DECODING)
        device_name = driver.info.device_name
        if not clips:
            language_code = resolve_language_code(driver, language, model_path)
            test_split = load_corpus(corpus, language_code, read_options, ["test"]).splits["test"]
            clips = _sample_clips(test_split, utterances)
        for code in dict.fromkeys(utterance.language for utterance, _ in clips):
            language_clips = [(utterance, samples) for utterance, samples in clips if utterance.language == code]
            timings.append(_measure_language(driver, get_model_name(model_path), code, language_clips))
    return Latency(device_name, timings)


def _sample_clips(utterances: list[Utterance], count_per_source: int) -> list[Clip]:
    shuffled = random.Random(0).sample(utterances, len(utterances))
    sample = []
    for source in dict.fromkeys(utterance.source for utterance in utterances):
        sample += [utterance for utterance in shuffled if utterance.source == source][:count_per_source]
    usable_clips = iterate_usable_clips(sample, [], "Reading")
    clips = [(utterance, samples) for utterance, samples in usable_clips if len(samples) <= WINDOW_SAMPLES]
    if not clips:
        raise BuzzError(
            "The corpus has no usable test utterance of up to 30 s. `buzzasr data prepare` makes a test split."
        )
    return clips


def _measure_language(driver: DecodingDriver, model_name: str, language: str, clips: list[Clip]) -> Timing:
    waveforms = [samples for _, samples in clips]
    language_token = select_language_token(driver, language, waveforms)
    for _ in range(_WARM_UP_CALL_COUNT):
        _time_decoding(driver, waveforms[0], language_token)
    measurements = [_time_decoding(driver, samples, language_token) for samples in waveforms]
    return Timing(
        model=model_name,
        language=language,
        script=get_script_group(utterance.text for utterance, _ in clips),
        utterances=len(clips),
        milliseconds=median(1000 * seconds for seconds, _ in measurements),
        tokens_per_second=median(step_count / seconds for seconds, step_count in measurements),
        tokens=median(step_count for _, step_count in measurements),
    )


def _time_decoding(driver: DecodingDriver, samples: Samples, language_token: str) -> tuple[float, int]:
    """Return the elapsed seconds and the decoder's step count. Reading the hypothesis synchronises the device."""
    start_time = time.perf_counter()
    [hypothesis] = driver.generate_hypotheses([samples], [language_token])
    return time.perf_counter() - start_time, hypothesis.step_count
