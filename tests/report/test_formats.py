"""Names stay text in every format, and what must not be published is in none."""

import base64
import json
import re
import shutil
import subprocess
import zlib

import pytest
from markdown_it import MarkdownIt

from tests.report.conftest import MARKUP

NAMES = [
    "=HYPERLINK(1)",
    "[a](b) | <b>*c*</b> _d_ `e` &amp; $f$",
    r"\input{x} 100% #1 ~^ {",
    "[模型]\x1b[2J\nü",
]


@pytest.fixture
def named(scripted, report, tmp_path):
    scripted("hf", range(2), "even", say=str)
    for name in NAMES:
        scripted(name, range(1), "even", say=str)
    scripted("hf", range(2), "plain", arguments={"pretrained": "@a_b"}, system_instruction=f"```\n{MARKUP}")
    return *report(), tmp_path / "report"


def published(folder):
    """All the report's text, with the traces unpacked."""
    text = "".join(path.read_text() for path in folder.iterdir())
    packed = re.findall(r'id="traces-[\d-]+">([^<]*)', text)
    return text + "".join(zlib.decompress(base64.b64decode(one)).decode() for one in packed)


def compiled(folder, name):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and (folder / f"{name}.pdf").exists(), done.stdout
    return done.stdout


def test_names_stay_text_in_a_terminal_a_spreadsheet_and_markdown(named):
    text, rows, folder = named
    assert "\x1b" not in text
    assert {row["method"] for row in rows} == {"vanilla (hf)", "'=HYPERLINK(1)", *NAMES[1:]}
    assert "'@a_b" in {row["model"] for row in rows}
    assert float(rows[1]["difference"]) < 0  # a number keeps its sign

    parsed = MarkdownIt("js-default", {"html": True}).parse((folder / "leaderboard.md").read_text())
    inline = [child for token in parsed for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert set(NAMES[:3]) <= {child.content for child in inline}
    assert sum(MARKUP[:20] in token.content for token in parsed if token.type == "fence") == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_alone_and_within_a_paper(named):
    folder = named[2]
    paper = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (folder / "paper.tex").write_text(paper + r"\input{leaderboard}\typeout{WENT ON}\end{document}")
    compiled(folder, "leaderboard")
    assert "WENT ON" in compiled(folder, "paper")
    assert r"\textbackslash{}input\{x\} 100\% \#1" in (folder / "leaderboard.tex").read_text()


def test_the_latex_of_as_many_tables_as_mmlu_has_compiles(scripted, report, tmp_path):
    path = scripted("hf", {0}, "plain", log=False)
    results = json.loads(path.read_text())
    results["results"]["plain"] |= {f"acc{n},none": 0.5 for n in range(70)}
    path.write_text(json.dumps(results))
    report()
    stretches = (tmp_path / "report/leaderboard.tex").read_text().split(r"\clearpage")
    assert max(one.count(r"\begin{table}") for one in stretches) < 52  # LaTeX's limit on waiting floats
    if shutil.which("pdflatex"):
        compiled(tmp_path / "report", "leaderboard")


def test_secrets_are_in_no_file(scripted, report, tmp_path):
    secrets = {
        "token": "SECRET1",
        "api_key": "SECRET2",
        "header": {"X-Pass": "SECRET3"},
        "auth_token": "SECRET4",
    }
    kept = {"base_url": "https://me:SECRET5@example.invalid/v1?sig=SECRET6", "think_end_token": "END"}
    scripted("local-completions", {0}, arguments=secrets | kept, gen_kwargs={"api_key": "SECRET7"})
    scripted("hf", {0}, arguments={"think_end_token": "END"})
    text, rows = report()
    assert "SECRET" not in text + published(tmp_path / "report")
    assert "base_url=https://example.invalid/v1,think_end_token=END" in rows[0]["command"]
    assert rows[1]["table"] == "1"


@pytest.mark.parametrize(("task", "shown"), [("plain", True), ("gpqa_main", False)])
def test_gpqas_questions_and_traces_are_left_out(scripted, report, tmp_path, task, shown):
    scripted("hf", {0}, task, say=lambda n: f"My reasoning: {n}")
    report()
    text = published(tmp_path / "report")
    assert ("Say 3 now" in text, "My reasoning" in text, "as its authors ask" in text) == (
        shown,
        shown,
        not shown,
    )


def test_gpqa_is_known_in_a_file_of_ones_own(scripted, report, tmp_path, task_folder):
    shutil.copy(task_folder / "all.jsonl", tmp_path / "GPQA.jsonl")
    scripted("hf", {0}, metadata={"data": str(tmp_path / "GPQA.jsonl")})
    report()
    assert "Say 3 now" not in published(tmp_path / "report")
