import bz2
import gzip
import lzma

import pytest

from buzzasr import BuzzError
from buzzasr.utils.io import read_lines, replace_atomically


@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".GZ", gzip.compress), (".xz", lzma.compress), (".bz2", bz2.compress)]
)
def test_bom_crlf_and_compression_read_like_a_clean_file(tmp_path, suffix, compress):
    (path := tmp_path / f"a.txt{suffix}").write_bytes(compress("\ufeffა\r\nბ\u2028გ\r\n".encode()))
    assert list(read_lines(path)) == [(1, "ა"), (2, "ბ\u2028გ")]


@pytest.mark.parametrize(
    ("content", "line"), [(b"ok\ncaf\xe9\n", 2), ("ok".encode("utf-16"), 1), ("ok".encode("utf-16-le"), 1)]
)
def test_another_encoding_is_refused_at_its_line(tmp_path, content, line):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(BuzzError, match=f"line {line}: not UTF-8"):
        list(read_lines(path))


def test_a_truncated_archive_is_rejected(tmp_path):
    (path := tmp_path / "a.xz").write_bytes(lzma.compress(b"line\n" * 1000)[:40])
    with pytest.raises(BuzzError, match="complete"):
        list(read_lines(path))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def write_and_interrupt():
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
