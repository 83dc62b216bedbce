"""The report on a sweep or on a results table: the paper's tables and figures, with its published numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from buzzasr.metrics.error_rates import format_interval, run_paired_bootstrap
from buzzasr.reports.charts import render_box_plot, render_scatter_plot
from buzzasr.reports.page import Cell, Figures, Page, Part, Table
from buzzasr.reports.statistics import (
    PAPER_BASELINES,
    PAPER_SYSTEMS,
    ErrorRates,
    compute_reductions,
    compute_statistics,
    count_wins,
    read_error_rates,
)
from buzzasr.storage.schemas import ErrorRateName
from buzzasr.sweeps.jobs import BEST, ZERO_SHOT
from buzzasr.sweeps.sweep_directory import ModelScores, SweepDirectory
from buzzasr.text.languages import find_language
from buzzasr.utils.hub import get_model_name
from buzzasr.utils.io import read_json, read_json_lines

_METRICS: tuple[ErrorRateName, ...] = ("cer", "wer")
_P_VALUE_NOTE = "p is from a two-sided paired bootstrap test of the character errors of the test utterances."
_TOKENIZER_COLUMNS = {
    "size": "Tokens",
    "characters_per_token": "Characters a token",
    "tokens_per_word": "Tokens a word",
    "vocabulary_use": "Vocabulary use",
    "utf8_coverage": "UTF-8 coverage",
    "boundary_crossing": "Boundary crossing",
}


@dataclass(frozen=True)
class ScoredModel:
    """The scores of one run or baseline in one language."""

    language: str
    system: str
    directory: Path
    scores: ModelScores

    def read_character_errors(self) -> dict[str, int]:
        """Return the character errors of each test clip, by its file name in the prepared corpus."""
        rows = read_json_lines(self.directory / "evaluations" / f"{self.language}-test.jsonl")
        return {Path(row["audio_filepath"]).name: row["character_errors"] for row in rows}

    def compute_p_value(self, other: ScoredModel | None) -> float | None:
        """Return the p-value of a paired bootstrap test against `other`, or None if it is missing or this model."""
        if not other or other.directory == self.directory:
            return None
        errors = self.read_character_errors()
        other_errors = other.read_character_errors()
        # `evaluate` excludes clips that one of the models was trained on.
        names = [name for name in errors if name in other_errors]
        return run_paired_bootstrap([errors[name] for name in names], [other_errors[name] for name in names])


class SweepResults:
    """The stored results of a sweep, grouped by language and system."""

    def __init__(self, directory: SweepDirectory) -> None:
        self.record = directory.read_record()
        self.select_by: ErrorRateName = self.record["asked"]["select_by"]
        self.systems = self.record["systems"]
        data_paths = sorted(directory.languages_directory.glob("*/data.json"))
        self.script_by_language: dict[str, str] = {path.parent.name: read_json(path)["script"] for path in data_paths}
        self.baselines: list[str] = []
        self.unsupported: set[tuple[str, str]] = set()
        """Pairs of a language code and a baseline that does not support it."""
        self.runs: list[ScoredModel] = []
        self.selected: dict[str, dict[str, ScoredModel]] = {code: {} for code in self.script_by_language}
        """By language code and system: each baseline, each system's best run on dev, and the winner as `BEST`."""
        for code in self.selected:
            self._add_baselines(directory, code)
            for path, result in directory.read_run_results(code).items():
                for language, scores in result["scores"].items():
                    self.runs.append(ScoredModel(language, result["system"], path, scores))
        winners = {code: directory.select_winner(code, self.select_by) for code in self.selected}
        for run in sorted(self.runs, key=lambda run: run.scores["dev"][self.select_by]):
            self.selected[run.language].setdefault(run.system, run)
            if run.directory == winners[run.language]:
                self.selected[run.language][BEST] = run

    def get_test_error_rates(self, metric: ErrorRateName) -> ErrorRates:
        return {
            code: {system: model.scores["test"][metric] for system, model in models.items()}
            for code, models in self.selected.items()
        }

    def iterate_models(self, systems: Sequence[str]) -> Iterator[ScoredModel]:
        """Yield the selected model of each of `systems` that has one, language by language."""
        for models in self.selected.values():
            yield from (models[system] for system in systems if system in models)

    def _add_baselines(self, directory: SweepDirectory, code: str) -> None:
        for path, result in directory.read_baseline_results(code).items():
            name = get_model_name(result["system"]) if Path(result["system"]).is_absolute() else result["system"]
            if name not in self.baselines:
                self.baselines.append(name)
            if result["scores"]:
                self.selected[code][name] = ScoredModel(code, name, path, result["scores"][code])
            else:
                self.unsupported.add((code, name))


def build_table_page(path: Path) -> Page:
    """Return the report on the results table in `path`, which has the layout of the paper's."""
    error_rates = read_error_rates(path)
    columns = dict.fromkeys(name for row in error_rates["cer"].values() for name in row)
    systems = [name for name in columns if name in PAPER_SYSTEMS]
    baselines = [name for name in columns if name not in (*systems, BEST)]
    parts: list[Part] = [
        _build_statistics_table({"This table": (error_rates["cer"], baselines)}),
        _build_win_rate_table(error_rates, [*systems, BEST], baselines),
        Figures("Against Whisper", _render_reduction_charts(error_rates["cer"], {}, systems)),
    ]
    return Page(path.name, "The numbers are from this table. “best” is the better of simple and full.", parts)


def build_sweep_page(directory: SweepDirectory) -> Page:
    results = SweepResults(directory)
    error_rates: dict[str, ErrorRates] = {metric: results.get_test_error_rates(metric) for metric in _METRICS}
    paper_rates = read_error_rates()
    cer = error_rates["cer"]
    paper_cer = paper_rates["cer"]
    statistics_columns = {
        "Ours": (cer, results.baselines),
        "Paper, these languages": ({code: row for code, row in paper_cer.items() if code in cer}, PAPER_BASELINES),
        "Paper, all": (paper_cer, PAPER_BASELINES),
    }
    failure_rows = [
        [_get_language_name(failure["language"]), failure["task"], failure["cause"]]
        for failure in results.record["failures"]
    ]
    charts = [*_render_reduction_charts(cer, paper_cer, results.systems), *_render_compression_chart(results)]
    return Page(
        f"Sweep: {directory.path.resolve().name}",
        _describe_sweep(results),
        [
            Table("Failures", ["Language", "Task", "Cause"], failure_rows),
            _build_winner_table(results, paper_cer),
            Figures("Against Whisper", charts),
            _build_statistics_table(statistics_columns),
            *(_build_language_table(results, metric, paper_rates[metric]) for metric in _METRICS),
            _build_win_rate_table(error_rates, [*results.systems, BEST], results.baselines),
            _build_win_rate_table(paper_rates, ["simple", "full", BEST], PAPER_BASELINES, is_paper=True),
            *_build_ablation_parts(results),
            _build_corpus_table(results),
            _build_tokenizer_table(results),
            _build_latency_table(results),
            _build_run_table(results),
        ],
    )


def _get_language_name(code: str) -> str:
    return find_language(code).name


def _describe_sweep(results: SweepResults) -> str:
    arguments = results.record["asked"]
    run_count = len({run.directory for run in results.runs})
    time_limit = f", {arguments['minutes']:g} minutes each" if arguments["minutes"] else ""
    return (
        f"{run_count:,} runs from {get_model_name(arguments['base'])}{time_limit}. Error rates are in percent, on "
        f"test. Each system's run, and the winner (“best”), were selected by dev {results.select_by.upper()}. "
        "“whisper” is the base model without fine-tuning. Shaded columns are the paper's published numbers, for "
        "large-v3 on FLEURS and Common Voice."
    )


def _build_statistics_table(columns: Mapping[str, tuple[ErrorRates, Sequence[str]]]) -> Table:
    """`columns` has the CER and the baseline names of each column, by its title."""
    statistics = [compute_statistics(cer, baselines) for cer, baselines in columns.values()]
    rows: list[list[Cell]] = [[label, *(column[label] for column in statistics)] for label in statistics[0]]
    note = "A reduction is Whisper's CER divided by the system's."
    return Table("Statistics", ["Of the best system", *columns], rows, note)


def _build_winner_table(results: SweepResults, paper_cer: ErrorRates) -> Table:
    reductions = compute_reductions(results.get_test_error_rates("cer"), BEST)
    rows: list[dict[str, Cell]] = []
    for winner in results.iterate_models([BEST]):
        scores = winner.scores["test"]
        base = results.selected[winner.language].get(ZERO_SHOT)
        paper_row = paper_cer.get(winner.language, {})
        rows.append(
            {
                "Language": _get_language_name(winner.language),
                "Winner": winner.directory.name,
                "CER": scores["cer"],
                "CER, 95%": format_interval(scores["cer_interval"]),
                "WER": scores["wer"],
                "Whisper's CER": base.scores["test"]["cer"] if base else None,
                "Reduction": reductions.get(winner.language),
                "p": winner.compute_p_value(base),
                "Paper: best": paper_row.get(BEST),
                "Paper: Whisper": paper_row.get(ZERO_SHOT),
            }
        )
    return Table("Winners", list(rows[0]) if rows else [], [list(row.values()) for row in rows], _P_VALUE_NOTE)


def _build_language_table(results: SweepResults, metric: ErrorRateName, paper_rates: ErrorRates) -> Table:
    systems = [*results.systems, *results.baselines]
    paper_systems = [*PAPER_SYSTEMS, *PAPER_BASELINES]
    rows: list[list[Cell]] = [
        [
            _get_language_name(code),
            *("unsupported" if (code, system) in results.unsupported else row.get(system) for system in systems),
            *(paper_rates.get(code, {}).get(system) for system in paper_systems),
        ]
        for code, row in results.get_test_error_rates(metric).items()
    ]
    header = ["Language", *systems, *(f"Paper: {system}" for system in paper_systems)]
    return Table(f"{metric.upper()} by language", header, rows)


def _build_win_rate_table(
    error_rates: Mapping[str, ErrorRates], systems: list[str], baselines: Sequence[str], is_paper: bool = False
) -> Table:
    columns = list(product(systems, error_rates))
    baseline_groups = {name: [name] for name in baselines} | {"all": list(baselines)}
    rows = []
    for label, group in baseline_groups.items():
        counts = [count_wins(error_rates[metric], system, group) for system, metric in columns]
        rows.append([label, *(f"{win_count} of {language_count}" for win_count, language_count in counts)])
    prefix = "Paper: " if is_paper else ""
    header = ["Baseline", *(f"{prefix}{system}, {metric.upper()}" for system, metric in columns)]
    if is_paper:
        note = "Counted from the paper's Tables 7 and 8, which give fewer wins than its Table 1 states."
        return Table("Win rates in the paper", header, rows, note)
    note = "The languages with a lower error rate than the baseline's, of those in which the baseline was scored."
    return Table("Win rates", header, rows, note)


def _render_reduction_charts(cer: ErrorRates, paper_cer: ErrorRates, systems: list[str]) -> list[str]:
    def get_points(error_rates: ErrorRates) -> dict[str, tuple[float, float]]:
        return {
            _get_language_name(code): (row[ZERO_SHOT], row[BEST])
            for code, row in error_rates.items()
            if ZERO_SHOT in row and BEST in row
        }

    reductions = {system: list(compute_reductions(cer, system).values()) for system in [*systems, BEST]}
    reductions["the paper's best"] = list(compute_reductions(paper_cer, BEST).values())
    return [
        render_scatter_plot(get_points(cer), get_points(paper_cer), "Whisper's CER", "best CER", diagonal=True),
        render_box_plot(reductions, "CER reduction"),
    ]


def _render_compression_chart(results: SweepResults) -> Iterator[str]:
    """Plot CER reduction against tokenizer compression, if any system has a tokenizer of its own."""
    points = {}
    for model in results.iterate_models(results.systems):
        base = results.selected[model.language].get(ZERO_SHOT)
        cer = model.scores["test"]["cer"]
        if base and cer and "tokenizer" in model.scores:
            ratio = model.scores["tokenizer"]["characters_per_token"] / base.scores["tokenizer"]["characters_per_token"]
            if ratio != 1:
                points[f"{model.language} {model.system}"] = (ratio, base.scores["test"]["cer"] / cer)
    if points:
        yield render_scatter_plot(points, {}, "characters per token, relative to Whisper's", "CER reduction")


def _build_ablation_parts(results: SweepResults) -> Iterator[Part]:
    if len(results.systems) < 2:
        return
    cer_by_system = {
        system: [run.scores["test"]["cer"] for run in results.runs if run.system == system]
        for system in results.systems
    }
    yield Figures("Ablations", [render_box_plot(cer_by_system, "test CER of every run")])
    first_system = results.systems[0]
    rows: list[list[Cell]] = [
        [
            _get_language_name(model.language),
            model.system,
            model.directory.name,
            model.scores["test"]["cer"],
            model.compute_p_value(results.selected[model.language].get(first_system)),
            model.compute_p_value(results.selected[model.language].get(ZERO_SHOT)),
        ]
        for model in results.iterate_models(results.systems)
    ]
    header = ["Language", "System", "Run", "CER", f"p against {first_system}", "p against Whisper"]
    yield Table("Systems compared", header, rows, _P_VALUE_NOTE)


def _build_corpus_table(results: SweepResults) -> Table:
    rows: list[list[Cell]] = []
    for model in results.iterate_models(results.systems):
        sources = model.scores["test"]["sources"]
        if len(sources) > 1:
            for source, scores in sources.items():
                rows.append([_get_language_name(model.language), model.system, source, scores["cer"], scores["wer"]])
    return Table("By corpus", ["Language", "System", "Corpus", "CER", "WER"], rows)


def _build_tokenizer_table(results: SweepResults) -> Table:
    rows: list[list[Cell]] = [
        [
            _get_language_name(model.language),
            results.script_by_language[model.language],
            model.system,
            *(model.scores["tokenizer"][field] for field in _TOKENIZER_COLUMNS),
        ]
        for model in results.iterate_models([ZERO_SHOT, *results.systems])
        if "tokenizer" in model.scores
    ]
    note = "Measured on the test transcripts. The last three columns are in percent."
    return Table("Tokenizers", ["Language", "Script", "System", *_TOKENIZER_COLUMNS.values()], rows, note)


def _build_latency_table(results: SweepResults) -> Table:
    scripts = sorted(set(results.script_by_language.values()))
    rows: list[list[Cell]] = []
    for script, system in product([*scripts, "All"], [ZERO_SHOT, *results.systems]):
        latencies = []
        speed_ups = []
        for model in results.iterate_models([system]):
            base = results.selected[model.language].get(ZERO_SHOT)
            base_latency = base.scores.get("latency") if base else None
            latency = model.scores.get("latency")
            if latency and base_latency and script in (results.script_by_language[model.language], "All"):
                latencies.append((latency["milliseconds"], latency["tokens_per_second"], latency["tokens"]))
                speed_ups.append(base_latency["milliseconds"] / latency["milliseconds"])
        if latencies:
            medians = [float(median(column)) for column in zip(*latencies, strict=True)]
            rows.append([script, system, len(latencies), *medians, median(speed_ups)])
    header = ["Script", "System", "Languages", "Milliseconds an utterance", "Tokens a second", "Tokens", "Speed-up"]
    return Table("Latency", header, rows, "Medians over languages, with greedy decoding at batch size 1.")


def _build_run_table(results: SweepResults) -> Table:
    rows: list[list[Cell]] = [
        [
            _get_language_name(run.language),
            run.directory.name,
            *(scores[metric] for scores in (run.scores["dev"], run.scores["test"]) for metric in _METRICS),
        ]
        for run in results.runs
    ]
    return Table("All runs", ["Language", "Run", "Dev CER", "Dev WER", "Test CER", "Test WER"], rows)
