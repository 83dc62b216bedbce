"""The tables of a run's report on words: those that are missed most, and those that training never saw."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

from buzzasr.metrics.word_errors import Vocabulary, align_words
from buzzasr.reports.page import Cell, Table
from buzzasr.reports.results import ResultRow, create_normalizer

_MAX_WORDS = 25
_IN_TRANSCRIPTS = "transcripts"
_IN_TEXT = "text only"
_UNSEEN = "never"


def build_word_tables(rows: Sequence[ResultRow], vocabulary: Vocabulary | None) -> list[Table]:
    """`vocabulary` is that of training, or None if it is not known."""
    normalize_vocabulary = cache(vocabulary.normalize) if vocabulary else None
    counts = Counter[str]()
    substitutions = defaultdict[str, Counter[str]](Counter)
    groups: dict[str, str] = {}
    for row in rows:
        normalizer = create_normalizer(row)
        for result in align_words(row["reference"], row["hypothesis"], normalizer):
            counts[result.reference] += 1
            if result.is_missed:
                substitutions[result.reference][result.hypothesis] += 1
            if normalize_vocabulary:
                groups[result.reference] = _classify_word(result.reference, normalize_vocabulary(normalizer))
    miss_counts = Counter({word: hypotheses.total() for word, hypotheses in substitutions.items()})
    words = sorted(miss_counts, key=lambda word: (-miss_counts[word], counts[word], word))[:_MAX_WORDS]
    word_rows: list[list[Cell]] = []
    for word in words:
        [(substitute, _)] = substitutions[word].most_common(1)
        group_cells = [groups[word]] if vocabulary else []
        word_rows.append([word, miss_counts[word], counts[word], substitute or "(nothing)", *group_cells])
    header = ["Word", "Missed", "Occurrences", "Most often as", *(["Seen in training"] if vocabulary else [])]
    note = "A word is missed if it is substituted or deleted."
    if any(row.get("ignore_spaces") for row in rows):
        note = "Spaces are ignored, so a word is missed if it has a character error."
    return [Table("Most-missed words", header, word_rows, note), _build_group_table(groups, counts, miss_counts)]


def _classify_word(word: str, vocabulary: Vocabulary) -> str:
    if word in vocabulary.transcripts:
        return _IN_TRANSCRIPTS
    return _IN_TEXT if word in vocabulary.text else _UNSEEN


def _build_group_table(groups: dict[str, str], counts: Counter[str], miss_counts: Counter[str]) -> Table:
    rows: list[list[Cell]] = []
    for group in (_IN_TRANSCRIPTS, _IN_TEXT, _UNSEEN):
        if words := [word for word in groups if groups[word] == group]:
            count = sum(counts[word] for word in words)
            miss_count = sum(miss_counts[word] for word in words)
            rows.append([group, count, 100 * count / counts.total(), miss_count, 100 * miss_count / count])
    return Table(
        "Seen and unseen words",
        ["Seen in training", "Words", "Words, %", "Missed", "Missed, %"],
        rows,
        "The words of the references, by whether the training transcripts or the text of the n-gram model have them.",
        empty_note="This run did not store the words of its training data. Give them as --corpus and --text.",
    )
