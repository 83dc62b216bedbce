import io
import tarfile

import pytest
from corpus_helpers import read_spans, read_utterances, write_files
from helpers import create_tone, write_wav

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus

SENTENCES = ['"Yes, he said', "NA", '"007"']


def write_common_voice(directory, locale="ka", **tables):
    """Each keyword is the name of a table, with the indices of its clips."""
    (directory / "clips").mkdir(parents=True)
    for name, indices in tables.items():
        rows = [f"s{index}\t{index}.mp3\t{SENTENCES[index % 3]} {index}\t{locale}" for index in indices]
        (directory / f"{name}.tsv").write_text("\n".join(["client_id\tpath\tsentence\tlocale", *rows]))
        for index in indices:
            write_wav(directory / "clips" / f"{index}.mp3", create_tone(1 + index / 100))
    return directory


@pytest.fixture
def release(tmp_path):
    return write_common_voice(tmp_path / "release", train=range(3), dev=[], test=[3], validated=range(5))


def test_quotes_are_part_of_the_text(release):
    assert [row.text for row in read_utterances(release)] == [f"{text} {index}" for index, text in enumerate(SENTENCES)]


def test_an_empty_table_gives_an_empty_split(release):
    assert read_utterances(release, "dev") == []


def test_the_client_id_is_the_speaker(release):
    assert [row.speaker for row in read_utterances(release, "test")] == ["s3"]


def test_validated_is_read_without_the_held_out_sentences(release):
    assert [row.audio.stem for row in read_utterances(release / "validated.tsv")] == ["0", "1", "2", "4"]


def test_validated_is_train_if_there_is_no_train_table(tmp_path):
    assert len(read_utterances(write_common_voice(tmp_path, validated=range(4)))) == 4


@pytest.fixture
def locale_directories(tmp_path):
    return [write_common_voice(tmp_path / locale, locale, train=[0]) for locale in ("ka", "hy-AM")]


def test_corpora_of_different_locales_keep_their_languages(locale_directories):
    assert [(row.source, row.language) for row in read_utterances(locale_directories)] == [
        ("ka", "kat"),
        ("hy-AM", "hye"),
    ]


def test_a_single_locale_does_not_override_the_language(locale_directories):
    assert [row.language for row in read_utterances(locale_directories[1], language="hyw")] == ["hyw"]


def test_the_language_selects_the_directory_of_its_locale(locale_directories, tmp_path):
    assert read_utterances(tmp_path, language="hye")[0].audio.parts[-3] == "hy-AM"


@pytest.fixture
def archive(tmp_path):
    """A release of 20 clips of 1 s, after members whose paths lead outside of the archive."""
    directory = write_common_voice(tmp_path / "cv-corpus" / "ka", train=range(20), other=[30])
    durations = "".join(f"{index}.mp3\t1000\n" for index in range(20))
    (directory / "clip_durations.tsv").write_text(f"clip\tduration[ms]\n{durations}")
    with tarfile.open(tmp_path / "any.tar.gz", "w:gz") as tar:
        for name in ("../../../escaped.txt", str(tmp_path / "escaped.txt"), "..\\..\\..\\escaped.txt"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
        link = tarfile.TarInfo("cv-corpus/ka/clips")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path)
        tar.addfile(link)
        tar.add(directory, "cv-corpus/ka")
    return tmp_path / "any.tar.gz"


def test_only_the_sampled_clips_are_extracted(archive, data_cache):
    rows = read_utterances(archive, max_common_voice_hours=5.5 / 3600)
    assert len(rows) == 5
    assert sorted(data_cache.rglob("*.mp3")) == sorted(row.audio for row in rows)


def test_no_member_is_extracted_outside_of_the_cache(archive, tmp_path):
    read_utterances(archive)
    assert not [*tmp_path.rglob("escaped.txt"), *tmp_path.glob("*.mp3")]


def test_a_truncated_archive_is_refused(archive, tmp_path):
    (tmp_path / "truncated.tar.gz").write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(BuzzError, match="not a complete tar archive"):
        read_utterances(tmp_path / "truncated.tar.gz")


@pytest.fixture
def spontaneous_corpus(tmp_path):
    lines = ["client_id\taudio_id\taudio_file\tduration_ms\tprompt\ttranscription\tlanguage\tsplit"]
    for index, split in enumerate(["train", "test", "unassigned", ""]):
        lines.append(f's{index}\t{index}\t{index}.mp3\t1500\t"Why\tsaid {index} [noise]\tBahasa Malay\t{split}')
    write_files(tmp_path, {"ss-corpus-ms-MY.tsv": "\n".join(lines), "audios/0.mp3": "", "audios/1.mp3": ""})
    write_files(tmp_path, {"ss-reported-audios-ms-MY.tsv": "audio_file\tprompt\treason\n9.mp3\tWhy\tother"})
    return load_corpus(tmp_path, "msa")


def test_spontaneous_speech_rows_have_their_audio_text_speaker_and_language(spontaneous_corpus, tmp_path):
    assert read_spans(tmp_path, language="msa") == [("0.mp3", None, 1.5, "said 0")]
    assert [(row.speaker, row.language) for row in spontaneous_corpus.splits["test"]] == [("s1", "msa")]


def test_spontaneous_speech_excludes_unvalidated_rows(spontaneous_corpus):
    assert [problem.kind for problem in spontaneous_corpus.excluded] == ["unassigned"] * 2


def test_spontaneous_speech_has_a_default_licence(spontaneous_corpus):
    assert list(spontaneous_corpus.licences.values()) == ["Common Voice Spontaneous Speech, CC0 1.0"]


@pytest.mark.parametrize(
    ("header", "files", "expected"),
    [
        ("client_id\tpath\tsentence", {}, "Common Voice, CC0 1.0"),
        ("client_id\tpath\tsentence", {"LICENSE": "CC BY-NC 4.0\n"}, "CC BY-NC 4.0"),
        ("client_id\tpath\tsentence", {"en/README.md": "---\nlicense: cc-by-4.0\n---\n"}, "cc-by-4.0"),
        ("id\tpath\tsentence", {}, None),
    ],
)
def test_a_corpus_in_common_voice_layout_has_its_own_licence(tmp_path, header, files, expected):
    write_files(tmp_path, {"en/train.tsv": f"{header}\ns\ta.mp3\tone\n", "en/clips/a.mp3": ""} | files)
    assert list(load_corpus(tmp_path, "eng").licences.values()) == [expected]


def test_times_and_splits_count_in_a_table_that_resembles_common_voice(tmp_path):
    content = "path\tsentence\tstart\tend\tsplit\na.wav\tone\t1\t3\ttrain\na.wav\ttwo\t4\t6\ttest\n"
    write_files(tmp_path, {"clips/a.wav": "", "train.tsv": content})
    assert read_spans(tmp_path, "test") == [("a.wav", 4, 2, "two")]
