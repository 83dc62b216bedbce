"""The `report` command as a function."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.text import DEFAULT_MAX_LINES, adapt_text, resolve_text_sources
from buzzasr.errors import BuzzError
from buzzasr.metrics.word_errors import Vocabulary
from buzzasr.reports.page import Cell, Page
from buzzasr.reports.results import evaluate_dev_sample, list_results
from buzzasr.reports.run_comparison import build_comparison, pair_results
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.sweeps.sweep_directory import SweepDirectory
from buzzasr.text.languages import find_language
from buzzasr.utils.extras import require_extra
from buzzasr.utils.io import StrPath, read_json_lines, to_list
from buzzasr.utils.outputs import check_output_file, find_unused_path, write_output


@dataclass(frozen=True)
class Report:
    """The result of `report`. The field names are the keys of its --json output."""

    page: str
    """The path of the HTML page."""
    files: list[str]
    tables: dict[str, list[dict[str, Cell]]]
    """The rows of each table, by column name."""
    comparison: str | None = None
    """With `against`, the outcome of the comparison in a sentence."""


def report(
    path: StrPath,
    *,
    out: StrPath | None = None,
    results: StrPath | None = None,
    against: StrPath | None = None,
    corpus: StrPath | Iterable[StrPath] = (),
    text: StrPath | Iterable[StrPath] = (),
    device: str = "auto",
    overwrite: bool = False,
) -> Report:
    """Write an HTML page, and JSON and CSV tables, on the run, sweep or results table at `path`.

    For a run, `results` is a results file of `evaluate`. The default is that of test, or else of dev, which is computed
    on `device` if needed. Without `out`, the files go to a new directory, or with `overwrite` to the first one.
    `against` is another run, or a results file, to compare with on the utterances that both were scored on. `corpus`
    and `text` are the training data of a run that did not store its words.
    """
    require_extra("report", "matplotlib")
    path = Path(path)
    results_path = Path(results) if results else None
    try:
        if RunDirectory(path).summary_path.is_file():
            run = RunDirectory(path)
            vocabulary = _load_vocabulary(run, to_list(corpus), to_list(text))
            page, comparison = _build_run_page(run, results_path, against, vocabulary, device)
        elif against or to_list(corpus) or to_list(text):
            raise BuzzError(f"--against, --corpus and --text are for a finished run, and {path} is not one.")
        else:
            page = _build_page(path)
            comparison = None
    except KeyError as error:
        names = f"{results or path} or {against}" if against else results or path
        raise BuzzError(f"The results in {names} lack {error}. Give files as buzzasr wrote them.") from error
    output_directory = Path(out) if out else _choose_output_directory(path, overwrite)
    content_by_path = {output_directory / name: content for name, content in page.render_files().items()}
    input_paths = [Path(name) for name in (path, results, against) if name]
    for output_path in content_by_path:
        check_output_file(output_path, overwrite, input_paths)
    for output_path, content in content_by_path.items():
        write_output(output_path, content, overwrite)
    files = list(map(str, content_by_path))
    return Report(files[0], files, page.get_table_records(), comparison)


def _load_vocabulary(run: RunDirectory, corpora: list[StrPath], text: list[StrPath]) -> Vocabulary | None:
    """Return the stored words of training, with those of `corpora` and `text` as training would read them."""
    stored = Vocabulary.load(run.vocabulary_path)
    if not corpora:
        if text:
            raise BuzzError("--text is cleaned to match the training transcripts. Give those as --corpus too.")
        return stored
    language = find_language(run.read_summary().language)
    splits = load_corpus(corpora, language.code, audio_splits=()).splits
    held_out = [utterance.text for utterance in (*splits["dev"], *splits["test"])]
    if run.generated_dev_path.is_file():
        generated_dev = {row["text"] for row in read_json_lines(run.generated_dev_path)}
    else:
        generated_dev = set()
    transcripts = [row.text for row in splits["train"] if not row.fault and row.text not in generated_dev]
    lines: list[str] = []
    if text:
        record = run.read_record()
        max_lines = record["config"].get("text_lines", DEFAULT_MAX_LINES) if record else DEFAULT_MAX_LINES
        sources = resolve_text_sources(text, language)
        lines, _ = adapt_text(sources, language.code, transcripts, [*held_out, *generated_dev], max_lines)
    return Vocabulary.from_lines(transcripts, lines).merge(stored)


def _build_run_page(
    run: RunDirectory, results_path: Path | None, against: StrPath | None, vocabulary: Vocabulary | None, device: str
) -> tuple[Page, str | None]:
    """Return the page, and the outcome of any comparison."""
    # This needs matplotlib, which is optional.
    from buzzasr.reports.run_report import build_run_page

    paths = [results_path] if results_path else list_results(run) or [evaluate_dev_sample(run, device)]
    if not against:
        return build_run_page(run, paths[0], vocabulary), None
    outcome, parts = build_comparison(pair_results(paths, Path(against)), Path(against))
    page = build_run_page(run, paths[0], vocabulary)
    return replace(page, introduction=f"{page.introduction} {outcome}", parts=[*parts, *page.parts]), outcome


def _build_page(path: Path) -> Page:
    from buzzasr.reports.sweep_report import build_sweep_page, build_table_page

    sweep_directory = SweepDirectory(path)
    if sweep_directory.record_path.is_file():
        return build_sweep_page(sweep_directory)
    if path.is_file():
        return build_table_page(path)
    raise BuzzError(f"{path} is neither a finished run nor a sweep. Give the --out of `train` or `sweep`.")


def _choose_output_directory(path: Path, overwrite: bool) -> Path:
    first_directory = path / "report" if path.is_dir() else Path(f"{path.stem}-report")
    return first_directory if overwrite else find_unused_path(first_directory.parent, first_directory.name)
