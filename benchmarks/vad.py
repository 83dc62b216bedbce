"""The VAD's miss rate on speech, and its false alarm rate on synthetic non-speech.

    python benchmarks/vad.py CORPUS... [--split test] [--non-speech AUDIO...]

A CORPUS without that split, or any directory of recordings, is used whole.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sounds import NON_SPEECH, simulate_telephone, synthesize_non_speech

from buzzasr.audio import SAMPLE_RATE, convert_samples, is_media, read_audio
from buzzasr.audio.segmentation import get_max_chunk_samples, segment_audio
from buzzasr.utils.io import list_visible_files, read_json_lines

FRAME_SAMPLES = 320
# A frame of the clean clip counts as speech if it is within this range of the clip's loud frames.
SPEECH_RANGE_DB = 20
CLIPS_PER_CALL = 10


def read_clips(corpus, split, max_count):
    manifest = corpus / f"{split}.jsonl"
    if manifest.is_file():
        rows = read_json_lines(manifest)[:max_count]
        return [read_audio(corpus / row["audio_filepath"], row.get("offset", 0), row.get("duration")) for row in rows]
    return [read_audio(Path(path)) for path in sorted(filter(is_media, list_visible_files(corpus)))[:max_count]]


def compute_frame_energy(clip):
    return np.square(np.pad(clip, (0, -len(clip) % FRAME_SAMPLES))).reshape(-1, FRAME_SAMPLES).mean(axis=1)


def compute_speech_mask(clip):
    energy = compute_frame_energy(clip)
    is_speech = energy > np.quantile(energy, 0.95) * 10 ** (-SPEECH_RANGE_DB / 10)
    return is_speech.repeat(FRAME_SAMPLES)[: len(clip)]


def add_noise(clip, speech_mask, snr_db, rng, kind="noise"):
    noise = NON_SPEECH[kind](np.arange(len(clip)) / SAMPLE_RATE, rng)
    return (clip + noise / noise.std() * clip[speech_mask].std() * 10 ** (-snr_db / 20)).astype(np.float32)


def add_reverberation(clip, rng):
    """With a reverberation time of 0.7 s."""
    response = rng.normal(0, 0.05, SAMPLE_RATE // 2) * 10 ** (-3 * np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE / 0.7)
    response[0] = 1
    length = len(clip) + len(response)
    return np.fft.irfft(np.fft.rfft(clip, length) * np.fft.rfft(response, length))[: len(clip)].astype(np.float32)


def build_conditions(clip, rng):
    """Return the samples and the speech mask of `clip` in each condition."""
    mask = compute_speech_mask(clip)
    syllable_energy = np.convolve(compute_frame_energy(clip), np.ones(10), "same")
    onset = max(0, FRAME_SAMPLES * np.argmax(syllable_energy > 0.2 * syllable_energy.max()) - FRAME_SAMPLES)
    phrase = slice(onset, onset + round(rng.uniform(0.8, 2) * SAMPLE_RATE))
    word_samples = round(rng.uniform(0.25, 0.6) * SAMPLE_RATE)
    word_start = max(0, FRAME_SAMPLES * np.argmax(syllable_energy) - word_samples // 2)
    word = slice(word_start, word_start + word_samples)
    paused_word = np.pad(clip[word], SAMPLE_RATE)
    paused_mask = np.pad(mask[word], SAMPLE_RATE)
    sound = NON_SPEECH[rng.choice(["band", "ring tone", "DTMF"])](np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE, rng)
    shifted = convert_samples(clip[phrase], rng.choice([12_000, 22_000]))
    return {
        "clean": (clip, mask),
        "over music at 5 dB": (add_noise(clip, mask, 5, rng, rng.choice(["band", "chords"])), mask),
        "over hum at 0 dB": (add_noise(clip, mask, 0, rng, "hum"), mask),
        "reverberant": (add_reverberation(clip, rng), mask),
        "0.8-2 s, pitch and speed times 0.75 or 1.4": (shifted, compute_speech_mask(shifted)),
        "0.25-0.6 s": (clip[word], mask[word]),
        "telephone": (simulate_telephone(clip), mask),
        "telephone, noise at 10 dB": (simulate_telephone(add_noise(clip, mask, 10, rng)), mask),
        "telephone, 0.8-2 s, abrupt start": (simulate_telephone(clip[phrase]), mask[phrase]),
        "telephone, 0.25-0.6 s": (simulate_telephone(clip[word]), mask[word]),
        "telephone, 0.25-0.6 s between pauses": (
            simulate_telephone(add_noise(paused_word, paused_mask, 35, rng)),
            paused_mask,
        ),
        "the same, noise at 15 dB": (simulate_telephone(add_noise(paused_word, paused_mask, 15, rng)), paused_mask),
        "telephone, 0.8-2 s after a louder sound": (
            simulate_telephone(np.concatenate([2 * clip[mask].std() * sound / sound.std(), clip[phrase]])),
            np.pad(mask[phrase], (len(sound), 0)),
        ),
    }


def build_call(clips, rng):
    """Join clips with pauses of 0.3 to 4 s, as one side of a call. Returns the samples and the speech mask."""
    pauses = [(round(rng.uniform(0.3, 4) * SAMPLE_RATE), 0) for _ in clips]
    samples = np.concatenate([np.pad(clip, pause) for clip, pause in zip(clips, pauses, strict=True)])
    mask = np.concatenate([np.pad(compute_speech_mask(clip), pause) for clip, pause in zip(clips, pauses, strict=True)])
    return simulate_telephone(add_noise(samples, mask, 35, rng)), mask


def build_cases(clips):
    rng = np.random.default_rng(0)
    for clip in clips:
        yield from build_conditions(clip, rng).items()
    for start in range(0, len(clips), CLIPS_PER_CALL):
        yield "telephone, long call", build_call(clips[start : start + CLIPS_PER_CALL], rng)


def compute_kept_mask(samples):
    is_kept = np.zeros(len(samples), bool)
    for chunk in segment_audio([samples], get_max_chunk_samples(short_context=True)):
        is_kept[chunk.start : chunk.start + len(chunk.samples)] = True
    return is_kept


def report_speech(clips_by_corpus):
    counts = {}
    for corpus, clips in clips_by_corpus.items():
        for condition, (samples, mask) in build_cases(clips):
            is_kept = compute_kept_mask(samples)[: len(mask)]
            mask = mask[: len(is_kept)]
            row = (1, not is_kept.any(), mask.sum(), (mask & ~is_kept).sum())
            counts.setdefault(condition, {}).setdefault(corpus, []).append(row)
    print("Clips that are missed entirely, and the fraction of speech samples that is missed:\n")
    print(f"| Condition | {' | '.join(clips_by_corpus)} |")
    for condition, rows_by_corpus in counts.items():
        totals = [np.sum(rows, axis=0) for rows in rows_by_corpus.values()]
        cells = [
            f"{missed_clips}/{clip_count}, {missed_samples / speech_samples:.1%}"
            for clip_count, missed_clips, speech_samples, missed_samples in totals
        ]
        print(f"| {condition} | {' | '.join(cells)} |")


def report_non_speech(kind, sounds):
    masks = [compute_kept_mask(sound) for sound in sounds]
    print(f"| {kind} | {sum(mask.any() for mask in masks)}/{len(masks)} | {np.concatenate(masks).mean():.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--max-clips", type=int, default=200)
    parser.add_argument("--non-speech", nargs="*", type=Path, default=[], help="Recordings without speech.")
    arguments = parser.parse_args()
    clips = {corpus.name: read_clips(corpus, arguments.split, arguments.max_clips) for corpus in arguments.corpora}
    report_speech(clips)

    print("\n| Non-speech | Clips that pass | Audio that passes |")
    seeds = range(1000, 1060) if arguments.split == "test" else range(60)
    for kind in NON_SPEECH:
        report_non_speech(kind, (synthesize_non_speech(kind, seed) for seed in seeds))
    if arguments.non_speech:
        report_non_speech("recorded", map(read_audio, arguments.non_speech))

    call, _ = build_call(next(iter(clips.values()))[:50], np.random.default_rng(0))
    start_seconds = time.process_time()
    compute_kept_mask(call)
    print(f"\n{len(call) / SAMPLE_RATE / (time.process_time() - start_seconds):.0f} times real time on one core")


if __name__ == "__main__":
    main()
