"""Map column names to roles. CSV, xlsx, JSON, JSON Lines and parquet all use this mapping."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from buzzasr.corpus.options import ReadOptions
from buzzasr.errors import BuzzError

type Columns = dict[str, str]
"""From a role to the name of its column."""

NATIVE_AUDIO_COLUMN = "audio_filepath"

# In order of preference, in lower case and without separators.
_NAMES = {
    "audio": "audiofilepath audiofilename audiopath audiofile audio wavfilename wavpath wavfile wav filename filepath "
    "file path soundfile sound recording clip audioid clipid fileid utteranceid uttid id",
    "text": "rawtranscription text sentence transcript transcription orthography rawtext utterance normalizedtext",
    "text_file": "textfilepath textfilename textpath textfile transcriptfilepath transcriptfilename transcriptpath "
    "transcriptfile transcriptionpath transcriptionfile txtpath txtfile txt",
    "speaker": "speaker speakerid speakername clientid spk spkid participant",
    "language": "language lang languagecode langcode sourcelang locale",
    "split": "split subset partition set",
    "channel": "audiochannel",
    "source": "source",
    "skip": "skipme",
    "source_language": "sourcelang",
    "target_language": "targetlang",
    "task": "taskname",
}
# If a table has two of these, either can be a translation or a prompt.
_AMBIGUOUS_TEXT_NAMES = {"text", "sentence", "transcript", "transcription", "orthography"}
_TIME_NAME = re.compile(
    r"(?P<prefix>segment|seg|utterance|utt|time|t|(?:audio|clip)(?!dur))?"
    r"(?P<word>start|begin|onset|offset|end|stop|duration)(?:time|timestamp|ts)?(?:in)?"
    # ELAN's export has "ss.msec" and "hh:mm:ss.ms", which are both seconds.
    r"(?:(?P<milliseconds>ms|msecs?|millis|milliseconds)|s|secs?|seconds|ssmsec|hhmmss(?:ms)?)?"
)
_PRAAT_TIME_NAMES = {"tmin": "start", "xmin": "start", "tmax": "end", "xmax": "end"}


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_columns(header: Iterable[str], options: ReadOptions) -> Columns:
    """Return the column of `header` for each role that has one. The `*_column` options replace the default names."""
    names = {key: name for name in reversed(list(header)) if (key := normalize_column_name(name))}
    columns = {}
    for role, default_names in _NAMES.items():
        requested = options.get(f"{role}_column")
        candidates = [normalize_column_name(str(requested))] if requested else default_names.split()
        if matches := [names[key] for key in candidates if key in names]:
            columns[role] = matches[0]
    file_columns = [name for key, name in names.items() if key.endswith("filename") and name not in columns.values()]
    if file_columns and "audio_column" not in options:
        columns.setdefault("audio", file_columns[0])
    if "text_column" in options:
        columns.pop("text_file", None)
    elif is_native(columns) and "text" in names:
        columns["text"] = names["text"]
    elif "source_language" in columns and "answer" in names:
        # NeMo's Canary manifests.
        columns.setdefault("text", names["answer"])
    return columns | _find_time_columns(list(reversed(names.values())), is_native(columns))


def _find_time_columns(header: Sequence[str], prefers_offset: bool) -> Columns:
    matches = {name: match for name in header if (match := _match_time_name(name))}
    by_word: dict[str, str] = {}
    for name in sorted(matches, key=lambda name: bool(matches[name]["prefix"])):
        by_word.setdefault(matches[name]["word"], name)
    start = by_word.get("start") or by_word.get("begin") or by_word.get("onset")
    end = by_word.get("end") or by_word.get("stop")
    offset = by_word.get("offset")
    if offset and not start:
        start = offset
    elif offset and "onset" in by_word:
        # In phonetics, the offset of a sound is its end.
        end = end or offset
    elif offset and prefers_offset and "duration" in by_word:
        start = offset
        end = None
    times = {"start": start, "end": end, "duration": by_word.get("duration")}
    return {role: name for role, name in times.items() if name}


@lru_cache(maxsize=1024)
def _match_time_name(name: str) -> re.Match[str] | None:
    key = normalize_column_name(name)
    return _TIME_NAME.fullmatch(_PRAAT_TIME_NAMES.get(key, key))


def get_units_per_second(time_column: str) -> int:
    match = _match_time_name(time_column)
    return 1000 if match and match["milliseconds"] else 1


def is_native(columns: Columns) -> bool:
    """Return whether the audio column has the name of the native form and of NeMo, which define `text` and `offset`."""
    return columns.get("audio") == NATIVE_AUDIO_COLUMN


def has_text(columns: Columns) -> bool:
    return "text" in columns or "text_file" in columns


def check_unambiguous_columns(header: Collection[str], columns: Columns, options: ReadOptions) -> None:
    """Raise `BuzzError` if several columns could be the transcript, or if `speaker_column` is not in `header`."""
    text_name = normalize_column_name(columns.get("text", ""))
    is_defined = "text_column" in options or (is_native(columns) and text_name == "text")
    competing_names = _AMBIGUOUS_TEXT_NAMES if text_name in _AMBIGUOUS_TEXT_NAMES and not is_defined else {text_name}
    if text_name and len(texts := [name for name in header if normalize_column_name(name) in competing_names]) > 1:
        raise BuzzError(f"the transcript could be {' or '.join(texts)}. Name one column with --text-column.")
    if "speaker_column" in options and "speaker" not in columns:
        raise BuzzError(f"there is no column {options['speaker_column']}. Give one of: {', '.join(header)}.")
