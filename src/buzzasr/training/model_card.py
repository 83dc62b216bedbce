"""The model card of a trained model, with the data of every run that contributed to it."""

import html
from collections.abc import Sequence
from pathlib import Path

import regex
from huggingface_hub import ModelCardData, metadata_load

from buzzasr.metrics.error_rates import format_interval
from buzzasr.models.base import ModelBundle
from buzzasr.storage.model_info import CARD_FILE
from buzzasr.storage.run_directory import create_training_run_record
from buzzasr.storage.schemas import ScoresRecord, Summary, TrainingRunRecord
from buzzasr.training.summary import describe_outcome, describe_sample, list_score_rows

USAGE = """```sh
buzzasr transcribe path/to/this/directory speech.wav
```

It is also a stock Whisper. transformers runs its decoder alone, and needs ffmpeg on the path to read a file:

```python
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", model="path/to/this/directory")
print(recognise("speech.wav", return_timestamps=True)["text"])
```"""

_CTC_USAGE = """```sh
buzzasr transcribe path/to/this/directory speech.wav
```

transformers' `AutoModel` loads only the encoder. The CTC head and the n-gram model need buzzasr."""


def read_licence(model_directory: Path) -> str | None:
    """Return the licence that a model's card states, if any."""
    try:
        licence = (metadata_load(model_directory / CARD_FILE) or {}).get("license")
    except Exception:  # A missing or malformed card must not fail a finished run.
        return None
    return licence if isinstance(licence, str) else None


def render_model_card(summary: Summary, bundle: ModelBundle, is_base_on_hub: bool) -> str:
    """Return the `README.md` of `bundle`, which is the result of the run that `summary` describes."""
    family = bundle.model.family
    header = ModelCardData(
        language=None if summary.language.startswith("x-") else [summary.language],
        base_model=summary.base if is_base_on_hub else None,
        library_name="transformers",
        pipeline_tag="automatic-speech-recognition",
        tags=[family.model_type, "buzzasr"],
    )
    language_name = escape_markdown(summary.language_name)
    is_base = "rejected" in summary.scores
    origin = "These are the base's weights, unchanged." if is_base else "It was trained with buzzasr."
    recipe = f"`{summary.recipe}`{', as published' if summary.faithful else ''}, {summary.steps['total']:,} steps"
    has_unknown_data = not all(bundle.training_runs)
    runs = [run for run in bundle.training_runs if run]
    if bundle.tokenizer:
        token_row = f"| Language token | `{summary.language_token}` |\n"
        vocabulary = f"{summary.vocabulary_size:,} text tokens, in Whisper's stock id layout"
    else:
        token_row = ""
        vocabulary = f"{len(bundle.model.require_ctc_head().characters):,} characters"
    return f"""---
{header.to_yaml()}
---

# {family.display_name} for {language_name}

A speech recogniser for {language_name}. {origin}

| | |
|---|---|
| Base | {escape_markdown(summary.base)} |
| Recipe | {recipe} |
{token_row}| Speech | {_join_runs([_describe_speech(run) for run in runs], has_unknown_data)} |
| Text | {_join_runs([_describe_text(run) for run in runs], has_unknown_data)} |
| Vocabulary | {vocabulary} |
| Decoding in buzzasr | {summary.decoding.replace("the", "The", 1)} |

## Scores

{_render_scores(summary)}

## Use

{USAGE if bundle.tokenizer else _CTC_USAGE}

## Contents

{describe_contents(bundle)}

## Licences

The terms of the base and of the data may all apply to this model.

{_render_licences(summary, runs)}
"""


def _render_scores(summary: Summary) -> str:
    table = render_score_table(list_score_rows(summary))
    return (
        f"In percent, with 95% intervals. {describe_sample(summary)} {describe_outcome(summary)} "
        f"Run `buzzasr evaluate` on a test split for a figure to publish.\n\n{table}"
    )


def render_score_table(rows: Sequence[tuple[str, ScoresRecord]]) -> str:
    """Return a Markdown table of the CER and WER of each labelled row."""
    lines = ["| | CER | WER |", "|---|---|---|"]
    for label, scores in rows:
        cer = _format_rate(scores["cer"], scores["cer_interval"])
        wer = _format_rate(scores["wer"], scores["wer_interval"])
        lines.append(f"| {label} | {cer} | {wer} |")
    return "\n".join(lines)


def describe_contents(bundle: ModelBundle) -> str:
    """State what a copy of the model discloses of its training data."""
    if bundle.tokenizer:
        sentences = [
            "The weights and the tokenizer were trained on the transcripts and any text, "
            "and may reproduce parts of them."
        ]
    else:
        sentences = ["The weights were trained on the transcripts, and may reproduce parts of them."]
    if bundle.lm and (bundle.lm.is_private is None or bundle.lm.is_private.any()):
        sentences.append(
            "The n-gram model contains the character sequences of the transcripts and of the text, "
            "including those that occur in a single line of the text, such as a name."
        )
    elif bundle.lm:
        sentences.append(
            "The n-gram model contains the character sequences of the transcripts, "
            "and those that occur in at least two lines of the text."
        )
    return " ".join(sentences)


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally, on one line."""
    return regex.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def _describe_speech(run: TrainingRunRecord) -> str:
    sources = escape_markdown(", ".join(run["sources"]))
    description = f"{run['utterances']:,} utterances, {run['hours']:.2f} hours, from {sources}"
    if "pseudo_labeled_hours" in run:
        description += f", and {run['pseudo_labeled_hours']:.2f} hours that a model transcribed"
    return description


def _describe_text(run: TrainingRunRecord) -> str:
    if not run["text_lines"]:
        return ""
    return f"{run['text_lines']:,} lines of {escape_markdown(', '.join(run['text_files']))}"


def _join_runs(descriptions: list[str], has_unknown_data: bool) -> str:
    inherited = ["what the base was trained on (see its card)"] if has_unknown_data else []
    return "; then ".join([*inherited, *filter(None, descriptions)]) or "none"


def _render_licences(summary: Summary, runs: Sequence[TrainingRunRecord]) -> str:
    first_run = runs[0] if runs else create_training_run_record(summary)
    data_lines = []
    for run in runs:
        data_lines += [f"{source}: {licence}" for source, licence in run["sources"].items() if licence]
        data_lines += [f"Data: {licence}" for licence in run["licences"]]
    lines = [f"Base: {first_run['base_licence'] or 'see its model card'}", *(data_lines or ["Data: not stated"])]
    return "\n".join(f"- {escape_markdown(line)}" for line in dict.fromkeys(lines))


def _format_rate(rate: float, interval: Sequence[float] | None) -> str:
    return f"{rate:.1f} ({format_interval(interval)})" if interval else f"{rate:.1f}"
