import pytest
from corpus_helpers import read_spans, read_texts, write_files

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus


def write_must_c(directory, splits=("train", "dev", "tst-COMMON")):
    for split in splits:
        segments = (
            "- {duration: 2.5, offset: 0.5, rW: 4, uW: 0, speaker_id: spk.1, wav: ted_1.wav}\n"
            "- duration: 1\n  offset: 4\n  speaker_id: 007\n  wav: ted_1.wav\n"
        )
        contents = {
            "wav/ted_1.wav": "",
            f"txt/{split}.yaml": segments,
            f"txt/{split}.en": f"{split} one\n{split} two\n",
            f"txt/{split}.de": "eins\nzwei\n",
        }
        write_files(directory / "en-de" / "data" / split, contents)
    return directory


def test_must_c_pairs_each_segment_with_its_transcript(tmp_path):
    expected = [("ted_1.wav", 0.5, 2.5, "tst-COMMON one"), ("ted_1.wav", 4, 1, "tst-COMMON two")]
    assert read_spans(write_must_c(tmp_path), "test") == expected


def test_must_c_keeps_speaker_ids_as_text(tmp_path):
    assert [row.speaker for row in load_corpus(write_must_c(tmp_path), "eng").splits["dev"]] == ["spk.1", "007"]


@pytest.mark.parametrize(("language", "cause"), [("deu", "is a translation"), ("quy", "Its texts end in: de, en")])
def test_must_c_never_reads_a_translation_as_the_transcript(tmp_path, language, cause):
    with pytest.raises(BuzzError, match=cause):
        load_corpus(write_must_c(tmp_path), language)


def test_text_column_names_the_suffix_of_an_iwslt_transcript(tmp_path):
    assert read_texts(write_must_c(tmp_path, ["train"]), "sco", text_column="en") == {
        "train": ["train one", "train two"]
    }


@pytest.mark.parametrize(("text", "cause"), [("one\n", "fewer lines"), ("one\ntwo\nthree\n", "more lines")])
def test_iwslt_needs_one_line_for_each_segment(tmp_path, text, cause):
    write_files(write_must_c(tmp_path), {"en-de/data/dev/txt/dev.en": text})
    with pytest.raises(BuzzError, match=cause):
        load_corpus(tmp_path, "eng")


def test_two_iwslt_training_sets_are_ambiguous(tmp_path):
    with pytest.raises(BuzzError, match="could each be the train"):
        load_corpus(write_must_c(tmp_path, ["train", "train_full"]), "eng")


def test_an_iwslt_split_without_transcripts_is_reported(tmp_path, get_log_text):
    (write_must_c(tmp_path) / "en-de/data/tst-COMMON/txt/tst-COMMON.en").unlink()
    assert read_texts(tmp_path).keys() == {"train", "dev"}
    assert "tst-COMMON.yaml has no transcripts" in get_log_text()


def test_iwslt_segments_in_a_stamped_table(tmp_path):
    for split in ("train", "test-2024"):
        contents = {"wav/a.wav": "", "stamped.tsv": "wav/a.wav\t0\t2.5\n", "txt/a.or": split, "txt/a.hi": "other"}
        write_files(tmp_path / split, contents)
    assert read_spans(tmp_path, "test", "ory") == [("a.wav", 0, 2.5, "test-2024")]
