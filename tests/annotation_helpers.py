"""Builders of annotation files. Readers never open the audio, so an empty file stands for a recording."""

from corpus_helpers import read_utterances


def read_texts(corpus, split="train", **options):
    return [utterance.text for utterance in read_utterances(corpus, split, **options) if not utterance.fault]


def read_spans(corpus, **options):
    """Return the start, end and text of each usable utterance."""
    return [
        (utterance.offset, round(utterance.offset + utterance.duration, 6), utterance.text)
        for utterance in read_utterances(corpus, **options)
        if not utterance.fault
    ]


def read_faults(corpus, **options):
    return [utterance.fault and utterance.fault[0] for utterance in read_utterances(corpus, **options)]


def write_file(path, content="", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode(encoding))
    return path


def write_annotations(path, content, encoding="utf-8"):
    """Write an annotation file, and a recording of the same name."""
    write_file(path.with_suffix(".wav"))
    return write_file(path, content, encoding)


def create_spans(texts, gap=0):
    return [(2 * index, 2 * index + 2 - gap, text) for index, text in enumerate(texts)]


def format_cues(spans, separator=","):
    def format_time(seconds):
        return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}".replace(".", separator)

    cues = [
        f"{number}\n{format_time(start)} --> {format_time(end)}\n{text}\n"
        for number, (start, end, text) in enumerate(spans, 1)
    ]
    return "\n".join(cues if separator == "," else ["WEBVTT\n", *cues])


def format_textgrid(tiers, is_short=False):
    """`tiers` maps each name to its spans. A time may be a string, to choose its notation."""

    def format_field(name, value):
        return str(value) if is_short else f"    {name} = {value} "

    def format_heading(heading):
        return "" if is_short else heading

    def quote_text(text):
        return '"' + text.replace('"', '""') + '"'

    extent = [format_field("xmin", 0), format_field("xmax", 1000)]
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        *extent,
        format_heading("tiers? ") + "<exists>",
    ]
    lines += [format_field("size", len(tiers)), format_heading("item []:")]
    for tier_number, (name, spans) in enumerate(tiers.items(), 1):
        lines += [format_heading(f"item [{tier_number}]:"), format_field("class", '"IntervalTier"')]
        lines += [format_field("name", quote_text(name)), *extent, format_field("intervals: size", len(spans))]
        for number, (start, end, text) in enumerate(spans, 1):
            lines += [format_heading(f"intervals [{number}]:"), format_field("xmin", start), format_field("xmax", end)]
            lines.append(format_field("text", quote_text(text)))
    return "\n".join(lines) + "\n"
