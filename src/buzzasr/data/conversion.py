"""The `data convert` command as a function."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from buzzasr.corpus.options import list_patterns
from buzzasr.corpus.readers import annotated
from buzzasr.corpus.splitting import probe_duration
from buzzasr.corpus.transcript_files import RecordingTranscript, read_transcripts
from buzzasr.errors import BuzzError
from buzzasr.inference.output_files import OutputFiles
from buzzasr.inference.sources import Source
from buzzasr.transcripts.index import RecordingLink
from buzzasr.transcripts.media_search import MediaSearch
from buzzasr.transcripts.types import Transcript, Transcription
from buzzasr.transcripts.writers import STANDARD_INPUT, SUFFIXES, list_output_formats
from buzzasr.utils.io import StrPath, list_visible_files, to_paths
from buzzasr.utils.logging import log, track_progress
from buzzasr.utils.outputs import check_output_file

_LISTED_SUFFIXES = (*annotated.SUFFIXES, ".tsv", ".jsonl")


def convert(
    files: StrPath | Iterable[StrPath],
    *,
    format: str | Iterable[str] = "jsonl",
    out: StrPath | None = None,
    tier: str | Sequence[str] = (),
    confirm: bool = False,
    overwrite: bool = False,
) -> list[Transcription]:
    """Return the transcript of each recording in `files`, which are timed transcripts or directories of them.

    With `out`, each is written to that directory in each `format`, and `overwrite` replaces existing files. `tier` has
    patterns for the tiers to read. Unchecked machine text stays unchecked, unless `confirm` is true. No model is
    needed, and the recordings need not exist.
    """
    formats = list_output_formats(format)
    output_directory = Path(out) if out else None
    if output_directory and output_directory.exists() and not output_directory.is_dir():
        raise BuzzError(f"{out} is not a directory. Give another --out.")
    inputs = _list_inputs(to_paths(files), output_directory, formats)
    search = MediaSearch()
    results = []
    names = []
    for path, relative_path in track_progress(inputs.items(), "Reading transcripts", len(inputs)):
        for transcript in read_transcripts(path, list_patterns(tier), search):
            results.append(_build_result(transcript, confirm))
            names.append(relative_path.with_name(transcript.name + path.suffix))
    segments = [segment for result in results for segment in result.segments]
    if unchecked_count := len([segment for segment in segments if not segment.is_checked]):
        log.info("%d of %d segments are machine text that nobody has checked.", unchecked_count, len(segments))
    if not output_directory:
        return results
    plans = _plan_outputs(results, names, output_directory, formats, overwrite)
    input_paths = {path.resolve() for path in inputs}
    for path in (path for plan in plans for path in plan.paths.values()):
        check_output_file(path, overwrite, input_paths & {path.resolve()})
    return [
        plan.write_result(result) for plan, result in track_progress(list(zip(plans, results, strict=True)), "Writing")
    ]


def _list_inputs(paths: Sequence[Path], output_directory: Path | None, formats: Sequence[str]) -> dict[Path, Path]:
    """Return each input file with its path relative to the directory that was given."""
    output_suffixes = [SUFFIXES[format].lower() for format in formats]

    def is_input(path: Path, relative_path: Path) -> bool:
        suffix = path.suffix.lower()
        is_in_output = output_directory and path.resolve() == (output_directory / relative_path).resolve()
        return suffix in _LISTED_SUFFIXES and not (is_in_output and suffix in output_suffixes)

    inputs = {}
    for path in paths:
        if not path.is_dir():
            inputs[path] = Path(path.name)
            continue
        files = sorted(map(Path, list_visible_files(path)))
        listed = {file: file.relative_to(path) for file in files if is_input(file, file.relative_to(path))}
        if not listed:
            raise BuzzError(f"{path} has no transcript to convert ({' '.join(_LISTED_SUFFIXES)}). Name the files.")
        inputs |= listed
    if not inputs:
        raise BuzzError("files is empty. Give at least one transcript.")
    return inputs


def _build_result(transcript: RecordingTranscript, confirm: bool) -> Transcription:
    segments = [replace(segment, is_checked=True) if confirm else segment for segment in transcript.segments]
    audio_seconds = probe_duration(transcript.audio) if transcript.audio else None
    return Transcription(
        str(transcript.audio or STANDARD_INPUT),
        Transcript.from_segments(segments).text,
        segments,
        duration=max([round(audio_seconds or 0, 3), *(segment.end for segment in segments)]),
    )


def _plan_outputs(
    results: Sequence[Transcription], names: Sequence[Path], directory: Path, formats: Sequence[str], overwrite: bool
) -> list[OutputFiles]:
    """Name each output after its input. Inputs whose names differ only in their suffix keep it."""
    stem_counts = Counter(str(name.with_suffix("")).casefold() for name in names)
    used_stems: set[str] = set()
    plans = []
    for result, name in zip(results, names, strict=True):
        stem = name.with_suffix("") if stem_counts[str(name.with_suffix("")).casefold()] == 1 else name
        if str(stem).casefold() in used_stems:
            raise BuzzError(f"Two transcripts are named {name}. Convert them to different directories.")
        used_stems.add(str(stem).casefold())
        link = None if result.file == STANDARD_INPUT else RecordingLink(Path(result.file))
        plan = OutputFiles(Source(result.file, name, link=link), directory, overwrite)
        plan.paths = {format: directory / f"{stem}{SUFFIXES[format]}" for format in formats}
        plan.pending_formats = list(formats)
        plans.append(plan)
    return plans
