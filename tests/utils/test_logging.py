from itertools import count
from types import SimpleNamespace

import pytest

from buzzasr.utils.logging import create_progress_bar, track_progress


@pytest.fixture(autouse=True)
def fake_clock(monkeypatch):
    monkeypatch.setattr("buzzasr.utils.logging.time", SimpleNamespace(monotonic=count(step=25).__next__))
    monkeypatch.setattr("buzzasr.utils.logging._handler.last_emit_time", 0)


def test_a_progress_bar_is_logged_each_minute_when_output_is_redirected(get_log_text):
    with create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Transcribing", total=10)
        for completed in range(1, 8):
            progress_bar.update(task, completed=completed)
    assert get_log_text().count("Transcribing") == 2
    assert "Transcribing: 30%, 0:02:55 left." in get_log_text()


def test_progress_is_logged_each_minute_when_output_is_redirected(get_log_text):
    assert list(track_progress(range(4), "Encoding")) == [0, 1, 2, 3]
    assert get_log_text().count("Encoding") == 1
    assert "Encoding: 2 of 4." in get_log_text()
