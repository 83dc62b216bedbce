"""The word tables and the comparison of two runs, on a stored run with constructed results."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import read_rows, write_rows
from playwright.sync_api import sync_playwright

from buzzasr import BuzzError, report
from buzzasr.metrics.error_rates import count_errors
from buzzasr.metrics.word_errors import Vocabulary
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.text.normalization import TextNormalizer

REFERENCE = "common rare novel"


@pytest.fixture
def create_run(trained_run_directory, tmp_path):
    """Return a function that copies the run without its model, with a dev result for each of `hypotheses`."""

    def create(name, hypotheses, directory="audio", **fields):
        ignore = shutil.ignore_patterns("evaluations", "model", "training-words.json")
        run = RunDirectory(shutil.copytree(trained_run_directory, tmp_path / name, ignore=ignore))
        template = read_rows(run.dev_results_path)[0] | {"reference": REFERENCE}
        rows = [
            template
            | {"audio_filepath": f"{directory}/{index}.wav", "hypothesis": hypothesis}
            | count_errors(REFERENCE, hypothesis, TextNormalizer("kat"))._asdict()
            | fields
            for index, hypothesis in enumerate(hypotheses)
        ]
        write_rows(run.dev_results_path, rows)
        return run

    return create


def list_values(rows):
    return [list(row.values()) for row in rows]


def test_missed_words_are_ranked_and_grouped_by_what_training_saw(create_run):
    run = create_run("run", ["common rare navel", "common navel", "common rare novel", "common rare navel"])
    Vocabulary.from_lines(["Common."], ["common rare"]).save(run.vocabulary_path)
    tables = report(run.path).tables
    assert [row["Word"] for row in tables["most-missed-words"]] == ["novel", "rare"]
    assert list_values(tables["most-missed-words"])[0] == ["novel", 3, 4, "navel", "never"]
    assert [(row["Seen in training"], row["Words"], row["Missed, %"]) for row in tables["seen-and-unseen-words"]] == [
        ("transcripts", 4, 0),
        ("text only", 4, 25),
        ("never", 4, 75),
    ]


def test_a_run_without_stored_words_takes_them_from_its_corpus(create_run, tmp_path):
    run = create_run("run", ["common"])
    assert "Give them as --corpus" in Path(report(run.path).page).read_text("utf-8")
    write_rows(tmp_path / "corpus" / "train.jsonl", [{"audio_filepath": "a.wav", "text": "common"}])
    write_rows(tmp_path / "corpus" / "dev.jsonl", [{"audio_filepath": "b.wav", "text": REFERENCE}])
    (tmp_path / "text.txt").write_text(f"rare\n{REFERENCE}\n")
    rows = report(run.path, corpus=tmp_path / "corpus", text=tmp_path / "text.txt").tables["most-missed-words"]
    assert {row["Word"]: row["Seen in training"] for row in rows} == {"rare": "text only", "novel": "never"}


def test_two_runs_are_compared_on_their_shared_utterances(create_run):
    earlier = create_run("earlier", ["common rare navel"] * 12, "another/machine")
    later = create_run("later", [REFERENCE] * 11 + ["common rare nail"] + ["not shared"] * 3)
    result = report(later.path, against=earlier.path)
    cer, wer = result.tables["paired-comparison"]
    assert (cer["Utterances"], cer["Better"], cer["Worse"]) == (12, 11, 1)
    assert wer["Other run"] == pytest.approx(100 / 3)
    assert wer["Difference"] == pytest.approx(-100 * 11 / 36)
    assert "WER goes from 33.33 to 2.78 (better" in result.comparison
    assert "(worse" in report(earlier.path, against=later.dev_results_path).comparison


def test_a_small_difference_is_not_called_better(create_run):
    earlier = create_run("earlier", ["common", REFERENCE, REFERENCE])
    later = create_run("later", [REFERENCE] * 3)
    assert report(later.path, against=earlier.path).comparison.count("no significant difference") == 2


def test_runs_without_shared_utterances_are_refused(create_run):
    other = create_run("other", ["common"], reference="another sentence")
    with pytest.raises(BuzzError, match="no scored utterance in common"):
        report(create_run("run", ["common"]).path, against=other.path)


def compute_luminance(color):
    channels = [float(value) / 255 for value in re.findall(r"[\d.]+", color)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


LIST_OVERFLOWS = """() => [...document.querySelectorAll('body *:not(svg *)')]
    .filter(element => element.getBoundingClientRect().right > 390).map(element => element.outerHTML.slice(0, 80))"""
LIST_COLORS = """() => [...document.querySelectorAll('h1, h2, p, a, td, th, span, del, ins')].map(element => {
    let parent = element;
    while (getComputedStyle(parent).backgroundColor == 'rgba(0, 0, 0, 0)') parent = parent.parentElement;
    return [getComputedStyle(element).color, getComputedStyle(parent).backgroundColor];
})"""


def test_the_page_fits_a_phone_and_has_enough_contrast_in_both_schemes(create_run):
    long_name = "x" * 120
    fields = {"speaker": long_name, "source": long_name, "audio_filepath": f"{long_name}.wav"}
    earlier = create_run(f"a{long_name}", ["common rare navel"], **fields)
    later = create_run(long_name, [f"common rare {long_name} and more"], **fields)
    result = report(later.path, against=earlier.path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto(f"file://{result.page}")
        assert page.evaluate(LIST_OVERFLOWS) == []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            for colors in page.evaluate(LIST_COLORS):
                darker, lighter = sorted(map(compute_luminance, colors))
                assert (lighter + 0.05) / (darker + 0.05) >= 4.5
