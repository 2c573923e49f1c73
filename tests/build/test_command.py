import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from shear_lmeval.build import pipeline
from shear_lmeval.build.options import BuildOptions
from shear_lmeval.build.traces import TraceStore
from shear_lmeval.cli import app
from shear_lmeval.data.problems import user_turn
from shear_lmeval.editing.artifact import PAGE, Artifact, find, read_folder
from shear_lmeval.editing.steps import StepRule, token_texts
from shear_lmeval.engine import Engine
from shear_lmeval.paths import cache_dir
from tests import tiny


@pytest.fixture
def command(talker_folder, tmp_path):
    data = tmp_path / "my <b>problems.csv"
    with data.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("problem", "answer"), *((f"What is {n} mod 1, plus 3?", 3) for n in range(40))]
        )

    return ["build", "--model", talker_folder, "--data", str(data), "--max-tokens", "60", "--theta", "0.1"]


@pytest.fixture
def build(command):
    return lambda *flags: CliRunner().invoke(app, [*command, *flags])


def test_builds_reports_and_refits_without_the_model(build, talker_folder, monkeypatch):
    result = build()
    assert result.exit_code == 0, result.output
    for figure in ("Held-out AUC", "Valid s*", "Direction consistency", "Relative edit size"):
        assert figure in result.stdout
    first = Artifact.load(find(talker_folder))
    assert first.info.figures["problems"] == 40
    assert "my <b>problems.csv' --max-tokens 60" in first.info.build["command"]
    assert "--engine" not in first.info.build["command"]

    page = (find(talker_folder) / PAGE).read_text(encoding="utf-8")
    assert {"token", "token_features", "mlp"} <= first.info.figures["auc_by_signal"].keys()
    assert page.count('<img src="data:') == page.count("src=") == 11
    assert "my &lt;b&gt;problems.csv" in page

    monkeypatch.setattr(pipeline, "AutoModelForCausalLM", None)
    other = (first.info.layer + 1) % tiny.LAYERS
    assert build("--layer", str(other), "--theta", "0.05").exit_code == 0
    assert Artifact.load(find(talker_folder)).info.layer == other


@pytest.mark.parametrize("anchor", ["first_token", "delimiter"])
def test_keeps_every_layers_state_at_each_anchor(build, talker_folder, anchor):
    build("--problems", "3", "--anchor", anchor)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(talker_folder),
        AutoTokenizer.from_pretrained(talker_folder),
    )
    [folder] = (cache_dir() / "traces").iterdir()
    store, checked = TraceStore(folder, tiny.LAYERS, tiny.WIDTH), 0
    for n in range(40):
        turn = [{"role": "user", "content": user_turn(f"What is {n} mod 1, plus 3?")}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        if not store.has(prompt):
            continue
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=60, do_sample=False)
        response, steps = tokens[0, len(prompt) :].tolist(), store.trace(prompt).steps
        anchors = tiny.anchors(StepRule(token_texts(tokenizer), anchor=anchor), response[:-1])
        assert len(steps) == len(anchors) > 1
        assert tokenizer.decode(response).endswith("".join(steps))
        for layer, states in enumerate(model(tokens, output_hidden_states=True).hidden_states[:-1]):
            kept = store.read_layer([prompt], [len(steps)], layer, torch.float32)
            assert torch.allclose(kept, states[0, len(prompt) :][anchors], atol=1e-3)
        tops = model(tokens).logits[0, len(prompt) - 1 :].softmax(-1).amax(-1)
        means = [part.mean().item() for part in tops.tensor_split([a + 1 for a in anchors])[:-1]]
        assert store.trace(prompt).confidences == pytest.approx(means, abs=1e-3)
        checked += 1
    assert checked == 3


def test_a_stopped_build_goes_on_to_the_same_artifact(build, tmp_path, monkeypatch):
    step, submit, submitted = Engine.step, Engine.submit, []
    monkeypatch.setattr(pipeline, "analyse", None)

    def interrupt(engine):
        if len(list(cache_dir().glob("traces/*/*.json"))) > 15:
            raise KeyboardInterrupt
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", interrupt)
        assert build("--max-batch-size", "7", "--output", str(tmp_path / "a")).exit_code != 0
    assert not (tmp_path / "a").exists()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "submit", lambda engine, r: submitted.append(r) or submit(engine, r))
        assert build("--output", str(tmp_path / "a")).exit_code == 0
    assert 0 < len(submitted) <= 25

    monkeypatch.setenv("SHEAR_CACHE_DIR", str(tmp_path / "fresh"))
    build("--output", str(tmp_path / "b"))
    resumed, unbroken = Artifact.load(tmp_path / "a"), Artifact.load(tmp_path / "b")
    assert torch.allclose(resumed.direction, unbroken.direction, atol=1e-3)
    assert resumed.info.figures["steps"] == unbroken.info.figures["steps"]


def test_traces_from_0_1_0_serve_until_they_are_refreshed(build, talker_folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "analyse", None)
        build()
    whole = Artifact.load(find(talker_folder))
    for path in cache_dir().glob("traces/*/*.confidences"):
        path.unlink()
    for path in set(cache_dir().glob("traces/*/*.json")) - set(cache_dir().glob("traces/*/model.json")):
        assert json.loads(path.read_bytes()).keys() == {"steps", "tokens", "cut_off"}

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "AutoModelForCausalLM", None)
        assert "--refresh adds it" in build().stdout
    old = Artifact.load(find(talker_folder))
    assert (old.info.token, old.info.weights_sha256) == (None, whole.info.weights_sha256)
    assert "saved without token confidence" in (find(talker_folder) / PAGE).read_text(encoding="utf-8")

    monkeypatch.setattr(pipeline, "analyse", None)
    build("--refresh")
    assert Artifact.load(find(talker_folder)).info.token == whole.info.token


def test_missing_weights_or_an_unwritable_cache_get_one_line(build, talker_folder, tmp_path, monkeypatch):
    bare = shutil.copytree(talker_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    assert build("--model", str(bare)).stderr.startswith(f"error: cannot load {bare}")
    monkeypatch.setenv("SHEAR_CACHE_DIR", str(bare / "config.json"))
    assert build("--output", str(tmp_path / "out")).stderr.startswith("error: cannot save traces in")


def test_a_template_that_prints_the_date_gets_a_fixed_one(command, talker_folder, tmp_path):
    model = shutil.copytree(talker_folder, tmp_path / "dated")
    template = model / "chat_template.jinja"
    dated = '{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% endif %}'
    template.write_text(dated + template.read_text())
    plan = pipeline.Plan(BuildOptions(model=str(model), data=command[command.index("--data") + 1]))
    assert AutoTokenizer.from_pretrained(model).decode(plan.prompts[0]).startswith("01 Jan 2025")


def test_failed_analyses_leave_the_artifact(build, talker_folder, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "analyse", lambda *_: [0] * 2**62)
    assert build().exit_code == 0
    assert "its analyses failed: MemoryError" in caplog.text
    assert Artifact.load(find(talker_folder)).info.token


def test_several_processes_build_what_one_does(command, build, talker_folder, tmp_path, monkeypatch):
    """Two share a cache folder. The other has its own, with two traces in it already."""
    monkeypatch.setattr(pipeline, "analyse", None)
    build()
    alone = Artifact.load(find(talker_folder))
    monkeypatch.setenv("SHEAR_CACHE_DIR", str(tmp_path / "b"))
    build("--problems", "2")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1]), "WORLD_SIZE": "3"}
    group |= {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [Path(sys.executable).with_name("shear"), *command],
            env=os.environ
            | group
            | {"RANK": str(rank), "LOCAL_RANK": "0", "SHEAR_CACHE_DIR": tmp_path / disk},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, disk in enumerate("aab")
    ]
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert ["Held-out AUC" in text for text in printed] == [True, False, False]

    first, second = (next((tmp_path / disk).glob("artifacts/*")) for disk in "ab")
    assert read_folder(first) == read_folder(second)
    together = Artifact.load(first)
    assert together.info.figures["steps"] == alone.info.figures["steps"]
    assert torch.allclose(together.direction, alone.direction, atol=1e-3)
    assert together.info.token.direction == pytest.approx(alone.info.token.direction, abs=1e-3)
    kept = [len(list((tmp_path / disk).glob("traces/*/*.confidences"))) for disk in "ab"]
    assert kept == [40, 2 + 38 // 3]


def test_too_few_usable_traces_write_no_artifact(build, talker_folder):
    result = build("--problems", "4")
    assert result.exit_code == 1
    assert "too few usable traces" in result.stderr
    assert find(talker_folder) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layer", "3"], "layers are 0 to 2"),
        (["--theta", "1.5"], "theta=1.5"),
        (["--anchor", "last"], "anchor='last'"),
        (["--data", "missing.csv"], "missing.csv"),
        (["--output", "."], "holds other files"),
        (["--model", "./no/such/folder"], "cannot load ./no/such/folder"),
        (["--device", "gpu"], "--device gpu"),
    ],
)
def test_bad_input_stops_before_any_work(build, flags, message):
    result = build(*flags)
    assert result.exit_code == 1
    assert message in result.stderr
    assert len(result.stderr.strip().splitlines()) == 1
    assert not list(cache_dir().glob("traces/*/*.json"))
