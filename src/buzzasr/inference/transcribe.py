"""The `transcribe` command as a function."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.inference.output_files import OutputFiles, plan_outputs
from buzzasr.inference.recognizer import load
from buzzasr.inference.sources import AudioInput, find_sources
from buzzasr.text.languages import resolve_language
from buzzasr.transcripts.types import Transcription
from buzzasr.transcripts.writers import list_output_formats
from buzzasr.utils.io import StrPath
from buzzasr.utils.logging import create_progress_bar, log


def transcribe(
    model: StrPath,
    audio: AudioInput | Iterable[AudioInput],
    *,
    language: str | None = None,
    hotwords: StrPath | Iterable[str] | None = None,
    text: StrPath | Iterable[StrPath] = (),
    decoding: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    format: str | Iterable[str] = "jsonl",
    out: StrPath | None = None,
    overwrite: bool = False,
    tier: str | Iterable[str] | None = None,
    split_channels: bool = False,
    sample_rate: int | None = None,
    on_result: Callable[[Transcription], None] | None = None,
) -> list[Transcription]:
    """Return one result for each input, in order. An unreadable input has `error` set, and does not stop the others.

    `audio` is a path, the bytes of an audio file, a binary file object, an array of samples at `sample_rate` (16 kHz by
    default), or several of these. With `out`, each result is written to that directory in each `format`, and an input
    whose files exist is `skipped` unless `overwrite` is true. The format `txt` alone skips word timestamps.
    `tier` has patterns for the tiers to transcribe in ELAN documents. `on_result` gets each result when it is ready.
    `split_channels` transcribes each channel that has its own speaker separately, and sets each segment's `speaker`.
    Each call loads the model; `load` keeps it in memory, and describes `hotwords` and `text`.
    """
    formats = list_output_formats(format)
    if language:
        resolve_language(language)
    if tier and split_channels:
        raise BuzzError("--tier and --split-channels both assign the speakers. Give only one of them.")
    sources = find_sources(audio, _list_distinct(tier), sample_rate)
    plans: Sequence[OutputFiles | None] = [None] * len(sources)
    if out:
        plans = plan_outputs(sources, Path(out), formats, overwrite)
    pending_sources = [source for source, plan in zip(sources, plans, strict=True) if _is_pending(plan)]

    def generate_results() -> Generator[Transcription]:
        """The model loads at the first result, so not at all if every output exists."""
        with (
            load(
                model,
                language=language,
                hotwords=hotwords,
                text=text,
                decoding=decoding,
                device=device,
                precision=precision,
            ) as recognizer,
            create_progress_bar() as progress_bar,
        ):
            task = progress_bar.add_task("Transcribing", total=len(pending_sources))
            transcriptions = recognizer.transcribe_sources(
                pending_sources,
                word_timestamps=split_channels or formats != ["txt"],
                split_channels=split_channels,
                on_progress=lambda completed: progress_bar.update(task, completed=completed),
            )
            with closing(transcriptions):
                for transcription in transcriptions:
                    if split_channels and any(not segment.speaker for segment in transcription.segments):
                        log.info("%s has no channel for each speaker, so its mix is used.", transcription.file)
                    for warning in transcription.warnings:
                        log.warning("%s", warning)
                    yield transcription

    results = []
    with closing(generate_results()) as new_results:
        for plan in plans:
            result = _complete_outputs(plan, new_results) if plan else next(new_results)
            if on_result:
                on_result(result)
            results.append(result)
    if skipped_count := [result.skipped for result in results].count(True):
        message = "Skipped %d of %d inputs, whose transcripts exist in %s. Give --overwrite to replace them."
        log.info(message, skipped_count, len(results), out)
    return results


def _list_distinct(values: str | Iterable[str] | None) -> list[str]:
    return list(dict.fromkeys([values] if values and isinstance(values, str) else values or []))


def _is_pending(plan: OutputFiles | None) -> bool:
    return not plan or (bool(plan.pending_formats) and not plan.error)


def _complete_outputs(plan: OutputFiles, new_results: Iterator[Transcription]) -> Transcription:
    plan.repair_outputs()
    if plan.error:
        return Transcription(plan.source.file, "", [], plan.error)
    result = next(new_results) if plan.pending_formats else Transcription(plan.source.file, "", [])
    return result if result.error else plan.write_result(result)
