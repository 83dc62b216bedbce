"""ELAN documents. They are edited as XML, so that a copy keeps everything in the original."""

import copy
import mimetypes
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import regex

from buzzasr.errors import BuzzError
from buzzasr.transcripts.elan_media import MediaLink, find_speaker_stems, locate_media, select_links
from buzzasr.transcripts.elan_tiers import add_tiers
from buzzasr.transcripts.media_search import MediaSearch, MissingRecordingError
from buzzasr.transcripts.types import Annotation, Segment

_SCHEMA = "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"
_MAX_TIER_DEPTH = 32


def read_xml(path: Path, program: str) -> Element:
    """Return the root element of a file that `program` saved."""
    try:
        return ElementTree.parse(path).getroot()
    except OSError as error:
        raise BuzzError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BuzzError(f"{path} is not valid XML ({error}). Save it again from {program}.") from error


class ElanDocument:
    def __init__(self, root: Element, path: Path) -> None:
        self._root = root
        self._path = path

    @classmethod
    def read(cls, path: Path) -> ElanDocument:
        root = read_xml(path, "ELAN")
        if root.tag != "ANNOTATION_DOCUMENT" or root.find("HEADER") is None or root.find("TIME_ORDER") is None:
            raise BuzzError(f"{path} is not an ELAN document. Save it again from ELAN.")
        return cls(root, path)

    @classmethod
    def create(cls, media: Path | None) -> ElanDocument:
        date = datetime.now().astimezone().isoformat(timespec="seconds")
        schema = {_SCHEMA: "http://www.mpi.nl/tools/elan/EAFv2.8.xsd"}
        root = Element("ANNOTATION_DOCUMENT", schema, AUTHOR="", DATE=date, FORMAT="2.8", VERSION="2.8")
        header = SubElement(root, "HEADER", TIME_UNITS="milliseconds")
        if media:
            mime_type = mimetypes.guess_type(media)[0] or "audio/*"
            SubElement(header, "MEDIA_DESCRIPTOR", MEDIA_URL=media.resolve().as_uri(), MIME_TYPE=mime_type)
        SubElement(root, "TIME_ORDER")
        return cls(root, media or Path())

    def find_media(
        self, tier: str | None = None, search: MediaSearch | None = None, selected_tiers: Sequence[str] = ()
    ) -> tuple[Path, float]:
        """Return the recording of `tier`, and the second in it at which the document's timeline starts.

        `selected_tiers` are all the tiers that hold speech. If there are several, each is treated as one speaker.
        """
        links = self._list_links()
        speakers = self._list_speakers()
        if len(selected_tiers) > 1:
            speakers = {name: name for name in selected_tiers} | speakers
        selected_links = select_links(self._path, links, speakers.get(tier or ""), set(speakers.values()))
        return locate_media(self._path, selected_links, search or MediaSearch(), len(selected_links) < len(links))

    def count_links(self) -> int:
        return len(self._list_links())

    def read_annotations(self) -> dict[str, list[Annotation]]:
        """Return the annotations of each tier. One that has no times has start and end 0.

        Annotations that subdivide a time interval without times of their own are joined, in ELAN's order.
        """
        times = {
            slot.get("TIME_SLOT_ID", ""): self._parse_milliseconds(value)
            for slot in self._root.iter("TIME_SLOT")
            # Some exporters write -1 for an unaligned slot.
            if (value := slot.get("TIME_VALUE")) and value != "-1"
        }
        positions = _compute_positions(self._root, times.keys())
        participants = self.list_participants()
        tiers = {}
        for tier in self._root.iter("TIER"):
            name = tier.get("TIER_ID", "")
            groups: dict[tuple[str, str], list[Element]] = {}
            for element in tier.iterfind("ANNOTATION/*"):
                groups.setdefault(positions[element].slots, []).append(element)
            annotations = []
            for (start_slot, end_slot), elements in groups.items():
                elements.sort(key=lambda element: positions[element].order)
                text = " ".join(element.findtext("ANNOTATION_VALUE") or "" for element in elements)
                is_aligned = start_slot in times and end_slot in times
                start, end = (times[start_slot], times[end_slot]) if is_aligned else (0.0, 0.0)
                annotations.append(Annotation(start, end, text, participants.get(name)))
            tiers[name] = annotations
        return tiers

    def read_intervals(self, tier: str) -> list[tuple[float, float]]:
        """Return the start and end of each annotation of `tier`, in chronological order."""
        if tier not in (tiers := self.read_annotations()):
            raise BuzzError(f"{self._path} has no tier {tier!r}. Give one of: {', '.join(tiers)}.")
        intervals = sorted((annotation.start, annotation.end) for annotation in tiers[tier])
        if not intervals or (0, 0) in intervals:
            raise BuzzError(
                f"Tier {tier!r} of {self._path} is empty, or has annotations with no times of their own. "
                "Give a tier that is aligned with the recording, such as its parent."
            )
        has_overlap = any(first > second for first, second in pairwise(chain(*intervals)))
        if has_overlap or any(start == end for start, end in intervals):
            raise BuzzError(f"Tier {tier!r} of {self._path} has intervals that overlap or have no length. Fix them.")
        return intervals

    def serialize_with_tiers(self, tiers: Mapping[str, Sequence[Segment]], output_directory: Path) -> str:
        """Return the XML of a copy with `tiers` added, for saving in `output_directory`. Used names get a suffix."""
        root = copy.deepcopy(self._root)
        self._update_relative_links(root, output_directory.resolve())
        add_tiers(root, tiers)
        ElementTree.indent(root, "    ")
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'

    def _update_relative_links(self, root: Element, output_directory: Path) -> None:
        """Make RELATIVE_MEDIA_URL, which ELAN uses if the files were moved, relative to `output_directory`."""
        search = MediaSearch()
        for link in root.iter("MEDIA_DESCRIPTOR"):
            try:
                media_path = self._parse_link(link).find_file(self._path, search, self._list_links())
            except MissingRecordingError:
                continue
            if media_path and media_path.resolve().drive == output_directory.drive:
                relative_path = Path(os.path.relpath(media_path.resolve(), output_directory))
                link.set("RELATIVE_MEDIA_URL", f"./{relative_path.as_posix()}")

    def list_participants(self) -> dict[str, str]:
        """Return the PARTICIPANT of each tier that has one, or whose ancestor has one."""
        tiers = {tier.get("TIER_ID", ""): tier for tier in self._root.iter("TIER")}
        participants = {}
        for name, tier in tiers.items():
            for _ in range(_MAX_TIER_DEPTH):
                if participant := tier.get("PARTICIPANT", "").strip():
                    participants[name] = participant
                    break
                tier = tiers.get(tier.get("PARENT_REF", ""), tier)
        return participants

    def _list_speakers(self) -> dict[str, str]:
        """Return the speaker of each annotated tier: its participant, or else the speaker in its name."""
        participants = self.list_participants()
        stems = [link.stem for link in self._list_links()]
        speakers = {}
        for tier in self._root.iterfind("TIER[ANNOTATION]"):
            name = tier.get("TIER_ID", "")
            # Linguists name tiers like tx@Ana. A tier may also have its speaker's name alone.
            names = [participants.get(name, ""), name.partition("@")[2]]
            matching_names = [speaker for speaker in [*names, name] if speaker and find_speaker_stems(speaker, stems)]
            if speaker := next(filter(None, [*matching_names, *names]), None):
                speakers[name] = speaker
        return speakers

    def _list_links(self) -> list[MediaLink]:
        return list(map(self._parse_link, self._root.iter("MEDIA_DESCRIPTOR")))

    def _parse_link(self, element: Element) -> MediaLink:
        return MediaLink(
            url=element.get("MEDIA_URL", ""),
            relative_url=element.get("RELATIVE_MEDIA_URL", ""),
            is_audio="audio" in element.get("MIME_TYPE", ""),
            origin=self._parse_milliseconds(element.get("TIME_ORIGIN") or "0"),
        )

    def _parse_milliseconds(self, value: str) -> float:
        if not regex.fullmatch(r"[0-9]{1,10}", value):
            raise BuzzError(f"{self._path} has the time {value!r}, not milliseconds from 0. Save it again from ELAN.")
        return int(value) / 1000


class _Position(NamedTuple):
    slots: tuple[str, str]
    """The IDs of the nearest time slots around the annotation that have a time."""
    order: tuple[int, ...]
    """The index of the annotation among its siblings, after those of its ancestors."""


def _compute_positions(root: Element, aligned_slots: Container[str]) -> dict[Element, _Position]:
    """Return the position of every annotation, regardless of XML order. `aligned_slots` have a TIME_VALUE."""
    aligned_positions: dict[Element, _Position] = {}
    sibling_indexes: dict[Element, int] = {}
    for tier in root.iter("TIER"):
        tier_elements = tier.findall("ANNOTATION/*")
        # In a time subdivision, neighbours share a slot, which may have no time.
        starting_at = {element.get("TIME_SLOT_REF1", ""): element for element in tier_elements}
        by_slot = {
            element: starting_at[slot]
            for element in tier_elements
            if (slot := element.get("TIME_SLOT_REF2")) and slot in starting_at and slot not in aligned_slots
        }
        for linked_list in _split_linked_lists(tier_elements, by_slot):
            slots = linked_list[0].get("TIME_SLOT_REF1", ""), linked_list[-1].get("TIME_SLOT_REF2", "")
            aligned_positions |= {element: _Position(slots, (index,)) for index, element in enumerate(linked_list)}
        # In a symbolic subdivision, PREVIOUS_ANNOTATION links the children of one parent.
        following = {element.get("PREVIOUS_ANNOTATION"): element for element in tier_elements}
        by_link = {
            element: following[key]
            for element in tier_elements
            if (key := element.get("ANNOTATION_ID")) and key in following
        }
        ordered_elements = chain.from_iterable(_split_linked_lists(tier_elements, by_link))
        sibling_indexes |= {element: index for index, element in enumerate(ordered_elements)}

    by_id = {element.get("ANNOTATION_ID"): element for element in sibling_indexes}
    positions = {}
    for element in sibling_indexes:
        ancestor = element
        order: tuple[int, ...] = ()
        while len(order) < _MAX_TIER_DEPTH and (parent := by_id.get(ancestor.get("ANNOTATION_REF", ""))) is not None:
            order = (sibling_indexes[ancestor], *order)
            ancestor = parent
        aligned_position = aligned_positions[ancestor]
        positions[element] = _Position(aligned_position.slots, aligned_position.order + order)
    return positions


def _split_linked_lists(elements: list[Element], successors: Mapping[Element, Element]) -> Iterator[list[Element]]:
    """Partition `elements` into linked lists. A cycle, which only a damaged file has, starts at its first element."""
    linked_elements = set(successors.values())
    visited: set[Element] = set()
    for head in sorted(elements, key=lambda element: element in linked_elements):
        linked_list = []
        element: Element | None = head
        while element is not None and element not in visited:
            visited.add(element)
            linked_list.append(element)
            element = successors.get(element)
        if linked_list:
            yield linked_list
