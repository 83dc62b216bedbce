import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import create_tone, read_demo_clips, read_demo_rows, read_rows, write_corpus, write_rows, write_wav
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from buzzasr import BuzzError
from buzzasr.audio import read_audio
from buzzasr.cli.main import main
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import RowCounts
from buzzasr.data import check, prepare
from buzzasr.data.preparing import prepare_corpus
from buzzasr.data.statistics import LONGER_THAN_TRAIN, CharacterUsage, count_durations


@pytest.fixture
def faulty_corpus(tmp_path):
    """45 training rows, of which each of the last five has a problem, and two test rows."""
    directory = tmp_path / "faulty"
    directory.mkdir()
    write_wav(directory / "clipped.wav", np.clip(30 * read_demo_clips("dev", 1)[0], -1, 1))
    rows = read_demo_rows("train", 40)
    test_rows = read_demo_rows("test", 2)
    faulty_rows = [
        rows[0],
        rows[1] | {"audio_filepath": "missing.wav"},
        read_demo_rows("dev", 2)[1] | {"text": "ა" * 400},
        test_rows[0] | {"text": "სხვა"},
        {"audio_filepath": "clipped.wav", "text": test_rows[1]["text"]},
    ]
    write_rows(directory / "train.jsonl", rows + faulty_rows)
    write_rows(directory / "test.jsonl", [row | {"speaker": rows[0]["speaker"]} for row in test_rows])
    return directory


def test_the_command_writes_its_page_without_importing_torch_or_matplotlib(faulty_corpus, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "buzzasr", "data", "check", faulty_corpus, "-l", "ka"]
    process = subprocess.run(
        [*command, "--json", "--out", tmp_path / "report.html"], capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout)["page"] == str(tmp_path / "report.html")
    assert "torch" not in process.stderr
    assert "matplotlib" not in process.stderr


def test_only_rows_with_readable_audio_are_counted(faulty_corpus, capsys):
    splits = json.loads(run_check(capsys, faulty_corpus, "-l", "ka", "--json"))["splits"]
    assert {name: split["utterances"] for name, split in splits.items()} == {"train": 44, "dev": 0, "test": 2}


def test_each_problem_has_its_origin_kind_and_effect(faulty_corpus, capsys):
    problems = json.loads(run_check(capsys, faulty_corpus, "-l", "ka", "--json"))["problems"]
    assert {(problem["origin"].split()[-1], problem["kind"], problem["left_out"]) for problem in problems} == {
        ("test", "speakers in two splits", False),
        ("41", "duplicate", False),
        ("42", "missing audio", True),
        ("43", "text too long", True),
        ("44", "audio in two splits", True),
        ("45", "sentence in two splits", False),
        ("45", "clipped audio", False),
    }


def test_the_command_warns_that_train_would_stop(faulty_corpus, capsys):
    assert "`train` would stop" in run_check(capsys, faulty_corpus, "-l", "ka")


def test_another_script_in_a_held_out_split_is_reported(tmp_path):
    write_rows(write_corpus(tmp_path, 3) / "test.jsonl", [read_demo_rows("test", 1)[0] | {"text": "добар дан"}])
    assert "written in Geor, but test in Cyrl" in check(tmp_path, language="ka").problems[0].detail


def test_train_stops_above_max_lost(faulty_corpus, train_random_model):
    with pytest.raises(BuzzError, match=r"3 of 45 rows .* --max-lost 7"):
        train_random_model(corpus=faulty_corpus)


def test_train_continues_with_a_higher_max_lost(faulty_corpus, train_random_model):
    assert sum(train_random_model(corpus=faulty_corpus, max_lost=7).data["left_out"].values()) >= 3


@pytest.fixture
def prepared_directory(faulty_corpus, tmp_path):
    """The output of `prepare`, moved after it was written."""
    (faulty_corpus / "LICENSE").write_text("CC0")
    prepare(faulty_corpus, language="ka", out=tmp_path / "out")
    return (tmp_path / "out").rename(tmp_path / "moved")


def test_a_prepared_corpus_has_every_split_and_no_faulty_row(prepared_directory):
    result = check(prepared_directory, language="ka")
    assert {problem.kind for problem in result.problems} <= {"speakers in two splits"}
    assert all(split.utterances for split in result.splits.values())


def test_prepare_writes_or_lists_every_row(faulty_corpus, tmp_path):
    written = prepare(faulty_corpus, language="ka", out=tmp_path / "out")
    written_count = sum(size["utterances"] for size in written.splits.values())
    assert written_count + len(read_rows(tmp_path / "out" / "left-out.jsonl")) == 47


def test_prepare_counts_the_rejected_rows_as_train_does(faulty_corpus, tmp_path):
    _, counts = prepare_corpus(faulty_corpus, "ka", tmp_path / "out", {})
    assert counts == RowCounts(total=47, rejected=3)


def test_a_prepared_corpus_keeps_its_sources_and_licences(prepared_directory):
    corpus = load_corpus(prepared_directory, "kat")
    assert corpus.licences == {"faulty": "CC0"}
    assert corpus.splits["test"][0].source == "faulty"


def test_a_prepared_corpus_contains_its_audio(prepared_directory):
    audio_path = load_corpus(prepared_directory, "kat").splits["test"][0].audio
    np.testing.assert_allclose(read_audio(audio_path), read_demo_clips("test", 1)[0], atol=1e-4)


def test_a_prepared_corpus_is_not_replaced_without_overwrite(faulty_corpus, prepared_directory):
    with pytest.raises(BuzzError, match="--overwrite"):
        prepare(faulty_corpus, language="ka", out=prepared_directory)


def test_a_model_ranks_swapped_transcripts_first(trained_run_directory, tmp_path):
    rows = read_demo_rows("test", 20)
    rows[3]["text"], rows[11]["text"] = rows[11]["text"], rows[3]["text"]
    suspects = check(write_rows(tmp_path / "a.jsonl", rows), language="ka", model=trained_run_directory).suspects
    assert {suspect.origin.split()[-1] for suspect in suspects[:2]} == {"4", "12"}


def write_tone_corpus(directory, **splits):
    """Each split is a list of (text, seconds) or (text, seconds, speaker). The clips are spans of one recording."""
    directory.mkdir(exist_ok=True)
    offset = 0
    for split, clips in splits.items():
        rows = []
        for text, seconds, *speaker in clips:
            row = {"audio_filepath": "tone.wav", "offset": offset, "duration": seconds, "text": text}
            rows.append(row | ({"speaker": speaker[0]} if speaker else {}))
            offset += seconds
        write_rows(directory / f"{split}.jsonl", rows)
    write_wav(directory / "tone.wav", create_tone(offset))
    return directory


def get_line_number(origin):
    return int(origin.split()[-1])


def test_a_split_has_the_hours_of_each_speaker_and_the_counts_of_durations(tmp_path):
    write_tone_corpus(tmp_path, train=[("a", 0.5, "s1"), ("b", 2.5, "s2"), ("c", 0.5, "s1")])
    statistics = check(tmp_path, language="en").splits["train"]
    assert list(statistics.speaker_hours) == ["s2", "s1"]
    assert statistics.speaker_hours["s1"] == pytest.approx(1 / 3600)
    assert statistics.duration_counts[:4] == [2, 0, 1, 0]


@given(st.lists(st.floats(0.001, 600)))
def test_every_duration_is_in_one_bin_and_the_last_has_those_over_30_seconds(durations):
    counts = count_durations(durations)
    assert sum(counts) == len(durations)
    assert counts[30:] == [sum(seconds > 30 for seconds in durations)]


@pytest.mark.parametrize(("dev_seconds", "expected"), [(5, ["dev"]), (1.4, []), (0.3, [])])
def test_dev_clips_far_longer_than_those_of_train_are_a_problem(tmp_path, dev_seconds, expected):
    write_tone_corpus(tmp_path, train=[("a", 1)] * 5, dev=[("b", dev_seconds)] * 2, test=[("c", 1)])
    problems = check(tmp_path, language="en").problems
    assert [problem.origin for problem in problems if problem.kind == LONGER_THAN_TRAIN] == expected


def test_rare_characters_are_those_that_train_lacks_or_rarely_has_in_either_case(tmp_path):
    write_tone_corpus(tmp_path, train=[("ab ab ab", 1), ("Ab ab ž", 1)], test=[("ab q", 1)])
    rare = check(tmp_path, language="cs").rare_characters
    assert [(usage.character, usage.train_count, get_line_number(usage.origin)) for usage in rare] == [
        ("q", 0, 1),
        ("ž", 1, 2),
    ]


def test_look_alikes_are_listed_with_their_counts_and_first_rows(tmp_path):
    write_tone_corpus(tmp_path, train=[("ng'a ng'o și", 1), ("ngʼa", 1)], dev=[("ngʼo ng'i", 1)])
    manifest = tmp_path / "train.jsonl"
    assert check(tmp_path, language="sw").look_alikes == [
        [CharacterUsage("'", 3, 2, f"{manifest}, line 1"), CharacterUsage("ʼ", 2, 1, f"{manifest}, line 2")]
    ]


def test_rows_with_outlying_speaking_rates_are_ranked_without_a_model(tmp_path):
    rows = read_demo_rows("train", 30)
    rows[4]["text"] = rows[4]["text"][:3]
    rows[9]["text"] *= 3
    outliers = check(write_rows(tmp_path / "a.jsonl", rows), language="ka").rate_outliers
    assert [(get_line_number(outlier.origin), outlier.z_score > 0) for outlier in outliers[:2]] == [
        (5, False),
        (10, True),
    ]


def run_check(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["data", "check", *map(str, arguments)])
    assert not exit_info.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize(("options", "expected_count"), [([], 1), (["--show", 4], 4), (["--show", 0], 0)])
def test_the_terminal_shows_a_repeated_problem_once_with_its_count(tmp_path, capsys, options, expected_count):
    write_rows(tmp_path / "a.jsonl", [{"audio_filepath": f"{index % 10}.wav", "text": "a"} for index in range(30)])
    output = run_check(capsys, tmp_path / "a.jsonl", "-l", "en", *options)
    assert "30 left out: missing audio" in output
    assert output.count("is not a file") == expected_count


def test_the_spelling_of_the_text_is_compared_in_the_terminal_and_on_the_page(tmp_path, capsys):
    corpus = write_tone_corpus(tmp_path / "corpus", train=[("b'a" + "k" * 30, 2)])
    (tmp_path / "text.txt").write_text("bʼa" + "q" * 30, "utf-8")
    output = run_check(capsys, corpus, "-l", "sw", "--text", tmp_path / "text.txt", "--out", tmp_path / "report.html")
    for report in (output, (tmp_path / "report.html").read_text("utf-8")):
        assert "ʼ U+02BC" in report
        assert "only in the transcripts" in report


def test_an_existing_page_is_replaced_only_with_overwrite(corpus, tmp_path):
    page_path = tmp_path / "report.html"
    page_path.write_text("notes")
    with pytest.raises(BuzzError, match="--overwrite"):
        check(corpus, language="ka", out=page_path)
    assert page_path.read_text() == "notes"
    check(corpus, language="ka", out=page_path, overwrite=True)
    assert page_path.read_text("utf-8").startswith("<!doctype html>")


def test_the_page_never_replaces_a_manifest(tmp_path):
    write_corpus(tmp_path, 2)
    with pytest.raises(BuzzError, match=r"ends in \.html"):
        check(tmp_path, language="ka", out=tmp_path / "train.jsonl", overwrite=True)


def test_the_size_of_the_page_does_not_grow_with_the_number_of_problems(tmp_path):
    sizes = []
    for row_count in (200, 2000):
        rows = [{"audio_filepath": f"{index}.wav", "text": "a"} for index in range(row_count)]
        check(write_rows(tmp_path / "a.jsonl", rows), language="en", out=tmp_path / "report.html", overwrite=True)
        sizes.append((tmp_path / "report.html").stat().st_size)
    assert sizes[1] < 1.01 * sizes[0]


def test_the_page_shows_the_hypotheses_of_a_model_beside_the_audio(trained_run_directory, tmp_path):
    rows = read_demo_rows("test", 3)
    rows[1]["text"] = "სულ სხვა"
    check(
        write_rows(tmp_path / "a.jsonl", rows), language="ka", model=trained_run_directory, out=tmp_path / "report.html"
    )
    first_sample = (tmp_path / "report.html").read_text("utf-8").split('<div class="sample">')[1]
    assert "line 2" in first_sample
    assert "<ins>" in first_sample
    assert "data:audio/mpeg" in first_sample


MARKUP = "<img src=x onerror=alert(1)>"
ARABIC = "سَلَام دُنْيَا"


@pytest.fixture(scope="module")
def page_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page") / ("long-name" * 12)
    ordinary = [("some words", 1, f"{'speaker' * 20}{index}") for index in range(12)]
    write_tone_corpus(directory, train=[*ordinary, (ARABIC, 9, "<b>"), (MARKUP, 0.8, "علي")], dev=[("it's it’s", 1)])
    write_rows(directory / "test.jsonl", [{"audio_filepath": f"{'missing' * 20}<i>.wav", "text": "a"}])
    return f"file://{check(directory, language='ar', keep_marks=True, out=directory / 'report.html').page}"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, page_url):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(page_url)
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        yield page


@pytest.mark.slow
@pytest.mark.xdist_group("check_page")
class TestPageInBrowser:
    def test_it_loads_nothing_else(self, page):
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.reload()
        assert [url for url in urls if not url.startswith("data:")] == [page.url]

    def test_an_outlier_plays_its_own_span(self, page):
        audio = page.locator(".sample", has_text=ARABIC).locator("audio")
        seconds = audio.evaluate("async audio => { audio.muted = true; await audio.play(); return audio.duration }")
        assert seconds == pytest.approx(9, abs=0.2)

    def test_markup_in_the_corpus_stays_text(self, page):
        assert page.locator("img, b, i").count() == 0
        assert MARKUP in page.inner_text("body")

    def test_an_arabic_transcript_runs_from_right_to_left(self, page):
        assert page.get_by_text(ARABIC).evaluate("element => getComputedStyle(element).direction") == "rtl"

    def test_a_combining_mark_in_the_alphabet_has_a_base(self, page):
        assert "◌َ" in page.locator(".alphabet bdi").all_inner_texts()

    def test_each_split_with_audio_has_a_duration_plot(self, page):
        assert page.locator("figure:has(svg) figcaption").all_inner_texts() == ["train", "dev"]

    @pytest.mark.parametrize("width", [320, 390, 800])
    def test_nothing_is_cut_off_on_a_narrow_screen(self, page, width):
        page.set_viewport_size({"width": width, "height": 800})
        overflows = page.locator("html, .wide").evaluate_all("all => all.map(box => box.scrollWidth - box.clientWidth)")
        assert max(overflows) == 0

    @pytest.mark.parametrize(("color_scheme", "is_dark"), [("light", False), ("dark", True)])
    def test_all_text_has_enough_contrast(self, page, color_scheme, is_dark):
        page.emulate_media(color_scheme=color_scheme)
        color_pairs = page.locator("body, p, a, td, .alphabet li").evaluate_all(
            """all => all.map(element => {
                const background = getComputedStyle(element).backgroundColor;
                const fallback = getComputedStyle(document.body).backgroundColor;
                return [getComputedStyle(element).color, background.startsWith('rgba') ? fallback : background];
            })"""
        )
        luminances = np.array([list(map(compute_luminance, pair)) for pair in color_pairs]) + 0.05
        assert (luminances.max(axis=1) / luminances.min(axis=1)).min() >= 4.5
        assert (luminances[0, 1] < 0.1) == is_dark


def compute_luminance(css_color):
    """WCAG 2 relative luminance of `rgb(r, g, b)`."""
    channels = np.array(css_color.removeprefix("rgb(").removesuffix(")").split(","), float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_text_is_not_compared_if_no_row_has_a_transcript(tmp_path, get_log_text):
    (tmp_path / "text.txt").write_text("some words", "utf-8")
    manifest = write_rows(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "text": ""}])
    assert check(manifest, language="en", text=tmp_path / "text.txt").spelling is None
    assert "--text is not compared" in get_log_text()


def test_dropped_marks_are_counted_in_rows_that_are_left_out_too(tmp_path, capsys):
    write_wav(tmp_path / "a.wav", create_tone(1))
    (tmp_path / "a.csv").write_text("file,text\na.wav,[noise] yes [laughs]\na.wav,[laughs]\n", "utf-8")
    arguments = [tmp_path / "a.csv", "-l", "en"]
    marks = json.loads(run_check(capsys, *arguments, "--json"))["dropped_marks"]
    assert [(mark["mark"], mark["count"]) for mark in marks] == [("[laughs]", 2), ("[noise]", 1)]
    assert "2  [laughs]" in run_check(capsys, *arguments)


def test_the_alphabet_omits_rows_whose_text_is_not_trained_on(tmp_path):
    first_row, second_row = read_demo_rows("train", 2)
    write_rows(tmp_path / "train.jsonl", [first_row, second_row | {"text": "[unclear]"}])
    assert set(check(tmp_path, language="ka").splits["train"].alphabet) == set(first_row["text"])
