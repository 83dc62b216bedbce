import os
import shutil
from pathlib import Path

import pytest
from helpers import read_demo_rows, read_rows, write_corpus, write_rows
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from buzzasr import BuzzError, evaluate, report
from buzzasr.metrics.error_rates import run_paired_bootstrap
from buzzasr.reports.samples import diff_graphemes
from buzzasr.reports.statistics import PAPER_RESULTS_PATH

TEXTS_WITH_MARKS = st.lists(st.sampled_from(["കി", "ക", "ሰ", " ", "بِ"])).map("".join)


def test_the_papers_tables_give_its_statistics(tmp_path):
    statistics = dict(map(dict.values, report(PAPER_RESULTS_PATH, out=tmp_path).tables["statistics"]))
    assert statistics["wins over whisper"] == 71
    assert statistics["wins over all baselines"] == 25
    assert statistics["median CER"] == pytest.approx(7.21, abs=0.0051)
    assert statistics["mean reduction"] == pytest.approx(2.80, abs=0.0051)


@given(st.lists(st.integers(0, 9), min_size=12, max_size=40))
def test_the_paired_bootstrap_detects_only_a_consistent_difference(errors):
    assert run_paired_bootstrap(errors, [count + 1 for count in errors]) < 0.01
    assert run_paired_bootstrap(errors, errors) == 1
    assert run_paired_bootstrap(errors, errors[::-1]) > 0.5


@given(TEXTS_WITH_MARKS, TEXTS_WITH_MARKS)
def test_the_spans_of_a_diff_concatenate_to_the_texts(reference, hypothesis):
    texts = ["".join(text for text, _ in spans) for spans in diff_graphemes(reference, hypothesis)]
    assert texts == [reference, hypothesis]


@given(TEXTS_WITH_MARKS, TEXTS_WITH_MARKS)
def test_a_diff_does_not_separate_a_combining_mark_from_its_letter(reference, hypothesis):
    for spans in diff_graphemes(reference, hypothesis):
        assert not any(text.startswith(("ി", "ِ")) for text, _ in spans)


@pytest.fixture
def copied_run(trained_run_directory, tmp_path):
    return shutil.copytree(trained_run_directory, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))


@pytest.fixture
def markup_report(copied_run):
    """A report on one right-to-left utterance whose speaker name is both a spreadsheet formula and HTML."""
    results_path = copied_run / "dev-results.jsonl"
    fields = {"reference": "سلام دنیا", "hypothesis": "سلام دینا", "character_errors": 9, "speaker": "=<img src=x>"}
    write_rows(results_path, [read_rows(results_path)[0] | fields])
    return report(copied_run)


def test_a_run_is_reported_on_its_dev_results(copied_run):
    assert report(copied_run).tables["by-source"][0]["Utterances"] == 8


def test_a_formula_is_escaped_in_csv(markup_report):
    assert "'=<img src=x>" in Path(markup_report.page).with_name("by-speaker.csv").read_text("utf-8-sig")


def test_the_page_renders_text_charts_and_audio_without_network_requests(markup_report):
    request_schemes = set()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: request_schemes.add(request.url.partition(":")[0]))
        page.goto(f"file://{markup_report.page}")
        assert page.locator("img").count() == 0
        assert page.locator("svg").count() == 2
        assert page.locator(".line > [dir]").first.evaluate("line => getComputedStyle(line).direction") == "rtl"
        play_script = "async audio => { audio.muted = true; await audio.play(); return audio.duration }"
        assert page.locator("audio").evaluate(play_script) > 1
    assert request_schemes <= {"file", "data"}


@pytest.fixture
def finished_run(train_random_model, tmp_path):
    train_random_model({"dev_utterances": 2})
    return tmp_path / "run"


def test_a_run_without_an_evaluation_shows_one_cer_for_its_model(finished_run):
    tables = report(finished_run).tables
    assert tables["by-source"][0]["CER"] == tables["before-and-after"][1]["CER"]
    assert tables["seen-and-unseen-words"][0]["Seen in training"] == "transcripts"


def test_the_test_evaluation_is_chosen_whatever_the_file_names_and_times(finished_run, tmp_path):
    corpus = write_corpus(tmp_path / "other", dev=4, test=3)
    test_path = finished_run / "evaluations" / "a.jsonl"
    evaluate(finished_run, corpus, out=test_path)
    evaluate(finished_run, corpus, split="dev", out=finished_run / "evaluations" / "latest-test.jsonl")
    os.utime(test_path, (0, 0))
    assert report(finished_run).tables["by-source"][0]["Utterances"] == 3


@pytest.mark.slow
def test_an_evaluation_of_a_replaced_model_is_not_reported(finished_run, train_random_model, tmp_path):
    evaluate(finished_run, write_corpus(tmp_path / "other", test=3))
    train_random_model({"dev_utterances": 2, "seed": 1}, overwrite=True)
    assert report(finished_run).tables["by-source"][0]["Utterances"] == 2


def test_a_second_report_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first_page = Path(report(PAPER_RESULTS_PATH).page)
    first_page.write_text("edited")
    assert Path(report(PAPER_RESULTS_PATH).page) != first_page
    with pytest.raises(BuzzError, match="--overwrite"):
        report(PAPER_RESULTS_PATH, out=first_page.parent)
    assert first_page.read_text() == "edited"


def test_an_evaluation_with_training_audio_is_not_preferred(finished_run, tmp_path):
    corpus = write_rows(tmp_path / "test.jsonl", read_demo_rows("train", 2) + read_demo_rows("test", 3))
    evaluate(finished_run, corpus, include_training_audio=True)
    evaluate(finished_run, corpus)
    assert report(finished_run).tables["by-source"][0]["Utterances"] == 3


def test_a_run_without_its_model_is_reported(finished_run):
    shutil.rmtree(finished_run / "model")
    assert report(finished_run).tables["by-source"][0]["Utterances"] == 2
