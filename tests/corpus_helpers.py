"""Builders and readers that the tests of corpus formats share."""

from buzzasr.corpus.loading import load_corpus


def read_utterances(corpus, split="train", language="kat", **options):
    return load_corpus(corpus, language, options).splits[split]


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content, "utf-8")
    return directory


def read_spans(corpus, split="train", language="eng", **options):
    rows = load_corpus(corpus, language, options).splits[split]
    assert all(row.audio.is_file() for row in rows)
    return [(row.audio.name, row.offset, row.duration, row.text) for row in rows]


def read_texts(corpus, language="eng", **options):
    splits = load_corpus(corpus, language, options).splits
    return {split: [row.text for row in rows] for split, rows in splits.items() if rows}


def list_exclusions(corpus):
    return [problem.kind for problem in load_corpus(corpus, "eng").excluded]
