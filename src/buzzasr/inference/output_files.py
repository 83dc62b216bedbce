"""Name and write the files of `transcribe --out`, so that a repeated command writes only the missing files."""

import hashlib
import os
import stat
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from buzzasr.errors import BuzzError, OutputExistsError
from buzzasr.inference.sources import Source
from buzzasr.transcripts.index import IndexEntry, append_entry, find_checksums, make_relative_path, read_index
from buzzasr.transcripts.status import format_checksums
from buzzasr.transcripts.types import Transcription
from buzzasr.transcripts.writers import STANDARD_INPUT, SUFFIXES, render_file_status, render_transcription
from buzzasr.utils.io import PARTIAL_PREFIX, encode_text, remove_path
from buzzasr.utils.logging import log
from buzzasr.utils.outputs import check_output_file, stage_file


class OutputFiles:
    """The files of one source, by format."""

    def __init__(self, source: Source, output_directory: Path, overwrite: bool) -> None:
        self.source = source
        self.directory = output_directory / source.relative_path.parent
        self.paths: dict[str, Path] = {}
        self.pending_formats: list[str] = []
        self.error: str | None = None
        self._overwrite = overwrite
        self._path = Path(source.name)
        self._stat = self._path.stat() if source.content is None and os.path.isfile(self._path) else None
        self.indexed_path = make_relative_path(self._path, self.directory) if self._stat else None
        """The source as the index names it. None unless it is a regular file."""

    def assign_path(self, format: str, path: Path) -> None:
        self.paths[format] = path
        is_stream = self.source.content is not None or (not self._stat and os.path.exists(self._path))
        # A stream has no identity, so an existing file cannot be verified as its transcript.
        check_output_file(path, self._overwrite or not is_stream)
        entry = read_index(self.directory).get(path.name)
        if self._overwrite or not self._stat or not path.is_file():
            self.pending_formats.append(format)
        elif entry and not self._is_source_of(entry):
            self.error = (
                f"{self._path} has changed since {path} was written. "
                "Move or delete that transcript and repeat the command, or give --overwrite."
            )

    def belongs_to_another_source(self, path: Path) -> bool:
        entry = read_index(self.directory).get(path.name)
        return bool(entry and self._stat and not self._overwrite and path.is_file() and not self._is_source_of(entry))

    def repair_outputs(self) -> None:
        """Relink the kept files of a source that has moved, and remove the staging files of a killed command."""
        for format, path in self.paths.items():
            if format in self.pending_formats or self.error:
                continue
            remove_path(path.with_name(PARTIAL_PREFIX + path.name))
            entry = read_index(self.directory).get(path.name)
            if entry and not (self.directory / (entry.source or "")).is_file():
                append_entry(self.directory, self._create_entry(path, entry.sha256, entry.unchecked))

    def write_result(self, result: Transcription) -> Transcription:
        """Write the pending formats, and return `result` with its `outputs`."""
        warnings = []
        for format in self.pending_formats:
            path = self.paths[format]
            content = encode_text(render_transcription(result, format, self.directory))
            entry = self._create_entry(path, self._sha256, render_file_status(result, format))
            replaced_status = format_checksums(find_checksums(path)) if path.is_file() else ""
            try:
                with stage_file(path, self._overwrite) as staged_path:
                    staged_path.write_bytes(content)
                    # Write the index entry first, so that a crash leaves no transcript without one.
                    append_entry(self.directory, replace(entry, unchecked=f"{entry.unchecked} {replaced_status}"))
                if replaced_status:
                    append_entry(self.directory, entry)
            except OutputExistsError:
                warnings.append(f"{path} appeared while the command ran, and was kept. Give --overwrite to replace it.")
                log.warning("%s", warnings[-1])
        return replace(
            result,
            warnings=result.warnings + warnings,
            skipped=len(warnings) == len(self.pending_formats),
            outputs=list(map(str, self.paths.values())),
        )

    @cached_property
    def _sha256(self) -> str:
        """Empty unless the source is a regular file that has not changed since the command started."""
        if not self._stat or not self._path.is_file() or self._path.stat().st_mtime_ns != self._stat.st_mtime_ns:
            return ""
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _is_source_of(self, entry: IndexEntry) -> bool:
        if not self._stat or entry.size != self._stat.st_size:
            return False
        is_unmodified = entry.source == self.indexed_path and entry.mtime_ns == self._stat.st_mtime_ns
        return is_unmodified or entry.sha256 == self._sha256

    def _create_entry(self, path: Path, sha256: str, unchecked: str) -> IndexEntry:
        if not self._stat:
            return IndexEntry(path.name, unchecked=unchecked)
        link = self.source.link
        return IndexEntry(
            output=path.name,
            source=self.indexed_path,
            audio=make_relative_path(link.audio, self.directory) if link else None,
            offset=link.offset if link else 0.0,
            size=self._stat.st_size,
            mtime_ns=self._stat.st_mtime_ns,
            sha256=sha256,
            unchecked=unchecked,
        )


def record_printed_results(results: Sequence[Transcription], format: str) -> None:
    """If standard output is redirected to a file whose `format` cannot store a status, store it in the index."""
    if format not in ("txt", "srt") or not results or not (path := _find_standard_output(results[0])):
        return
    # The output may be appended to that of an earlier command.
    statuses = [format_checksums(find_checksums(path)), *(render_file_status(result, format) for result in results)]
    try:
        append_entry(path.parent, IndexEntry(path.name, unchecked=" ".join(statuses)))
    except OSError as error:
        log.warning("%s cannot be marked as machine text (%s). Give --out DIR.", path, error.strerror)


def _find_standard_output(result: Transcription) -> Path | None:
    """Only Linux reveals the path. Elsewhere, the file is found in the working directory or beside the recording."""
    with suppress(OSError, ValueError):
        output_stat = os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(output_stat.st_mode):
            directories = [Path(), Path(result.file).parent] if result.file != STANDARD_INPUT else [Path()]
            linked_path = Path(f"/dev/fd/{sys.stdout.fileno()}").resolve()
            paths = chain([linked_path], *(directory.iterdir() for directory in directories))
            files = (path for path in paths if path.parent != Path("/dev/fd") and path.is_file())
            return next((path for path in files if os.path.samestat(path.stat(), output_stat)), None)
    return None


def plan_outputs(
    sources: Sequence[Source], output_directory: Path, formats: Sequence[str], overwrite: bool
) -> list[OutputFiles]:
    """Assign each source a path for each format that is unique ignoring case, and stable across repeated commands."""
    if output_directory.exists() and not output_directory.is_dir():
        raise BuzzError(f"{output_directory} is not a directory. Give another --out.")
    plans = [OutputFiles(source, output_directory, overwrite) for source in sources]
    input_paths = {Path(source.name).resolve() for source in sources if source.content is None}
    for format in formats:
        for plan, path in zip(plans, _choose_paths(plans, SUFFIXES[format]), strict=True):
            if path.resolve() in input_paths:
                raise BuzzError(f"{path} is one of the inputs, which are never changed. Give another --out.")
            plan.assign_path(format, path)
    return plans


def _choose_paths(plans: list[OutputFiles], suffix: str) -> list[Path]:
    indexed_paths = _find_indexed_paths(plans, suffix)
    used_paths = {str(path).casefold() for path in indexed_paths if path}
    stem_counts = Counter(_get_casefolded_stem(plan.source) for plan in plans)
    paths = []
    for plan, path in zip(plans, indexed_paths, strict=True):
        candidates = _generate_candidates(plan, suffix, stem_counts[_get_casefolded_stem(plan.source)] == 1)
        while not path:
            candidate = next(candidates)
            if str(candidate).casefold() not in used_paths and not plan.belongs_to_another_source(candidate):
                path = candidate
        used_paths.add(str(path).casefold())
        paths.append(path)
    return paths


def _find_indexed_paths(plans: list[OutputFiles], suffix: str) -> list[Path | None]:
    """Return the output path that an earlier command assigned to each source, if any."""
    paths_by_source = defaultdict[tuple[Path, str | None], list[Path]](list)
    for directory in {plan.directory for plan in plans}:
        for entry in read_index(directory).values():
            if entry.source and entry.output.endswith(suffix) and entry.output == Path(entry.output).name:
                paths_by_source[directory, entry.source].append(directory / entry.output)
    queues = [paths_by_source[plan.directory, plan.indexed_path] for plan in plans]
    return [queue.pop(0) if queue else None for queue in queues]


def _generate_candidates(plan: OutputFiles, suffix: str, has_unique_stem: bool) -> Iterator[Path]:
    relative_path = plan.source.relative_path
    if has_unique_stem:
        yield plan.directory / f"{relative_path.stem}{suffix}"
    yield plan.directory / f"{relative_path.name}{suffix}"
    yield from (plan.directory / f"{relative_path.name}-{number}{suffix}" for number in count(2))


def _get_casefolded_stem(source: Source) -> str:
    return str(source.relative_path.with_suffix("")).casefold()
