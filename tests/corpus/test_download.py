"""The real hub client, against a mock server on loopback."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import pyarrow as pa
import pytest
from corpus_helpers import write_files
from helpers import create_tone, read_demo_rows, write_fleurs, write_wav
from huggingface_hub import constants
from pyarrow import parquet

from buzzasr import BuzzError
from buzzasr.corpus import download
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.text import FishFood
from buzzasr.text.languages import find_language

REVISION = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.split("?")[0].strip("/").split("/"):
            case ["api", _, owner, name, *_] if (self.server.root / owner / name).is_dir():
                self.send_listing(f"{owner}/{name}")
            case _ if self.server.error_status:
                self.send_body(self.server.error_status, b"{}")
            case ["datasets", owner, name, _, revision, *path_parts] if revision == REVISION:
                self.send_range(f"{owner}/{name}", "/".join(path_parts))
            case _:
                self.send_body(404, b"{}")

    def send_listing(self, repo_id):
        directory = self.server.root / repo_id
        paths = [path for path in directory.rglob("*") if path.is_file()]
        siblings = [
            {"rfilename": path.relative_to(directory).as_posix(), "size": path.stat().st_size} for path in paths
        ]
        info = {"id": repo_id, "sha": REVISION, "siblings": siblings, "cardData": self.server.card}
        self.send_body(200, json.dumps(info).encode())

    def send_range(self, repo_id, name):
        if len(self.server.served_ranges) >= self.server.max_range_count:
            self.send_body(404, b"{}")
            return
        start, end = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
        self.server.served_ranges.append((name, start))
        self.send_body(206, (self.server.root / repo_id / name).read_bytes()[start : end + 1])

    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root = tmp_path / "hub"
        server.served_ranges = []
        server.max_range_count = math.inf
        server.card = {"license": "mit"}
        server.error_status = None
        write_fleurs(server.root / "google/fleurs/data/ka_ge", packed=True)
        text = "".join(f"{row['text']}\n" for row in read_demo_rows("train"))
        write_files(server.root, {"goldfish-models/fish-food/kat_geor.txt": text})
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(download, "_STREAM_CHUNK_BYTES", 1000)
        monkeypatch.setattr(download, "_DOWNLOAD_CHUNK_BYTES", 500)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def load_fleurs_test_split():
    return load_corpus("fleurs", "kat", audio_splits=["test"])


def test_an_interrupted_download_resumes(hub):
    hub.max_range_count = 4
    with pytest.raises(BuzzError, match="Repeat the command"):
        load_fleurs_test_split()
    hub.max_range_count = math.inf
    corpus = load_fleurs_test_split()
    assert len(hub.served_ranges) == len(set(hub.served_ranges)) > 4
    assert all(utterance.audio.is_file() for utterance in corpus.splits["test"])


def test_only_the_audio_of_the_requested_splits_is_downloaded(hub):
    load_fleurs_test_split()
    names = {name.split("/")[-1] for name, _ in hub.served_ranges}
    assert names == {"train.tsv", "dev.tsv", "test.tsv", "test.tar.gz"}


def test_a_cached_data_set_loads_without_the_hub(hub):
    corpus = load_fleurs_test_split()
    hub.root = hub.root / "missing"
    assert load_fleurs_test_split() == corpus


def test_only_the_consumed_lines_of_fish_food_are_downloaded(hub):
    lines = list(islice(FishFood(find_language("ka")).iterate_lines(), 20))
    assert lines == [row["text"] for row in read_demo_rows("train", 20)]
    assert len(hub.served_ranges) == 2


def test_a_partly_streamed_file_is_not_downloaded_again(hub):
    source = FishFood(find_language("ka"))
    list(islice(source.iterate_lines(), 20))
    assert list(source.iterate_lines()) == [*(row["text"] for row in read_demo_rows("train")), ""]
    assert len(hub.served_ranges) == len(set(hub.served_ranges))


@pytest.fixture
def parquet_dataset(hub, tmp_path):
    """The data set me/speech. Each of its configurations has one row, whose text is the configuration's name."""
    clip = {"bytes": write_wav(tmp_path / "a.wav", create_tone(0.2)).read_bytes(), "path": None}
    for config_name in ("ka", "clean"):
        directory = hub.root / "me" / "speech" / config_name
        directory.mkdir(parents=True)
        table = pa.table({"audio": [clip], "sentence": [config_name]})
        parquet.write_table(table, directory / "train-00000-of-00001.parquet")


@pytest.mark.parametrize(("name", "expected"), [("me/speech", "ka"), ("me/speech:clean", "clean")])
def test_the_language_or_the_name_selects_the_configuration(parquet_dataset, name, expected):
    assert [row.text for row in load_corpus(name, "kat").splits["train"]] == [expected]


def test_the_card_gives_the_licence(parquet_dataset):
    assert load_corpus("me/speech", "kat").licences == {"speech": "mit"}


@pytest.mark.parametrize(
    ("name", "language", "cause"), [("me/speech", "amh", "me/speech:NAME"), ("me/none", "kat", "Could not download")]
)
def test_an_unknown_configuration_or_data_set_is_refused(parquet_dataset, name, language, cause):
    with pytest.raises(BuzzError, match=cause):
        load_corpus(name, language)


@pytest.mark.parametrize("is_in_listing", [True, False], ids=["listing", "README"])
def test_only_the_files_in_the_card_are_downloaded(hub, is_in_listing):
    directory = hub.root / "me" / "speech" / "data"
    directory.mkdir(parents=True)
    for name in ("ka-a", "ka-holdout", "hy-a"):
        parquet.write_table(pa.table({"file": ["a.wav"], "text": [name]}), directory / f"{name}.parquet")
    data_files = [{"split": "train", "path": "data/ka-a*"}, {"split": "test", "path": "data/ka-holdout*"}]
    configs = [{"config_name": "ka", "data_files": data_files}, {"config_name": "hy", "data_files": "data/hy-*"}]
    if is_in_listing:
        hub.card["configs"] = configs
    else:
        (directory.parent / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    splits = load_corpus("me/speech", "kat").splits
    assert [[row.text for row in rows] for rows in splits.values()] == [["ka-a"], [], ["ka-holdout"]]
    assert "data/hy-a.parquet" not in dict(hub.served_ranges)


def test_audio_that_a_parquet_row_names_is_downloaded(hub):
    directory = hub.root / "me" / "speech" / "data"
    directory.mkdir(parents=True)
    source = write_wav(directory.parent / "a.wav", create_tone(0.1))
    table = pa.table({"audio": [{"bytes": None, "path": "a.wav"}], "text": ["one"]})
    parquet.write_table(table, directory / "train.parquet")
    [row] = load_corpus("me/speech", "kat").splits["train"]
    assert row.audio.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_data_set_asks_to_log_in(hub, status):
    hub.error_status = status
    with pytest.raises(BuzzError, match="log in with `hf auth login`") as error:
        load_corpus("fleurs", "kat")
    assert "Repeat" not in str(error.value)


def test_training_without_a_corpus_uses_fleurs_and_fish_food_and_records_their_licences(
    train_random_model, hub, tmp_path, get_log_text
):
    write_fleurs(hub.root / "google/fleurs/data/ka_ge", packed=True, words=("ერთი", "ორი"))
    summary = train_random_model(corpus=())
    assert summary.data["sources"] == {"fleurs": "FLEURS, CC BY 4.0"}
    assert summary.data["text_files"] == ["fish-food"]
    assert "CC BY-NC-SA" in get_log_text()
    assert "CC BY-NC-SA" in (tmp_path / "run" / "model" / "README.md").read_text("utf-8")
