"""A full disk, and inputs past the stated limits."""

import resource
import tracemalloc
import zipfile
from contextlib import contextmanager

import pytest
from helpers import TINY, create_tone, write_wav

import buzzasr
from buzzasr import BuzzError
from buzzasr.cli.main import main
from buzzasr.corpus.readers import tables
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import MAX_LINE_CHARACTERS


@contextmanager
def limit_file_size(size):
    """Writing fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "size"),
    [
        ("train {corpus} -l ka --base {model} --recipe full --set max_steps=2", 100_000),
        ("train {corpus} -l ka --base {model} --recipe full --set max_steps=2", 5_000_000),
        ("export {model} --to transformers", 5_000_000),
        ("export {model} --to ggml", 100_000),
        ("data prepare {corpus} -l ka", 20_000),
    ],
)
def test_a_full_disk_gives_an_error_and_no_partial_output(
    random_model_directory, corpus, tmp_path, capsys, command, size
):
    arguments = [
        *command.format(model=random_model_directory, corpus=corpus).split(),
        "--out",
        str(out := tmp_path / "out"),
    ]
    with limit_file_size(size), pytest.raises(SystemExit, match=r"(?i)too large.*(disk space)"):
        main(arguments)
    assert not list(tmp_path.rglob(".partial-*"))
    assert not (out / "model" if command.startswith("train") else out).exists()
    if command.startswith("train"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(arguments)


@pytest.mark.slow
def test_inputs_past_the_limits_are_refused_in_little_memory(tmp_path, monkeypatch):
    with (tmp_path / "a.csv").open("w") as file:
        file.writelines("a" * MAX_LINE_CHARACTERS for _ in range(10))
    (tmp_path / "long.txt").write_text("word\n" * 600_000)
    monkeypatch.setattr(tables, "MAX_XLSX_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("sheet", " " * 2000)
    (tmp_path / "plan.toml").write_text(f'languages = "all"\nsystems = [{{ name = "a", seeds = {[*range(1000)]} }}]')
    # The lazy imports must not count towards the peak.
    check = buzzasr.data.check
    align = buzzasr.data.align
    sweep = buzzasr.sweep
    clip = write_wav(tmp_path / "a.wav", create_tone(1))
    tracemalloc.start()
    for call, cause in [
        (lambda: check(tmp_path / "a.csv", language="ka"), "Add line breaks"),
        (lambda: check(tmp_path / "a.xlsx", language="ka"), "unpacks to over"),
        (lambda: buzzasr.score(tmp_path / "a.csv", tmp_path / "a.csv", language="ka"), "characters"),
        (lambda: align("none", clip, tmp_path / "long.txt", out=tmp_path / "out"), "Split it"),
        (lambda: sweep(tmp_path / "plan.toml", dry_run=True), "over 100,000 runs"),
    ]:
        with pytest.raises(BuzzError, match=cause):
            call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * MAX_LINE_CHARACTERS


@pytest.mark.network
def test_a_hub_download_prints_no_progress_bar_into_a_log(capfd):
    resolve_model_directory(TINY)
    assert "Fetching" not in capfd.readouterr().err
