"""Add recognised tiers, with their child tiers, to the XML of an ELAN document."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from xml.etree.ElementTree import Element, SubElement

import regex

from buzzasr.transcripts.status import format_status
from buzzasr.transcripts.tiers import CHILD_KINDS, clip_words, name_child_tier
from buzzasr.transcripts.types import Segment, Word

_NOT_XML = regex.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")
_LAST_ID = "HEADER/PROPERTY[@NAME='lastUsedAnnotationId']"
_INCLUDED_IN = "Included_In"
_ASSOCIATION = "Symbolic_Association"
# The stereotype of each kind of tier. None is a top-level tier.
_STEREOTYPES = {"recognised": None, "words": _INCLUDED_IN, "confidence": _ASSOCIATION, "status": _ASSOCIATION}
_DESCRIPTIONS = {
    _INCLUDED_IN: "Time alignable annotations within the parent annotation's time interval, gaps are allowed",
    _ASSOCIATION: "1-1 association with a parent annotation",
}
# The first children of the root, in the order of the schema.
_ELEMENT_ORDER = ("TIME_ORDER", "TIER", "LINGUISTIC_TYPE", "LOCALE", "LANGUAGE", "CONSTRAINT")


def add_tiers(root: Element, tiers: Mapping[str, Sequence[Segment]]) -> None:
    """Add each of `tiers` to the document `root`, with its words, confidence and status. Used names get a suffix."""
    builder = _TierBuilder(root)
    for name, segments in tiers.items():
        builder.add_tier(name, segments)
    builder.finish_document()


def _generate_names(name: str) -> Iterable[str]:
    return chain([name], (f"{name}-{number}" for number in count(2)))


class _TierBuilder:
    def __init__(self, root: Element) -> None:
        self._root = root
        used_ids = {value for element in root.iter() for key, value in element.items() if key.endswith("_ID")}
        used_numbers = regex.findall(r"\d+", " ".join([*used_ids, root.findtext(_LAST_ID, "")]))
        self._id_numbers = count(1 + max(map(int, used_numbers), default=0))
        self._type_ids = {
            kind: next(name for name in _generate_names(kind) if name not in used_ids) for kind in _STEREOTYPES
        }
        self._slots: list[tuple[int, str]] = []

    def add_tier(self, requested_name: str, segments: Sequence[Segment]) -> None:
        used_names = {tier.get("TIER_ID") for tier in self._root.iter("TIER")}
        name = next(
            name
            for name in _generate_names(_NOT_XML.sub("", requested_name))
            if used_names.isdisjoint([name, *(name_child_tier(kind, name) for kind in CHILD_KINDS)])
        )
        speaker = next((segment.speaker for segment in segments if segment.speaker), None)
        shared = {"PARTICIPANT": _NOT_XML.sub("", speaker)} if speaker else {}
        text_tier = Element("TIER", shared, TIER_ID=name, LINGUISTIC_TYPE_REF=self._type_ids["recognised"])
        children = {
            kind: Element("TIER", shared, TIER_ID=name_child_tier(kind, name), PARENT_REF=name, LINGUISTIC_TYPE_REF=ref)
            for kind, ref in self._type_ids.items()
            if _STEREOTYPES[kind]
        }
        for segment in segments:
            start_slot = self._add_slot(segment.start)
            for word in clip_words(segment):
                self._add_aligned(children["words"], word, self._add_slot(word.start))
            parent_id = self._add_aligned(text_tier, segment, start_slot)
            confidence = "" if segment.confidence is None else str(segment.confidence)
            for kind, value in (("confidence", confidence), ("status", format_status(segment))):
                if value:
                    self._add_annotation(children[kind], "REF_ANNOTATION", value, ANNOTATION_REF=parent_id)
        for tier in (text_tier, *children.values()):
            self._insert_element(tier)

    def finish_document(self) -> None:
        time_order = next(self._root.iter("TIME_ORDER"))
        # The sort is stable, so a parent's slots enclose those of its words that have the same time.
        for milliseconds, slot_id in sorted(self._slots, key=lambda slot: slot[0]):
            SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=str(milliseconds))
        for kind, stereotype in _STEREOTYPES.items():
            attributes = {"CONSTRAINTS": stereotype} if stereotype else {}
            attributes["TIME_ALIGNABLE"] = "false" if stereotype == _ASSOCIATION else "true"
            self._insert_element(Element("LINGUISTIC_TYPE", attributes, LINGUISTIC_TYPE_ID=self._type_ids[kind]))
        for stereotype, description in _DESCRIPTIONS.items():
            if self._root.find(f"CONSTRAINT[@STEREOTYPE='{stereotype}']") is None:
                self._insert_element(Element("CONSTRAINT", STEREOTYPE=stereotype, DESCRIPTION=description))
        if (last_id := self._root.find(_LAST_ID)) is not None:
            last_id.text = str(next(self._id_numbers))

    def _add_slot(self, seconds: float) -> str:
        slot_id = f"ts{next(self._id_numbers)}"
        self._slots.append((round(1000 * seconds), slot_id))
        return slot_id

    def _add_aligned(self, tier: Element, item: Segment | Word, start_slot: str) -> str:
        slots = {"TIME_SLOT_REF1": start_slot, "TIME_SLOT_REF2": self._add_slot(item.end)}
        return self._add_annotation(tier, "ALIGNABLE_ANNOTATION", item.text, **slots)

    def _add_annotation(self, tier: Element, tag: str, value: str, **attributes: str) -> str:
        annotation_id = f"a{next(self._id_numbers)}"
        annotation = SubElement(SubElement(tier, "ANNOTATION"), tag, {"ANNOTATION_ID": annotation_id, **attributes})
        SubElement(annotation, "ANNOTATION_VALUE").text = _NOT_XML.sub("", value)
        return annotation_id

    def _insert_element(self, element: Element) -> None:
        preceding_tags = _ELEMENT_ORDER[: _ELEMENT_ORDER.index(element.tag) + 1]
        last_index = max(index for index, child in enumerate(self._root) if child.tag in preceding_tags)
        self._root.insert(last_index + 1, element)
