"""Calibrate a model's word confidences on dev as training does, and measure them on another split."""

from itertools import batched
from statistics import fmean

import numpy as np
from encoded_split import Split, create_parser, load_caching_driver

from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.confidence import mark_correct_words
from buzzasr.inference.encoded_batch import EncodedBatch, calibrate_confidences
from buzzasr.metrics.error_rates import count_errors
from buzzasr.text.normalization import TextNormalizer

BIN_COUNT = 10
QUEUE_SHARE = 0.2
CLIPS_PER_BATCH = 32


def compute_calibration_error(confidences: list[float], is_correct: list[bool]) -> float:
    """Return the expected calibration error over bins of equal width."""
    bins = (np.array(confidences) * BIN_COUNT).astype(int).clip(max=BIN_COUNT - 1)
    return np.abs(np.bincount(bins, np.subtract(confidences, is_correct))).sum() / len(bins)


def compute_queue_share(sort_keys: list[float], durations: np.ndarray, errors: np.ndarray) -> float:
    """Return the share of `errors` in the first `QUEUE_SHARE` of the audio, by ascending `sort_keys`."""
    order = np.argsort(sort_keys)
    return np.interp(QUEUE_SHARE * durations.sum(), durations[order].cumsum(), errors[order].cumsum()) / errors.sum()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--ignore-spaces", action="store_true")
    parser.add_argument("--dev-clips", type=int, help="the default is all")
    args = parser.parse_args()
    driver = load_caching_driver(args.model, args.decoding)
    backend = driver.backend
    normalizer = TextNormalizer(args.corpus.language, args.ignore_spaces)
    dev = Split.load(args.corpus, "dev")
    dev = Split(dev.clips[: args.dev_clips], dev.references[: args.dev_clips])
    calibration = calibrate_confidences(
        backend,
        dev.clips,
        backend.encode(dev.clips),
        dev.decode_texts(driver),
        lambda index, words: mark_correct_words(dev.references[index], words, normalizer),
    )

    split = Split.load(args.corpus, args.split)
    texts = split.decode_texts(driver)
    chunks = [AudioChunk(0, clip) for clip in split.clips]
    tokens = [driver.info.language_tokens[driver.language]] * len(chunks)
    batch = EncodedBatch(backend, backend.encode(split.clips), tokens)
    durations = np.array([len(clip) for clip in split.clips])
    counts = [count_errors(*pair, normalizer) for pair in zip(split.references, texts, strict=True)]
    errors = np.array([row.character_errors for row in counts])
    print(f"| Confidence | Calibration error | Character errors in the first {QUEUE_SHARE:.0%} |\n|---|---|---|")
    for name, weights in (("Uncalibrated", None), ("Calibrated", calibration)):
        backend.ctc.weights = backend.ctc.weights.model_copy(update={"confidence": weights})
        confidences = []
        is_correct = []
        segment_confidences = [0.0] * len(texts)
        for indices in batched((index for index, text in enumerate(texts) if text), CLIPS_PER_BATCH, strict=False):
            for index, words in batch.align_words(chunks, {index: texts[index] for index in indices}, True).items():
                confidences += [word.confidence for word in words]
                is_correct += mark_correct_words(split.references[index], [word.text for word in words], normalizer)
                segment_confidences[index] = fmean(word.confidence for word in words)
        share = compute_queue_share(segment_confidences, durations, errors)
        print(f"| {name} | {compute_calibration_error(confidences, is_correct):.3f} | {share:.0%} |")
    print(f"| The best possible order | | {compute_queue_share(-errors / durations, durations, errors):.0%} |")


if __name__ == "__main__":
    main()
