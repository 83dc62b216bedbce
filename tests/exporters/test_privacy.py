from dataclasses import replace

import pytest
from helpers import read_demo_rows

import buzzasr
from buzzasr.exporters import export as export_module
from buzzasr.exporters.privacy import remove_private_text
from buzzasr.models.serialization import load_bundle
from buzzasr.training import finalization

NAME = "ჭყღჯჰფჩ"
# The same letters in another order.
OTHER_NAME = "ჭყჩფჰჯღ"


@pytest.fixture(scope="module")
def run_directory(random_model_directory, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    lines = [row["text"] for row in read_demo_rows("train")] + [f"{NAME} და {NAME}"]
    (directory / "text.txt").write_text("\n".join(lines), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finalization, "should_keep_base", lambda _: False)
        settings = {"max_steps": 1, "dev_utterances": 1}
        buzzasr.train(
            corpus,
            language="ka",
            out=directory,
            base=random_model_directory,
            text=directory / "text.txt",
            settings=settings,
        )
    return directory


@pytest.fixture(autouse=True)
def _skip_parity_check(monkeypatch):
    monkeypatch.setattr(export_module, "_check_parity", lambda *_: None)


def compute_name_score_margin(model_directory):
    name_score, other_score = load_bundle(model_directory).lm.score_lines([NAME, OTHER_NAME])
    return name_score - other_score


def test_a_name_from_one_line_of_the_text_is_not_exported(run_directory, tmp_path, get_log_text):
    result = buzzasr.export(run_directory, to="transformers", out=tmp_path / "out")
    assert compute_name_score_margin(run_directory / "model") > 10
    assert abs(compute_name_score_margin(tmp_path / "out")) < 1
    assert "at least two lines of the text" in result.contents
    assert result.contents in get_log_text()
    assert result.contents in (tmp_path / "out" / "README.md").read_text("utf-8")


def test_private_text_is_exported_on_request_and_disclosed(run_directory, tmp_path):
    buzzasr.export(run_directory, to="transformers", out=tmp_path / "out", include_private_text=True)
    assert compute_name_score_margin(tmp_path / "out") > 10
    assert "a single line of the text" in (tmp_path / "out" / "README.md").read_text("utf-8")


def test_an_ngram_model_without_privacy_flags_is_not_exported(run_directory):
    bundle = load_bundle(run_directory / "model")
    assert remove_private_text(replace(bundle, lm=replace(bundle.lm, is_private=None))).lm is None


def test_overwriting_an_export_removes_its_ngram_model(run_directory, random_model_directory, tmp_path):
    buzzasr.export(run_directory, to="transformers", out=tmp_path / "out", include_private_text=True)
    buzzasr.export(random_model_directory, to="transformers", out=tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out" / "buzzasr" / "ngram.safetensors").exists()
