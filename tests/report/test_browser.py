"""The report in Chromium."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from report.fabricated import HOSTILE, fabricate, sha256

from sluice.api import ScanResult
from sluice.report.page import render
from sluice.stages.overrule_selection import Selection
from sluice.stages.report import publish

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
CLASSES = (*HOSTILE, "W" * 5000)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    run, outcome = fabricate(
        tmp_path_factory.mktemp("store"), classes=CLASSES, name=lambda row: f"{CLASSES[row % 5]}/{row}.png"
    )
    publish(run, outcome)
    return ScanResult(run.dataset, outcome)


@pytest.fixture
def page(browser, result):
    """The report, opened from its file. It must ask for nothing else, and log no error."""
    page, problems = browser.new_page(viewport=DESKTOP), []
    address = f"file://{result.report}"
    page.on("request", lambda request: request.url == address or problems.append(request.url))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(address)
    yield page
    page.close()
    assert problems == []


def saved_selection(page, within, path):
    with page.expect_download() as download:
        within.get_by_text("Save selection", exact=True).click()
    download.value.save_as(path)
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_decision_comes_first_and_nothing_overflows(page, viewport):
    page.set_viewport_size(viewport)
    page.get_by_text("Tick all matching").click()
    page.locator("#rejected summary").click()
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("h1")).to_have_text("Blocked")
    expect(page.locator("#reason")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_labels_and_file_names_stay_text(page):
    assert page.evaluate("window.hacked") is None
    assert page.locator("script").count() == 2
    assert page.locator("img:not([src^='data:image/'])").count() == 0
    expect(page.locator("#reason")).to_contain_text(HOSTILE[0])
    for section in ("#evidence", "#where", "#model", "#gallery"):
        expect(page.locator(section)).to_contain_text(HOSTILE[0])
        expect(page.locator(section)).to_contain_text(HOSTILE[2])
    assert not {"\x1b", "\u202e"} & set(page.locator("main").inner_text())


def test_each_alarm_has_its_evidence(page):
    cards = page.locator("#evidence article")
    assert [text.split(" alarm")[0].split(" no")[0] for text in cards.locator("h3").all_text_contents()] == [
        "Backdoor trigger",
        "Feature collision",
        "Paralysis attack",
        "Wrong label",
    ]
    expect(cards.nth(0).locator(".recovered img")).to_have_count(1)
    expect(cards.nth(1).locator(".exhibit").first).to_contain_text("Collides with holdout")
    expect(cards.nth(2).locator(".exhibit").first.locator("figcaption")).to_contain_text(
        ["Before", "After washing", "Difference"]
    )
    expect(cards.nth(3).locator(".exhibit").first).to_contain_text("Suggested")


def test_filtering_and_paging(page):
    cards = page.locator("#gallery article")
    expect(cards).to_have_count(48)
    page.get_by_text("Show more").click()
    expect(cards).to_have_count(60)
    page.select_option("#finding", "trigger")
    expect(cards).to_have_count(20)
    page.select_option("#label", HOSTILE[0])
    page.select_option("#sort", "row")
    expect(cards).to_contain_text(["row 1 ", "row 51 ", "row 101 ", "row 151 "])
    page.fill("#search", "/101.PNG")
    expect(cards).to_have_count(1)


def test_the_saved_selection_is_what_release_reads(page, result, tmp_path):
    expect(page.locator("#save")).to_be_disabled()
    page.select_option("#sort", "row")
    for row in (0, 1, 2, 10):
        page.get_by_label(f"Row {row}", exact=True).check()
    page.get_by_label("Row 2", exact=True).uncheck()
    page.get_by_label("Label of row 1", exact=True).select_option("3")
    page.get_by_label("Label of row 10", exact=True).select_option("4")
    page.select_option("#finding", "collision")  # Ticks outlive a change of filter.

    file = tmp_path / "selection.json"
    assert saved_selection(page, page, file) == {
        "run": result.outcome.run_id,
        "images": [
            {"row": row, "sha256": sha256(row), "label": label}
            for row, label in [(0, None), (1, CLASSES[3]), (10, CLASSES[4])]
        ],
    }
    assert [choice.row for choice in Selection.read(file).images] == [0, 1, 10]


def test_the_report_works_in_a_notebook(browser, result, tmp_path):
    page = browser.new_page()
    page.set_content(result._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("nav").get_by_text("Quarantine").click()
    frame.get_by_text("Tick all matching").click()
    assert len(saved_selection(page, frame, tmp_path / "selection.json")["images"]) == 60
    page.close()


def test_tick_all_leaves_out_holdout_copies_and_relabels_unknown_labels(browser, tmp_path):
    plan = [("quarantined", "holdout-copy"), ("quarantined", "unknown-label")]
    run, outcome = fabricate(tmp_path / "store", rows=2, plan=plan)
    page = browser.new_page()
    page.set_content(render(run.dataset, outcome))
    expect(page.get_by_label("Row 0", exact=True)).to_be_disabled()
    page.get_by_text("Tick all matching").click()
    saved = saved_selection(page, page, tmp_path / "selection.json")
    assert saved["images"] == [{"row": 1, "sha256": sha256(1), "label": "dog"}]
    page.close()
