"""Make corpora portable: relocate audio paths from another machine, and strip this machine's paths from problems."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path

from ahocorasick_rs import AhoCorasick, MatchKind

from buzzasr.audio import is_media
from buzzasr.corpus.types import Problem, Utterance
from buzzasr.text.normalization import fold_name
from buzzasr.transcripts.media_search import MAX_SEARCHED_FILE_COUNT
from buzzasr.utils.io import list_visible_files


def relocate_files(paths: Iterable[Path], directories: Sequence[Path]) -> dict[Path, Path]:
    """Map each missing one of `paths` to the best-matching media file, in the first of `directories` with its name.

    An ambiguous match is omitted, so that a row never gets the audio of another.
    """
    paths = set(paths)
    missing_paths = {path for path in paths if not os.path.isfile(path)}
    if not missing_paths:
        return {}
    used_files = {os.path.abspath(path) for path in paths - missing_paths}
    # If a directory has some of its files, the others are not searched for elsewhere.
    valid_directories = {os.path.dirname(file) for file in used_files}
    scored_paths_by_file: dict[Path, list[tuple[int, Path]]] = defaultdict(list)
    for directory in directories:
        files_by_name = _index_media_files(directory) if missing_paths else {}
        matches = [
            (path, os.path.abspath(path.parent), files_by_name[name])
            for path in missing_paths
            if (name := fold_name(path.name)) in files_by_name
        ]
        valid_directories |= {parent for _, parent, files in matches if parent in map(os.path.dirname, files)}
        for path, parent, files in matches:
            missing_paths.remove(path)
            if parent in valid_directories:
                files = [file for file in files if os.path.dirname(file) == parent]
            if best_files := _select_best([(_score_match(path, file), file) for file in map(Path, files)]):
                scored_paths_by_file[best_files[0]].append((_score_match(path, best_files[0]), path))
    return {
        path: file
        for file, scored_paths in scored_paths_by_file.items()
        for path in _select_best(scored_paths)
        if str(file) not in used_files or _score_match(path, file) == len(file.parts)
    }


def _index_media_files(directory: Path) -> dict[str, list[str]]:
    """Return the media files under `directory` by their normalised name, with and without the suffix."""
    files_by_name = defaultdict(list)
    for file in filter(is_media, islice(list_visible_files(os.path.abspath(directory)), MAX_SEARCHED_FILE_COUNT)):
        name = fold_name(os.path.basename(file))
        files_by_name[name].append(file)
        files_by_name[os.path.splitext(name)[0]].append(file)
    return files_by_name


def _score_match(path: Path, file: Path) -> int:
    """Return the number of equal trailing components of two paths whose file names match."""
    pairs = zip(reversed(Path(os.path.abspath(path)).parent.parts), reversed(file.parent.parts), strict=False)
    equal_pairs = takewhile(lambda pair: fold_name(pair[0]) == fold_name(pair[1]), pairs)
    return 1 + len(list(equal_pairs))


def _select_best(scored_paths: list[tuple[int, Path]]) -> list[Path]:
    """Return the paths with the highest score if they normalise to one path, and otherwise none."""
    max_score = max((score for score, _ in scored_paths), default=0)
    best_paths = [path for score, path in scored_paths if score == max_score]
    return best_paths if len({fold_name(str(path)) for path in best_paths}) == 1 else []


def shorten_paths(problems: Sequence[Problem], splits: Iterable[Sequence[Utterance]]) -> list[Problem]:
    """Make each absolute path in `problems` relative: to the parent of its corpus, or else to its own directory."""
    if not problems or not (prefixes := _find_prefixes([utterance for split in splits for utterance in split])):
        return list(problems)
    patterns = [os.fsencode(prefix).decode(errors="replace") for prefix in prefixes]
    matcher = AhoCorasick(patterns, MatchKind.LeftmostLongest)

    def remove_prefixes(text: str) -> str:
        # A file name that is not UTF-8 holds surrogates, which the matcher rejects.
        text = os.fsencode(text).decode(errors="replace")
        for _, start, stop in reversed(matcher.find_matches_as_indexes(text)):
            if start == 0 or not text[start - 1].isalnum():
                text = text[:start] + text[stop:]
        return text

    return [
        replace(problem, origin=remove_prefixes(problem.origin), detail=remove_prefixes(problem.detail))
        for problem in problems
    ]


def _find_prefixes(utterances: Sequence[Utterance]) -> list[str]:
    # An origin starts with the path of a manifest, a table or a transcript.
    origin_directories = {os.path.dirname(utterance.origin) for utterance in utterances}
    audio_directories = {os.path.dirname(utterance.audio) for utterance in utterances}
    directories = {Path(name) for name in origin_directories | audio_directories if os.path.isabs(name)}
    outermost = {directory for directory in directories if directories.isdisjoint(directory.parents)}
    # The name of a home directory is the user's name.
    parents = {directory if directory == Path.home() else directory.parent for directory in outermost}
    return [f"{parent}{os.sep}" for parent in parents if parent != parent.parent]
