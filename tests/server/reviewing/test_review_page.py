"""The review page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from review_helpers import DOUBTFUL_TEXT, DoubtfulBackend, patch_model, read_training_texts

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# Returns the lowest contrast ratio (WCAG 2) between a visible text and its background.
MEASURE_CONTRAST = """() => {
  const parse = (color) => color.match(/[\\d.]+/g).map(Number);
  const computeLuminance = (color) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => {
    const value = color[index] / 255;
    return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const findBackground = (element) => {
    const color = parse(getComputedStyle(element).backgroundColor);
    return color[3] === 0 ? findBackground(element.parentElement) : color;
  };
  const elements = [...document.querySelectorAll("body *")].filter((element) => element.checkVisibility());
  return Math.min(...elements.map((element) => {
    const foreground = element.closest("#highlights") ? document.querySelector("textarea") : element;
    const color = parse(getComputedStyle(foreground).color);
    const ratio = computeLuminance(color) / computeLuminance(findBackground(element));
    return Math.max(ratio, 1 / ratio);
  }));
}"""

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="no Chromium on the path"), pytest.mark.slow]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def open_page(browser):
    errors = []
    pages = []

    def open_page(client, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message))
        page.goto(client.page_url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


def expect_text(page, text):
    expect(page.get_by_label("Transcript")).to_have_value(text)
    expect(page.locator("main")).not_to_have_attribute("aria-busy", "true")


def press_key(page, key, expected_text):
    page.keyboard.press(key)
    expect_text(page, expected_text)


def test_every_edit_works_by_keyboard_alone(start_review, open_page, output_directory):
    with start_review(letters="ɛŋ") as client:
        page = open_page(client)
        expect_text(page, DOUBTFUL_TEXT)
        expect(page.locator("#highlights mark")).to_have_text(["sss"])
        expect(page.locator("#peaks")).to_have_attribute("d", re.compile("^M"))
        page.keyboard.press("Alt+r")
        expect(page.locator("#playhead")).to_have_attribute("transform", re.compile(r"\(0\.[1-9]"))
        assert page.locator("audio").evaluate("audio => audio.duration") == pytest.approx(1.6, abs=0.3)

        expect(page.locator("#alternatives mark").first).to_contain_text("z")
        press_key(page, "Alt+1", page.locator("#alternatives span").first.inner_text())
        press_key(page, "Control+z", DOUBTFUL_TEXT)
        press_key(page, "Alt+Period", "thank you")
        press_key(page, "PageUp", DOUBTFUL_TEXT)
        for key in ["Alt+w", "Alt+l", "ArrowRight", "Enter", "a"]:
            page.keyboard.press(key)
        expect_text(page, "good ŋa morning")
        expect(page.locator("#highlights mark")).to_have_count(0)

        press_key(page, "Shift+Enter", "good ŋa")
        press_key(page, "Alt+j", "hello world good ŋa")
        press_key(page, "Control+z", "hello world")
        press_key(page, "Control+Shift+z", "hello world good ŋa")
        press_key(page, "Enter", "morning")
        press_key(page, "PageDown", "thank you")
        press_key(page, "Alt+n", "morning")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Every segment is checked")).to_be_visible()
        assert read_training_texts(output_directory) == ["hello world good ŋa", "morning"]

        page.reload()
        expect(page.get_by_text("Every segment is checked")).to_be_visible()
        press_key(page, "Control+z", "morning")
        assert "morning" not in read_training_texts(output_directory)


def test_a_second_tab_shows_both_texts_and_loses_neither(client, open_page, output_directory):
    first_page, second_page = open_page(client), open_page(client)
    for page in (first_page, second_page):
        expect_text(page, DOUBTFUL_TEXT)
    first_page.get_by_label("Transcript").fill("<b>first</b> tab")
    first_page.keyboard.press("Enter")
    expect(first_page.get_by_text("1 of 3 segments checked")).to_be_visible()
    second_page.get_by_label("Transcript").fill("second tab")
    expect(second_page.get_by_role("alert")).to_contain_text("<b>first</b> tab")
    expect_text(second_page, "second tab")
    second_page.keyboard.press("Enter")
    expect(second_page.get_by_role("status")).to_have_text("Saved.")
    assert read_training_texts(output_directory) == ["second tab"]


def test_text_typed_while_the_server_is_down_is_saved_when_it_returns(start_review, open_page):
    with start_review(api_key="secret") as client:
        page = open_page(client)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect_text(page, DOUBTFUL_TEXT)
    page.keyboard.type(" all")
    expect(page.get_by_role("status")).to_contain_text("Not saved. The server cannot be reached.")
    with start_review(api_key="secret", port=client.base_url.port):
        expect(page.get_by_text("Draft saved")).to_be_visible()
        page.reload()
        expect_text(page, f"{DOUBTFUL_TEXT} all")


def test_a_right_to_left_script_is_usable_on_a_phone(start_review, open_page, monkeypatch):
    backend = DoubtfulBackend(characters="ابتثجحخدذرزسشصضطظعsفقكلمنz ")
    patch_model(monkeypatch, backend)
    with start_review() as client:
        viewport = {"width": 390, "height": 700}
        page = open_page(client, viewport=viewport, is_mobile=True, has_touch=True)
        text = client.wait_for_status()["queue"][0]["text"]
        expect_text(page, text)
        expect(page.locator("#text")).to_have_css("direction", "rtl")
        page.get_by_role("button", name="ب", exact=True).tap()
        expect_text(page, f"{text}ب")
        expect(page.get_by_label("Transcript")).to_be_focused()
        page.get_by_role("button", name="Split").tap()
        expect(page.get_by_role("status")).to_contain_text("Both parts")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        for color_scheme in ("light", "dark"):
            page.emulate_media(color_scheme=color_scheme)
            assert page.evaluate(MEASURE_CONTRAST) >= 4.5
        page.get_by_role("button", name="Confirm").tap()
        expect(page.get_by_text("1 of 3 segments checked")).to_be_visible()
