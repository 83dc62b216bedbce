"""Downloaded Hugging Face data sets. test_download.py covers those on the hub."""

import pyarrow as pa
import pytest
import yaml
from corpus_helpers import read_texts
from helpers import write_rows
from pyarrow import parquet

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus


def write_dataset(directory, configs, names):
    """Each file has one row, whose text is the file's name without its suffix."""
    for name in names:
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        record = {"file": f"{name}.wav", "text": name.rpartition(".")[0]}
        if path.suffix == ".parquet":
            parquet.write_table(pa.Table.from_pylist([record]), path)
        elif path.suffix == ".csv":
            path.write_text(f"file,text\n{record['file']},{record['text']}\n")
        else:
            write_rows(path, [record])
    (directory / "README.md").write_text(f"---\n{yaml.safe_dump({'license': 'mit', 'configs': configs})}---\n# Title")
    return directory


def create_config(name, patterns, **fields):
    data_files = [{"split": split, "path": path} for split, path in patterns.items()]
    return {"config_name": name, "data_files": data_files} | fields


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_the_card_assigns_files_to_splits(tmp_path, suffix):
    config = create_config("default", {"train": ["data/a-*", "data/test_like.*"], "test": "**/holdout.*"})
    names = [f"data/{stem}.{suffix}" for stem in ("a-0", "a-1", "test_like", "holdout", "unlisted")]
    assert read_texts(write_dataset(tmp_path, [config], names)) == {
        "train": ["data/a-0", "data/a-1", "data/test_like"],
        "test": ["data/holdout"],
    }


@pytest.fixture
def multilingual_directory(tmp_path):
    configs = [create_config(name, {"train": f"data/{name}-*"}) for name in ("Georgian", "hy", "all")]
    configs[1]["default"] = True
    return write_dataset(tmp_path, configs, ["data/Georgian-train.parquet", "data/hy-train.parquet"])


def test_the_language_selects_the_configuration(multilingual_directory):
    assert read_texts(multilingual_directory, "kat") == {"train": ["data/Georgian-train"]}


def test_a_configuration_can_be_named_after_the_directory(multilingual_directory):
    assert read_texts(f"{multilingual_directory}:hy", "hyw") == {"train": ["data/hy-train"]}


def test_a_default_configuration_in_another_language_is_not_used(multilingual_directory):
    with pytest.raises(BuzzError, match="has the configurations Georgian, hy, all"):
        read_texts(multilingual_directory, "amh")


def test_a_configuration_that_was_not_downloaded_is_refused(multilingual_directory):
    (multilingual_directory / "data" / "Georgian-train.parquet").unlink()
    with pytest.raises(BuzzError, match=r"Georgian .* has no table here"):
        read_texts(multilingual_directory, "kat")


@pytest.mark.parametrize("has_card", [True, False])
def test_librispeech_on_the_hub_keeps_all_its_subsets(tmp_path, has_card):
    subsets = ["train.clean.100", "train.other.500", "validation.clean", "test.clean"]
    configs = [
        create_config("all", {subset: f"all/{subset}/*.parquet" for subset in subsets}, default=True),
        create_config("clean", {"train.100": "clean/train.100/*.parquet"}),
    ]
    write_dataset(tmp_path, configs if has_card else None, [f"all/{subset}/0000.parquet" for subset in subsets])
    assert {split: len(texts) for split, texts in read_texts(tmp_path).items()} == {"train": 2, "dev": 1, "test": 1}


def test_a_split_of_another_name_is_reported_and_not_trained_on(tmp_path, get_log_text):
    write_dataset(tmp_path, [create_config("default", {"train": "a.*", "holdout": "b.*"})], ["a.parquet", "b.parquet"])
    assert read_texts(tmp_path) == {"train": ["a"]}
    assert "splits holdout are not train, dev or test" in get_log_text()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"data_files": "x/*"}, {"train": ["x/test", "x/train"]}),
        ({"data_files": ["train.*"], "data_dir": "x"}, {"train": ["x/train"]}),
        ({"data_dir": "x"}, {"train": ["x/train"], "test": ["x/test"]}),
        (create_config("default", {"armenian": "y/*", "georgian": "x/train.*"}), {"train": ["x/train"]}),
    ],
)
def test_every_form_of_data_files_is_read(tmp_path, config, expected):
    write_dataset(tmp_path, [config], ["x/train.parquet", "x/test.parquet", "y/train.parquet"])
    assert read_texts(tmp_path, "kat") == expected


@pytest.mark.parametrize(
    ("configs", "cause"),
    [
        ([create_config("default", {"train": "*", "test": "a.*"})], r"puts a\.parquet in train and in test"),
        ([{"data_files": [{"split": "train"}]}], r"README\.md: `configs` is not a list"),
        ("text", r"README\.md: `configs` is not a list"),
    ],
)
def test_an_inconsistent_card_is_refused(tmp_path, configs, cause):
    with pytest.raises(BuzzError, match=cause):
        read_texts(write_dataset(tmp_path, configs, ["a.parquet"]))


def test_the_card_gives_the_licence(multilingual_directory):
    assert list(load_corpus(multilingual_directory, "kat").licences.values()) == ["mit"]


@pytest.mark.parametrize("pattern", ["*.wav", "*"])
@pytest.mark.parametrize("has_one_table", [True, False])
def test_the_card_of_an_audiofolder_assigns_its_audio_files(tmp_path, pattern, has_one_table):
    patterns = {"train": f"a/{pattern}", "test": f"b/{pattern}", "holdout": f"c/{pattern}"}
    write_dataset(tmp_path, [create_config("default", patterns)], [])
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.wav").touch()
        if not has_one_table:
            write_rows(tmp_path / name / "metadata.jsonl", [{"file_name": "1.wav", "text": name}])
    if has_one_table:
        write_rows(tmp_path / "metadata.jsonl", [{"file_name": f"{name}/1.wav", "text": name} for name in "abc"])
    assert read_texts(tmp_path) == {"train": ["a"], "test": ["b"]}
