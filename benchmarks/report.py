"""Time `shear report` and its page, or take the page's picture.

    python benchmarks/report.py time ../shared/data/traces
    python benchmarks/report.py picture results/index.html docs/report.png

Both need Playwright, and Chromium on PATH.
"""

import argparse
import gzip
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

TEMPLATE = Path(__file__).parents[1] / "tests/report/0.1.0"


@contextmanager
def browser_tab(width: int = 1280) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": width, "height": 900}, device_scale_factor=1.5)


def write_runs(folder: Path, texts: list[str], samples: int, methods: int) -> None:
    """A saved run, stretched to many problems: real traces, with random verdicts and probe scores."""
    source = min(TEMPLATE.glob("*/results_*.json"))
    row = json.loads(min(TEMPLATE.glob("*/samples_*.jsonl")).read_text().splitlines()[0])
    draw, problems = random.Random(0), samples // methods
    for method in range(methods):
        results, stamp = json.loads(source.read_text()), f"2000-01-01T00-00-{method:02}"
        verdicts = [draw.random() < 0.5 for _ in range(problems)]
        results["config"]["shear"]["settings"]["method"] = f"method{method}" if method else "vanilla"
        results["results"]["shear_demo"] |= {
            "sample_len": problems,
            "math_equal,none": sum(verdicts) / problems,
        }
        results["n-samples"]["shear_demo"] = {"original": problems, "effective": problems}
        (folder / f"results_{stamp}.json").write_text(json.dumps(results))
        with (folder / f"samples_shear_demo_{stamp}.jsonl").open("w") as file:
            for doc_id, correct in enumerate(verdicts):
                text = draw.choice(texts)
                steps = [
                    {"token": at // 3, "offset": at, "c": draw.random(), "alpha": -draw.random(), "size": 0.1}
                    for at in [0, *(found.end() for found in re.finditer("\n\n", text))]
                ]
                record = {
                    "text": text,
                    "tokens": len(text) // 3,
                    "finish": "eos",
                    "steps": steps,
                    "vote": None,
                }
                grade = json.dumps({"answer": "1", "correct": correct, "timeouts": 0})
                made = {"doc_id": doc_id, "resps": [[text]], "filtered_resps": [[grade]], "shear": [record]}
                print(json.dumps(row | made | {"math_equal": float(correct)}), file=file)


def measure(traces: Path, samples: int, methods: int) -> None:
    lines = [
        line
        for path in sorted(traces.glob("*.jsonl.gz"))
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    texts = [json.loads(line)["response"] for line in lines]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_runs(folder, texts, samples, methods)
        size = sum(path.stat().st_size for path in folder.iterdir())
        print(
            f"{samples:,} samples of {sum(map(len, texts)) // len(texts):,} characters: {size / 1e6:.0f} MB"
        )
        start = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("shear"), "report", folder], check=True, stdout=subprocess.DEVNULL
        )
        page = folder / "index.html"
        print(f"Written in {time.perf_counter() - start:.1f} s: {page.stat().st_size / 1e6:.0f} MB")
        with browser_tab() as tab:
            start = time.perf_counter()
            tab.goto(page.as_uri(), wait_until="commit")
            for what, selector in {"The table shows": "tbody", "The first traces show": ".side"}.items():
                tab.wait_for_selector(selector)
                print(f"{what} after {time.perf_counter() - start:.2f} s")
            start, shown = time.perf_counter(), tab.query_selector(".sides")
            tab.get_by_label("Next").click()
            shown.wait_for_element_state("hidden")
            print(f"The next problem takes {time.perf_counter() - start:.2f} s")
            print(*tab.locator(".viewer .note").all_text_contents())


def picture(
    page: Path, image: Path, table: int, method: str | None, problem: int | None, height: int
) -> None:
    with browser_tab() as tab:
        tab.goto(f"{page.resolve().as_uri()}#table-{table}")
        viewer = tab.locator("article:visible .viewer")
        if method:
            viewer.get_by_label("Right method").select_option(label=method)
        if problem is not None:
            viewer.get_by_label("Problem", exact=True).fill(str(problem))
            tab.keyboard.press("Enter")
        tab.wait_for_timeout(1000)
        tab.evaluate("document.activeElement.blur()")
        tab.screenshot(path=image, full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": height})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    timing, taking = commands.add_parser("time"), commands.add_parser("picture")
    timing.set_defaults(run=measure)
    timing.add_argument("traces", type=Path, help="folder of .jsonl.gz files with `response`")
    timing.add_argument("--samples", type=int, default=10_000)
    timing.add_argument("--methods", type=int, default=4)
    taking.set_defaults(run=picture)
    taking.add_argument("page", type=Path)
    taking.add_argument("image", type=Path)
    taking.add_argument("--table", type=int, default=1)
    taking.add_argument("--method", help="the row whose trace is on the right")
    taking.add_argument("--problem", type=int, help="by default, the first that was fixed or broken")
    taking.add_argument("--height", type=int, default=1500, help="of the page, in CSS pixels")
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
