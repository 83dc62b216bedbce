"""The page, in headless Chromium."""

import json
import re
import shutil
import threading

import numpy as np
import pysubs2
import pytest
from fake_backend import create_fake_driver, make_speech
from fake_model import patch_vad, write_fake_model
from helpers import compute_cer, join_clips, read_demo_clips, read_demo_rows, write_wav
from live_helpers import encode_stream
from playwright.sync_api import expect, sync_playwright
from server_helpers import run_server_thread, wait_for_active_requests

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
REFERENCE = " ".join(row["text"] for row in read_demo_rows("test", 2))
API_KEY = "sécret (1)"
TEXT = "hello world"
# Records each track that the page opens.
TRACK_MICROPHONES = """
window.tracks = [];
const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (constraints) => {
  const stream = await getUserMedia(constraints);
  tracks.push(...stream.getTracks());
  return stream;
};
"""

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="no Chromium on the path"), pytest.mark.slow]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("audio") / "talk.wav", join_clips(read_demo_clips("test", 2), 2.5)[0])


@pytest.fixture
def tones_path(tmp_path):
    return write_wav(tmp_path / "tones.wav", join_clips([make_speech(TEXT)] * 20, 1)[0])


@pytest.fixture(scope="module")
def browser(recording_path):
    microphone_flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    arguments = [*microphone_flags, f"--use-file-for-fake-audio-capture={recording_path}", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


@pytest.fixture(scope="module")
def fake_model_directory(tmp_path_factory):
    return write_fake_model(tmp_path_factory.mktemp("models") / "georgian", {"kat": "ka"})


@pytest.fixture
def fake_url(fake_model_directory, monkeypatch):
    patch_vad(monkeypatch)
    with run_server_thread(fake_model_directory, create_fake_driver()) as url:
        yield url


def choose_file(page, path):
    page.get_by_label("Audio or video").set_input_files(path)


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Tab")


def expect_status(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def get_player_property(page, name):
    return page.locator("audio").evaluate(f"player => player.{name}")


def test_an_upload_is_displayed_played_and_downloaded_with_no_external_request(page, multi_model_url, recording_path):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(multi_model_url)
    enter_key(page, "secret")
    page.get_by_label("Model").select_option("georgian")
    choose_file(page, recording_path)
    expect_status(page, "Done")
    expect(page.locator("li")).to_have_count(2)
    displayed_text = " ".join(page.locator("li p").all_inner_texts())
    assert compute_cer([REFERENCE], [displayed_text]) < 35

    page.locator("li button").last.click()
    expect(page.locator("li").last).to_have_attribute("aria-current", "true")
    with page.expect_download() as download:
        page.get_by_text("SRT").click()
    assert download.value.suggested_filename == "talk.srt"
    cues = pysubs2.load(download.value.path(), format_="srt")
    assert " ".join(cue.plaintext for cue in cues).split() == displayed_text.split()
    assert all(url.removeprefix("blob:").startswith(multi_model_url) for url in requested_urls)


def test_the_microphone_gets_live_captions_and_then_a_transcript(page, single_model_url):
    page.goto(single_model_url)
    click_button(page, "Record")
    caption = page.locator("li:not(.partial) p").first
    expect(caption).to_have_text(re.compile("[ა-ჰ]{3}"))
    expect_status(page, "Recording…")
    click_button(page, "Stop")
    expect_status(page, "Language: georgian")
    expect(page.locator("li button").first).to_be_visible()


def test_an_undecodable_file_shows_the_error(page, fake_url):
    page.goto(fake_url)
    choose_file(page, __file__)
    expect_status(page, "The upload")


def test_segments_are_displayed_as_plain_text_in_their_own_direction(page, fake_url, tones_path):
    texts = ["مرحبا بالعالم.", "<b>plain</b>"]
    events = [{"type": "transcript.text.delta", "start": 0, "end": 1, "delta": text} for text in texts]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/transcriptions", lambda route: route.fulfill(body=body))
    page.goto(fake_url)
    choose_file(page, tones_path)
    expect(page.locator("li p")).to_have_text(texts)
    assert page.locator("li p").evaluate_all("all => all.map(p => getComputedStyle(p).direction)") == ["rtl", "ltr"]
    expect_status(page, "ended before the transcript was complete")


def test_segments_and_progress_appear_before_the_end_and_cancel_ends_the_request(
    page, fake_model_directory, tmp_path, monkeypatch
):
    resume_event = threading.Event()

    def recognize(clip):
        if len(clip) > 4 * 16_000:
            resume_event.wait(60)
        return TEXT

    # Each chunk is then its own batch.
    monkeypatch.setattr("buzzasr.inference.batching._MAX_BATCH_SECONDS", {"cpu": 1})
    patch_vad(monkeypatch)
    samples, _ = join_clips([make_speech(TEXT), make_speech(5 * TEXT), make_speech(TEXT)], 1)
    with run_server_thread(fake_model_directory, create_fake_driver(recognize=recognize)) as url:
        try:
            page.goto(url)
            choose_file(page, write_wav(tmp_path / "a.wav", samples))
            expect(page.locator("li p")).to_have_text([TEXT])
            assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 0.5
            click_button(page, "Cancel")
            expect_status(page, "Cancelled")
        finally:
            resume_event.set()
        wait_for_active_requests(url, 0)
        expect(page.locator("li p")).to_have_text([TEXT])


def test_each_failure_names_its_cause_and_can_be_retried(page, fake_url, tones_path):
    page.goto(fake_url)
    page.route("**/transcriptions", lambda route: route.abort(), times=1)
    choose_file(page, tones_path)
    expect_status(page, "The server cannot be reached")
    page.route("**/transcriptions", lambda route: route.fulfill(status=502, body="<html>Bad gateway"), times=1)
    choose_file(page, tones_path)
    expect_status(page, "A proxy in front of the server answered with HTTP status 502")
    click_button(page, "Retry")
    expect_status(page, "Done")


def test_a_file_is_transcribed_once_the_right_key_is_entered(page, fake_model_directory, tones_path, monkeypatch):
    patch_vad(monkeypatch)
    with run_server_thread(fake_model_directory, create_fake_driver(recognize=lambda _: TEXT), API_KEY) as url:
        page.goto(url)
        choose_file(page, tones_path)
        expect_status(page, "Enter this server's API key")
        enter_key(page, "wrong ✓")
        expect_status(page, "This API key is wrong")
        enter_key(page, f" {API_KEY}")
        expect_status(page, "Done")
        with page.expect_websocket() as websocket_info:
            click_button(page, "Record")
        websocket_info.value.wait_for_event("framereceived")
        expect_status(page, "Recording…")


def test_a_refused_microphone_shows_the_remedy(page, fake_url):
    refusal = "Promise.reject(new DOMException('Permission denied', 'NotAllowedError'))"
    page.add_init_script(f"navigator.mediaDevices.getUserMedia = () => {refusal}")
    page.goto(fake_url)
    click_button(page, "Record")
    expect_status(page, "Allow it in the browser's site settings")


def test_a_recording_releases_the_microphone_and_is_not_lost_unasked(page, fake_url, tones_path):
    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.dismiss()))
    page.add_init_script(TRACK_MICROPHONES)
    page.route("**/transcriptions", lambda route: route.abort())
    page.goto(fake_url)
    page.get_by_role("button", name="Record").dblclick()
    expect_status(page, "Recording")
    choose_file(page, tones_path)
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    page.wait_for_timeout(300)
    click_button(page, "Stop")
    expect_status(page, "The server cannot be reached")
    assert page.evaluate("tracks.map(track => track.readyState)") == ["ended"]

    with page.expect_event("dialog"):
        choose_file(page, tones_path)
    assert dialog_types == ["beforeunload", "confirm"]
    with page.expect_download() as download:
        page.get_by_text("Save the recording").click()
    assert download.value.suggested_filename == "recording.webm"
    assert download.value.path().stat().st_size > 0


def test_a_format_that_the_browser_cannot_play_gets_a_message(page, fake_url, tmp_path):
    path = tmp_path / "tones.aiff"
    path.write_bytes(encode_stream(make_speech(TEXT), "aiff", "pcm_s16be"))
    page.goto(fake_url)
    choose_file(page, path)
    page.locator("li button").first.click()
    expect(page.get_by_text("cannot play")).to_be_in_viewport()


def test_on_a_phone_a_late_segment_stops_at_its_end_with_the_player_in_view(page, fake_url, tones_path):
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto(fake_url)
    choose_file(page, tones_path)
    expect_status(page, "Done")
    item = page.locator("li").nth(17)
    item.get_by_role("button").click()
    expect(page.locator("audio")).to_be_in_viewport()
    expect(page.locator("audio")).to_have_js_property("paused", True)
    assert 0 <= get_player_property(page, "currentTime") - float(item.get_attribute("data-end")) < 1
    item.get_by_role("button").evaluate("button => { button.click(); button.click(); }")
    assert get_player_property(page, "paused")


@pytest.mark.parametrize(("color_scheme", "background"), [("light", 255), ("dark", 0x12)])
def test_error_text_has_enough_contrast(page, fake_url, color_scheme, background):
    def compute_luminance(rgb):
        return ((np.array(rgb) / 255 + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]

    page.emulate_media(color_scheme=color_scheme)
    page.route("**/models", lambda route: route.abort())
    page.goto(fake_url)
    color = page.locator("#status.error").evaluate("status => getComputedStyle(status).color")
    luminances = [compute_luminance(list(map(int, re.findall(r"\d+", color)))), compute_luminance([background] * 3)]
    assert (max(luminances) + 0.05) / (min(luminances) + 0.05) >= 4.5
