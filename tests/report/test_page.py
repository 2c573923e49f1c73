"""index.html in a real browser."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.report.conftest import MARKUP
from tests.tasks.scripted import box

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser, report, tmp_path):
    """Opens a report, and afterwards checks that it raised nothing and fetched nothing."""
    tab, events, address = browser.new_page(), [], (tmp_path / "report/index.html").as_uri()
    tab.on("pageerror", lambda error: events.append(error.message))
    tab.on("console", lambda message: events.append(message.text))
    tab.on(
        "request", lambda request: request.url.startswith((address, "data:")) or events.append(request.url)
    )

    def run(*folders, **options):
        report(*folders, **options)
        tab.goto(address)
        expect(tab.locator(".side")).to_have_count(2)
        return tab

    yield run
    tab.close()
    assert not events


def logged(folder, doc_id, **settings):
    """The record of a problem in the run with these settings."""
    for path in folder.glob("*/results_*.json"):
        if (
            settings.items()
            <= json.loads(path.read_text())["config"].get("shear", {}).get("settings", {}).items()
        ):
            [samples] = path.parent.glob(f"samples_*{path.stem.removeprefix('results')}.jsonl")
            return json.loads(samples.read_text().splitlines()[doc_id])["shear"][0]
    raise LookupError(settings)


def choose(tab, label, doc_id):
    tab.get_by_label("Right method").select_option(label=label)
    tab.get_by_label(f"Problem {doc_id}:").click()
    expect(tab.locator(".question")).to_contain_text(f"Say {doc_id} now")
    return tab.locator(".side").last


def test_markup_stays_text_and_traces_part_at_the_right_word(scripted, opened):
    scripted("hf", range(6), say=lambda n: f"{MARKUP}\n\nThen 😀 we go left. {box(n)}")
    scripted(MARKUP, range(3, 12), say=lambda n: f"{MARKUP}\n\nThen 😀 we go lower. {MARKUP} {box(n)}")
    tab = opened()
    expect(tab.locator("tbody th").first).to_have_text(MARKUP)
    expect(tab.locator(".question")).to_contain_text(f"Say 0 now. {MARKUP}")
    expect(tab.locator(".side mark")).to_have_text(["left.", "lower."])
    expect(tab.locator(".trace > .step").last).to_contain_text(MARKUP)
    expect(tab.locator(".trace details").first).to_contain_text(MARKUP)
    expect(tab.locator(".side .controls > span:not(.small)")).to_have_text(["✓ Right", "✗ Wrong"])
    assert tab.locator("img").count() == 0 and tab.evaluate("window.ran") is None

    tab.get_by_label("Problems").select_option(label="Fixed (6)")
    expect(tab.locator(".question")).to_contain_text("Say 6 now")
    tab.get_by_label("Previous").click()
    expect(tab.locator(".question")).to_contain_text("Say 11 now")
    tab.get_by_label("Problem", exact=True).fill("4")
    tab.keyboard.press("Enter")
    expect(tab.locator(".question")).to_contain_text("Say 4 now")


def test_steps_votes_and_charts(model_runs, opened):
    tab = opened(model_runs)
    expect(tab.locator(".charts .label")).to_have_count(5)  # all but the baseline
    expect(tab.locator(".charts g circle")).to_have_count(5)  # `hf` counts no tokens
    expect(tab.locator(".charts .key").last).to_contain_text("wrong, mean")
    assert tab.locator(".charts rect").count() > 0

    side, record = choose(tab, "shear_scaled (strength=2)", 1), logged(model_runs, 1, strength=2)
    starts = [step["offset"] for step in record["steps"]]
    assert len(starts) > 1
    steps = side.locator(".step:has(.gauge)")
    texts = [record["text"][a:b].rstrip() for a, b in zip(starts, [*starts[1:], None], strict=True)]
    assert steps.locator(".text").all_text_contents() == texts
    for shown, step in zip(steps.locator(".gauge").all_text_contents(), record["steps"], strict=True):
        _, c, _, alpha = shown.replace("−", "-").split()
        assert [float(c), float(alpha)] == pytest.approx([step["c"], step["alpha"]], rel=0.01, abs=1e-3)

    side = choose(tab, "vote (vote_weight=count)", 2)
    answers = [
        answer or "no answer" for answer in logged(model_runs, 2, vote_weight="count")["vote"]["answers"]
    ]
    expect(side.locator(".ballots .ballot")).to_have_text(answers)
    expect(side.locator(".text .ballot")).to_have_text(answers)

    tab.set_viewport_size({"width": 360, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    tab.get_by_role("link", name="2. choice").click()
    expect(tab.locator("article:visible h2").first).to_have_text("Table 2. choice: acc (%)")


def test_steps_from_version_0_1_0_show_by_token(opened):
    folder = Path(__file__).with_name("0.1.0")
    side = opened(folder).locator(".side").last
    steps = logged(folder, 0, method="shear+vote")["vote"]["first"]["steps"]
    assert steps and "offset" not in steps[0]
    expect(side.locator("svg.steps")).to_be_visible()
    expect(side.locator("details .step:has(.gauge)")).to_contain_text([f"Token {s['token']}c" for s in steps])


def test_a_page_that_is_full_keeps_the_problems_that_differ(scripted, opened):
    scripted("hf", [range(6), range(6)])
    scripted("other", [range(6), {*range(6), 10}])
    tab = opened(trace_mb=1e-6)
    expect(tab.locator(".viewer .note")).to_contain_text("holds 1 of the 12 problems")
    expect(tab.locator(".question")).to_contain_text("Say 10 now")
    tab.get_by_label("Right sample").select_option(label="Sample 2 ✓")
    expect(tab.locator(".side").last).to_contain_text(box(10))
