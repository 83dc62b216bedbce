"""The media links of an ELAN document, and which of them a tier annotates."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import regex

from buzzasr.errors import BuzzError
from buzzasr.text.normalization import fold_name
from buzzasr.transcripts.media_search import MediaSearch, MissingRecordingError, parse_link
from buzzasr.utils.logging import log

_LOCAL_URL_PREFIX = regex.compile(r"^file:(?://(?:localhost)?(?=/))?(?:/+(?=[a-z]:))?", regex.I)
_NAME_TOKEN = regex.compile(r"\p{Lu}?[\p{Ll}\p{Lo}\p{Lm}\p{M}]+|\p{Lu}+(?!\p{Ll})|\p{N}+")


@dataclass(frozen=True)
class MediaLink:
    """A MEDIA_DESCRIPTOR."""

    url: str
    relative_url: str
    is_audio: bool
    origin: float
    """TIME_ORIGIN in seconds: the time in this file at which the document's timeline starts."""

    @property
    def file_name(self) -> str:
        return parse_link(unquote(self.url or self.relative_url)).name

    @property
    def stem(self) -> str:
        return os.path.splitext(self.file_name)[0]

    def find_file(self, document: Path, search: MediaSearch, links: Sequence[MediaLink]) -> Path | None:
        """Return the linked file, or a copy in another format that is none of the document's other `links`."""
        # Some versions of ELAN percent-encode a link, and others do not.
        paths = [
            _LOCAL_URL_PREFIX.sub("", spelling).replace("\\", "/")
            for url in (self.relative_url, self.url)
            for spelling in (url, unquote(url))
            if url
        ]
        for path in paths:
            # Opening //server/share would send the user's credentials to a host that the document chose.
            if not path.startswith("//") and os.path.isfile(document.parent / path):
                return document.parent / path
        for path in dict.fromkeys(paths):
            if not (file := search.find_linked(document, path)):
                continue
            if fold_name(file.name) == fold_name(parse_link(path).name):
                return file
            # TIME_ORIGIN belongs to one file: a copy in another format may have been cut differently.
            if not self.origin and all(fold_name(file.name) != fold_name(link.file_name) for link in links):
                return file
        return None


def select_links(
    document: Path, links: Sequence[MediaLink], speaker: str | None, speakers: set[str]
) -> list[MediaLink]:
    """Return the links that can hold the speech of `speaker`, best first. `speakers` are those of all tiers.

    ELAN plays the first link, and ties no tier to a file. So speakers are matched to recordings by file name.
    """
    links = sorted(links, key=lambda link: not link.is_audio)
    recordings = [link for link in links if link.is_audio == links[0].is_audio]
    stems = list(dict.fromkeys(link.stem for link in recordings))
    if len(stems) < 2:
        return links
    if len(speakers) < 2:
        speaker_stems = find_speaker_stems(speaker, stems) if speaker else []
        if not speaker_stems and links[0].is_audio:
            log.warning("%s links several recordings. Using the first that exists, as ELAN does.", document)
        return [link for link in links if link.stem in speaker_stems] or links
    stems_by_speaker = {name: find_speaker_stems(name, stems) for name in speakers}
    speaker_stems = stems_by_speaker.get(speaker or "", [])
    if speaker_stems:
        return [link for link in links if link.stem in speaker_stems]
    if not links[0].is_audio:
        # Several videos are camera angles of one scene.
        return links
    shared_stems = set(stems).difference(*stems_by_speaker.values())
    if len(shared_stems) == 1:
        return [link for link in links if link.stem in shared_stems]
    file_names = ", ".join(link.file_name for link in recordings)
    remedy = "Give --tier, and put" if speaker is None else "Put"
    raise BuzzError(
        f"{document} links several recordings ({file_names}) and has several speakers ({', '.join(sorted(speakers))}), "
        f"so it is unclear which recording to use. {remedy} each tier's participant in the name of its recording, "
        "or unlink all recordings but one in ELAN."
    )


def locate_media(
    document: Path, links: Sequence[MediaLink], search: MediaSearch, is_exclusive: bool
) -> tuple[Path, float]:
    """Return the first of `links` that exists, and its origin. Unless `is_exclusive`, fall back on the same stem."""
    for link in links:
        if file := link.find_file(document, search, links):
            return file, link.origin
    if not links:
        if same_stem_file := search.find_by_stem(document):
            return same_stem_file, 0.0
        raise MissingRecordingError(f"{document} links no recording. Link one in ELAN.", document.with_suffix(""))
    urls = ", ".join(link.url or link.relative_url for link in links)
    expected_path = document.parent / links[0].file_name
    if offset_link := next((link for link in links if link.origin), None):
        raise MissingRecordingError(
            f"The recording of {document} was not found ({urls}), and the TIME_ORIGIN of {offset_link.origin:g} s "
            f"holds only for {offset_link.file_name}. Put that file beside the document, or link another in ELAN.",
            expected_path,
        )
    if not is_exclusive and (same_stem_file := search.find_by_stem(document)):
        log.warning("%s links %s, which was not found. Using %s, by its name.", document, urls, same_stem_file)
        return same_stem_file, 0.0
    raise MissingRecordingError(
        f"The recording of {document} was not found ({urls}). Put it beside the document, or link it again in ELAN.",
        expected_path,
    )


def find_speaker_stems(speaker: str, stems: list[str]) -> list[str]:
    """Return the `stems` that contain `speaker` as whole tokens, unless all of them do."""
    speaker_tokens = _join_tokens(speaker)
    matches = [stem for stem in stems if speaker_tokens in _join_tokens(stem)]
    return matches if len(matches) < len(stems) else []


def _join_tokens(name: str) -> str:
    return f" {' '.join(map(fold_name, _NAME_TOKEN.findall(name)))} "
