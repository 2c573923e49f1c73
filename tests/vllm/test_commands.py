"""The commands, on a tiny checkpoint with a real tokenizer."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from shear_lmeval.cli import app
from shear_lmeval.editing.artifact import Artifact, find
from shear_lmeval.paths import cache_dir
from tests import tiny

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see .ci/vllm")

SMALL = "enforce_eager=true,kv_cache_memory_bytes=67108864,max_num_batched_tokens=256"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.EXTRAS, "llama", {"head_dim": 32})  # vLLM has no kernel for narrower heads
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tiny.talker(tokenizer, tiny.WORDS, seed=2).save_pretrained(tmp_path / "talker")
    tokenizer.save_pretrained(tmp_path / "talker")
    return tmp_path / "talker"


def test_compare_builds_votes_and_goes_on_after_a_kill(folder, tmp_path):
    data = tmp_path / "problems.csv"
    data.write_text("problem,answer\n" + "".join(f"What is {n} mod 1 plus 3?,3\n" for n in range(40)))
    command = [
        *("compare", "--engine", "vllm", "--model", folder, "--limit", 6, "--max-tokens", 40),
        *("--model-args", f"{SMALL},split=paragraph,vote_stop=all,beta=500,lam=200"),
        *("--build-args", f"data={data},max_tokens=60,theta=0.1"),
    ]

    def compare(output, methods):
        arguments = [*command, "--methods", methods, "--output", tmp_path / output]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        runs = {}
        for path in (tmp_path / output).glob("*/*/results_*.json"):
            info, [samples] = json.loads(path.read_text())["config"]["shear"], path.parent.glob("samples_*")
            rows = [json.loads(line) for line in samples.read_text().splitlines()]
            runs[info["settings"]["method"], info["settings"]["engine"]] = (
                info,
                [row["resps"] for row in rows],
            )
        return runs

    whole = compare("whole", "vote:resume=false,shear+vote:resume=false")
    assert "--engine vllm" in Artifact.load(find(str(folder))).info.build["command"]
    info, texts = whole["shear+vote", "vllm"]
    assert info["steps_edited"] > 0
    assert texts != whole["vote", "vllm"][1]

    # As vLLM runs by default: its scheduler in a process of its own, which does not wait for ours.
    run = subprocess.Popen(
        [sys.executable, "-c", "from shear_lmeval.cli import app; app()", *map(str, command)]
        + ["--methods", "shear+vote", "--output", tmp_path / "killed"],
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
        start_new_session=True,
    )
    while sum(log.read_bytes().count(b"\n") for log in cache_dir().glob("sequences/*/*.log")) < 8:
        assert run.poll() is None
        time.sleep(0.002)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()

    resumed_info, resumed = compare("killed", "shear+vote")["shear+vote", "vllm"]
    assert resumed == texts
    assert resumed_info["sequences_from_cache"] >= 8
    assert 0 < resumed_info["tokens_computed"] < info["tokens_computed"]
