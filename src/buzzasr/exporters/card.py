"""The card of an export: the source's card, with the scores, example and contents of the export itself."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from buzzasr.exporters.runtimes import FASTER_WHISPER_OPTIONS
from buzzasr.exporters.scoring import ExportScores
from buzzasr.models.base import ModelBundle
from buzzasr.storage.model_info import CARD_FILE, is_buzzasr_card
from buzzasr.training.model_card import USAGE, describe_contents, escape_markdown, render_score_table
from buzzasr.training.summary import SCORE_LABELS, create_scores_record

# The runtime in which each format is scored.
_RUNTIME_NAMES = {
    "onnx": "buzzasr with ONNX Runtime",
    "sherpa-onnx": "sherpa-onnx",
    "transformers": "buzzasr",
    "ctranslate2": "faster-whisper",
    "ggml": "whisper.cpp",
}
_LIBRARY_NAMES = {"ggml": "whisper.cpp", "arpa": "kenlm"}
_DECODING_DESCRIPTIONS = {
    "onnx": "The CTC head, with any n-gram model",
    "sherpa-onnx": "The CTC head, with any n-gram model",
    "arpa": "None: this is only the n-gram model",
    "ctranslate2": "The decoder alone",
    "ggml": "The decoder alone",
}
_SECTION_START = re.compile(r"^(?=## )", re.MULTILINE)
_DECODING_ROW = re.compile(r"^\| Decoding in buzzasr \|.*\n", re.MULTILINE)

_USAGES = {
    "onnx": """buzzasr runs it without torch.

```sh
buzzasr transcribe path/to/this/directory speech.wav
```

```python
import buzzasr

with buzzasr.load("path/to/this/directory") as recognizer:
    print(recognizer.transcribe("speech.wav").text)
```

For other programs: `model.onnx` maps `audio` (float32, clips x samples at 16 kHz) to `log_probs` (clips x frames x
symbols). Symbol 0 is the CTC blank, and the others are the `characters` in `buzzasr.json`.""",
    "sherpa-onnx": """Install `sherpa-onnx` and `soundfile`.

```sh
python path/to/this/directory/example.py speech.wav
```

In sherpa-onnx's other languages, set `omnilingual.model` to `model.onnx` and `tokens` to `tokens.txt` in the model's
configuration. If there is an `lm.fst`, set `ctc_fst_decoder_config.graph` to it, and its `max_active` to 300.
Greedy decoding is far less accurate.""",
    "arpa": "A character n-gram model in the ARPA format. `<space>` is the space, unless the model ignores spaces.",
}


@dataclass(frozen=True)
class CardDetails:
    to: str
    language_token: str | None
    """None unless the model has exactly one language."""
    contents: str
    scores: ExportScores | None
    is_pruned: bool
    """Whether the n-gram model lacks its source's private n-grams."""
    advice: str | None


def describe_export_contents(bundle: ModelBundle, to: str) -> str:
    """State what the parts of `bundle` that the format `to` has disclose of the training data."""
    if to == "arpa":
        return describe_contents(bundle).removeprefix(describe_contents(replace(bundle, lm=None))).strip()
    return describe_contents(replace(bundle, tokenizer=None) if to in ("onnx", "sherpa-onnx") else bundle)


def render_export_card(source_directory: Path, source_name: str, details: CardDetails) -> str:
    to = details.to
    card_path = source_directory / CARD_FILE
    source_card = card_path.read_text("utf-8", "replace") if card_path.is_file() else ""
    usage = _render_usage(to, details.language_token)
    if not is_buzzasr_card(source_card):
        # Another trainer's card has its own licence and credits, so it is kept complete, below the usage section.
        return _extend_third_party_card(source_card, source_name, to, usage)
    introduction, *source_sections = _SECTION_START.split(source_card)
    sections = {section.partition("\n")[0]: section.partition("\n")[2].strip() for section in source_sections}
    licences = sections.pop("## Licences", None)
    sections["## Scores"] = _render_scores(sections.get("## Scores", ""), to, details.scores, details.is_pruned)
    if details.advice:
        sections["## Scores"] += f"\n\n{details.advice}"
    sections["## Use"] = usage
    sections["## Contents"] = details.contents
    if licences:
        sections["## Licences"] = licences
    if to != "transformers":
        introduction = _DECODING_ROW.sub(f"| Decoding | {_DECODING_DESCRIPTIONS[to]} |\n", introduction)
    body = "\n\n".join(f"{heading}\n\n{text}" for heading, text in sections.items())
    return f"{_set_library(introduction, to)}{body}\n"


def _set_library(card: str, to: str) -> str:
    return card.replace("\nlibrary_name: transformers\n", f"\nlibrary_name: {_LIBRARY_NAMES.get(to, to)}\n", 1)


def _extend_third_party_card(source_card: str, source_name: str, to: str, usage: str) -> str:
    front_matter = match[0] if (match := re.match(r"---\n.*?\n---\n", source_card, re.DOTALL)) else ""
    title = f"{escape_markdown(source_name)} for {_LIBRARY_NAMES.get(to, to)}"
    card = f"{_set_library(front_matter, to)}\n# {title}\n\n## Use\n\n{usage}\n"
    if source_body := source_card.removeprefix(front_matter).strip():
        card += "\n## The source's card\n\nIts scores and examples are those of the model before export.\n"
        card += f"\n{source_body}\n"
    return card


def _render_scores(source_section: str, to: str, scores: ExportScores | None, is_pruned: bool) -> str:
    if to == "arpa":
        return "An n-gram model alone has no error rate."
    if scores:
        rows = [
            (f"This export, in {_RUNTIME_NAMES[to]}", create_scores_record(scores.export)),
            ("The model before export, in buzzasr", create_scores_record(scores.source)),
        ]
        if scores.in_transformers:
            rows.insert(1, ("This export, in transformers", create_scores_record(scores.in_transformers)))
        return (
            f"In percent, with 95% intervals. Measured on {scores.export.utterances:,} dev utterances of the run, "
            f"which may have chosen its checkpoint, so are no test set.\n\n{render_score_table(rows)}"
        )
    unscored_note = f"This export has not been scored in {_RUNTIME_NAMES[to]}."
    if is_pruned:
        return f"{unscored_note} It lacks n-grams that the model below had. {source_section}"
    if to == "transformers":
        return source_section
    is_decoder_alone = to in ("ctranslate2", "ggml") and SCORE_LABELS["decoder_alone"] in source_section
    label = SCORE_LABELS["decoder_alone" if is_decoder_alone else "after"]
    source_rows = [line for line in source_section.splitlines() if line.startswith(f"| {label} |")]
    if not source_rows:
        return unscored_note
    return f"{unscored_note} Before export, in buzzasr, on dev:\n\n{render_score_table([])}\n{source_rows[0]}"


def _render_usage(to: str, language_token: str | None) -> str:
    if to == "transformers":
        return USAGE
    if to in _USAGES:
        return _USAGES[to]
    if to == "ctranslate2":
        options = ({"language": language_token} if language_token else {}) | FASTER_WHISPER_OPTIONS
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return f"""Install `faster-whisper` and `av<19`: faster-whisper 1.2 opens no file with a later PyAV.

```python
from faster_whisper import WhisperModel

model = WhisperModel("path/to/this/directory", "cpu")
segments, _ = model.transcribe("speech.wav", {arguments})
print("".join(segment.text for segment in segments))
```"""
    return f"""Install `pywhispercpp`. It needs ffmpeg on the path for anything but a WAV file of 16 kHz.

```python
from pywhispercpp.model import Model

model = Model("path/to/the/model.bin", language={language_token or "auto"!r})
print(" ".join(segment.text for segment in model.transcribe("speech.wav")))
```"""
