import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lm_eval.loggers import EvaluationTracker
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from typer.testing import CliRunner

from shear_lmeval.cli import app
from shear_lmeval.compare import plan
from shear_lmeval.editing.artifact import built_folder, find
from shear_lmeval.engine import Engine
from shear_lmeval.harness import runs
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.paths import cache_dir, shipped
from tests import tiny
from tests.tasks.scripted import run

BIN = Path(sys.executable).parent


@pytest.fixture
def command(talker_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # seconds spent listing packages
    tiny.artifact(talker_folder, edit_size=0.5).save(built_folder(talker_folder))

    def command(*options, output="out"):
        common = ["--model", talker_folder, "--output", tmp_path / output, "--limit", 3, "--max-tokens", 30]
        return ["compare", *map(str, [*common, *options])]

    return command


def invoke(arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def saved(folder):
    """Each run's results and sample rows, in the order of their folders' names."""
    found = []
    for path in sorted(folder.glob("*/*/results_*.json")):
        [samples] = path.parent.glob("samples_*.jsonl")
        found.append((json.loads(path.read_text()), list(map(json.loads, samples.read_text().splitlines()))))
    return found


def outcome(folder):
    """Scores are rounded, as processes sum them in another order."""
    return [
        (
            json.loads(json.dumps(results["results"]), parse_float=lambda text: round(float(text), 9)),
            [(row["doc_id"], row["resps"], row["filtered_resps"]) for row in rows],
        )
        for results, rows in saved(folder)
    ]


def test_a_shared_setting_goes_to_the_methods_that_read_it():
    shared = {"pretrained": "m", "dtype": "float32", "kv_tokens": 999, "split": "paragraph", "k": 2}
    rows = plan(["vanilla", "shear:k=3", "vote", "vote:vote_weight=probe:max_forks=4"], shared)
    everyone = {"pretrained": "m", "dtype": "float32", "kv_tokens": 999}
    assert [row.arguments for row in rows] == [
        everyone | {"method": "vanilla"},
        everyone | {"method": "shear", "k": 3},
        everyone | {"method": "vote", "split": "paragraph"},
        everyone | {"method": "vote", "split": "paragraph", "k": 2, "vote_weight": "probe", "max_forks": 4},
    ]


def test_one_load_gives_a_leaderboard_whose_rows_plain_lm_eval_reproduces(command, tmp_path, monkeypatch):
    loads, load = [], HFLM._create_model
    monkeypatch.setattr(HFLM, "_create_model", lambda *a, **k: loads.append(load(*a, **k)))
    methods = ["--methods", "vanilla,shear,vote,vote:vote_weight=probe"]
    options = [*methods, "--model-args", "beta=20,max_forks=2,token=secret", "--temperature", 2, "--seed", 7]
    done = invoke(command(*options, "--repeats", 2))
    assert (done.exit_code, len(loads)) == (0, 1), done.output
    assert "vote_weight=probe" in done.stdout and str(tmp_path / "out/index.html") in done.stdout
    assert (tmp_path / "out/leaderboard.md").exists()
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file())
    first = outcome(tmp_path / "out")
    assert len(first) == 4
    for results, rows in saved(tmp_path / "out"):
        config = results["config"]
        assert config["model"] == results["model_source"] == "shear"
        again = run(
            ShearLM(**config["model_args"], resume=False),
            "shear_demo",
            metadata={"repeats": 2},
            apply_chat_template=True,
            torch_random_seed=config["torch_seed"],
            **{name: config[name] for name in ("limit", "gen_kwargs")},
        )
        assert [row["resps"] for row in again["samples"]["shear_demo"]] == [row["resps"] for row in rows]
        assert again["results"]["shear_demo"] == pytest.approx(results["results"]["shear_demo"])

    invoke(command(*options, "--repeats", 2, "--max-batch-size", 2))
    assert outcome(tmp_path / "out") == first
    assert {results["config"]["shear"]["tokens_computed"] for results, _ in saved(tmp_path / "out")} == {0}
    invoke(command("--methods", "vanilla"))
    assert len(saved(tmp_path / "out")) == 5


def test_it_builds_the_artifact_that_a_method_lacks(command, talker_folder, tmp_path, monkeypatch):
    data = tmp_path / "train.csv"
    data.write_text("\n".join(["problem,answer", *(f"What is {n} mod 1 plus 3?,3" for n in range(40))]))
    monkeypatch.setenv("SHEAR_CACHE_DIR", str(tmp_path / "empty"))
    invoke(command("--methods", "vanilla"))
    assert find(talker_folder) is None
    done = invoke(
        command("--methods", "vanilla,shear", "--build-args", f"data={data},max_tokens=60,theta=0.1")
    )
    assert done.exit_code == 0, done.output
    assert find(talker_folder)
    assert saved(tmp_path / "out")[0][0]["config"]["shear"]["steps"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "vanilla,sheer"], "method=sheer"),
        (["--methods", ","], "--methods is empty"),
        (["--methods", "vote,vote:split=markers"], "are the same method"),
        (["--methods", "vote:beta=2"], "beta has no effect"),
        (["--methods", "vote:dtype=float32"], "dtype is not a setting of a method"),
        (["--methods", "vanilla,shear:artifact=nowhere"], "artifact=nowhere is neither"),
        (["--methods", "vanilla", "--model-args", "split=paragraph"], "split has no effect"),
        (["--model-args", "beta=-1"], "beta=-1"),
        (["--model-args", "betta=1"], "did you mean beta"),
        (["--model-args", "beta"], "--model-args: expected `key=value`"),
        (["--model-args", "device=cpu"], "use --device"),
        (["--build-args", "problems=0"], "problems=0"),
        (["--build-args", "dtype=float16"], "--build-args cannot set dtype"),
        (["--model", "unbuilt", "--model-args", "subfolder=step-9"], "a build cannot follow subfolder="),
        (["--repeats", 2], "--repeats needs sampling"),
        (["--top-p", 0.9], "--top-p needs sampling"),
        (["--temperature", -1], "temperature=-1"),
        (["--output", "/dev/null/out"], "cannot write the report"),
    ],
)
def test_a_mistake_is_one_line_before_the_weights_load(command, monkeypatch, options, message):
    monkeypatch.delattr(HFLM, "_create_model")
    done = invoke(command(*options))
    assert done.exit_code == 1
    assert message in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tasks", "shear_demo,shear_custom"], "needs a JSONL or CSV file"),
        (["--methods", "vanilla,nowait"], "needs a thinking model"),
        (["--model-args", "max_length=8"], "prompts are never cut"),
        (["--methods", "vanilla,shear_scaled"], "edit_size"),
    ],
)
def test_a_later_task_or_method_fails_before_the_first_runs(
    command, talker_folder, monkeypatch, options, message
):
    tiny.artifact(talker_folder).save(built_folder(talker_folder))
    monkeypatch.delattr(Engine, "step")
    assert message in invoke(command(*options)).stderr.splitlines()[-1]


def test_a_failed_write_is_an_error_and_spares_the_earlier_results(command, tmp_path, monkeypatch):
    invoke(command("--methods", "vanilla"))
    before = saved(tmp_path / "out")
    monkeypatch.setattr(EvaluationTracker, "save_results_samples", lambda *_: None)  # as on a full disk
    assert "cannot write the results" in invoke(command("--methods", "vanilla")).stderr
    assert saved(tmp_path / "out") == before != []


def test_a_template_that_prints_the_time_gives_every_method_one_prompt(command, talker_folder, tmp_path):
    model = shutil.copytree(talker_folder, tmp_path / "dated")
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%F %T.%f') }}" + template.read_text())
    done = invoke(command("--model", model, "--methods", "vanilla,vote:max_forks=1", "--limit", 1))
    assert done.exit_code == 0 and "Not ranked" not in done.stdout
    [prompt] = {rows[0]["arguments"]["gen_args_0"]["arg_0"] for _, rows in saved(tmp_path / "out")}
    assert prompt.startswith("2025-01-01")


SAMPLED = ["--methods", "shear+vote:max_forks=2", "--temperature", 2, "--repeats", 2]


def test_a_killed_run_goes_on_and_equals_an_unbroken_one(command, tmp_path):
    options = [*SAMPLED, "--limit", 8, "--max-batch-size", 1]
    with subprocess.Popen([BIN / "shear", *command(*options)]) as process:
        while sum(path.read_bytes().count(b"\n") for path in cache_dir().glob("sequences/*/*")) < 4:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert (process.returncode, saved(tmp_path / "out")) == (-signal.SIGKILL, [])
    invoke(command(*options))
    invoke(command(*options, "--model-args", "resume=false", output="unbroken"))
    assert outcome(tmp_path / "out") == outcome(tmp_path / "unbroken")
    [resumed], [unbroken] = (
        [r["config"]["shear"] for r, _ in saved(tmp_path / o)] for o in ("out", "unbroken")
    )
    assert resumed["sequences_from_cache"] >= 3
    assert 0 < resumed["tokens_computed"] < unbroken["tokens_computed"]


def test_two_processes_give_one_processs_samples_and_scores(command, tmp_path):
    """An odd number of problems, so that the harness pads one process. Both are given one problem."""
    problems = [{"problem": text, "answer": "7"} for text in ("3 + 4?", "3 + 4?", "9 - 2?")]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    options = [*SAMPLED, "--tasks", "shear_custom", "--metadata", f"data={tmp_path / 'problems.jsonl'}"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    # `--cpu` would start only one process.
    launch = f"launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    done = subprocess.run(
        [BIN / "accelerate", *launch.split(), "--no_python", BIN / "shear", *command(*options)],
        env=os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    alone = invoke(command(*options, "--model-args", "resume=false", output="alone"))
    assert done.stdout.count("shear+vote") == alone.stdout.count("shear+vote") > 0
    assert len(list(cache_dir().glob("sequences/*/*"))) == 2
    assert outcome(tmp_path / "out") == outcome(tmp_path / "alone")
    [(_, rows)] = saved(tmp_path / "out")
    assert len({response for row in rows for response in row["resps"][0]}) == 6


def test_a_users_multiple_choice_task_is_checked_and_run(command, tmp_path, monkeypatch):
    def ours_alone(**options):  # the harness's own index takes seconds
        return TaskManager(**options | {"include_path": shipped("tasks"), "include_defaults": False})

    monkeypatch.setattr(runs, "TaskManager", ours_alone)
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"q": "Is {n} odd?", "a": {n % 2}}}\n' for n in range(3)))
    task = {"task": "odd", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)}}
    task |= {"doc_to_text": "q", "doc_to_target": "a", "doc_to_choice": ["no", "yes"]}
    (tmp_path / "odd.yaml").write_text(json.dumps(task))
    options = ["--tasks", tmp_path / "odd.yaml", "--methods", "vanilla,shear"]
    for mistake, message in [
        (["--tasks", "shear_gsm8"], "did you mean shear_gsm8k"),
        (["--repeats", 2, "--temperature", 1], "only its YAML can set repeats"),
        (["--methods", "vanilla,cod"], "cannot give a loglikelihood"),
    ]:
        assert message in invoke(command(*options, *mistake)).stderr
    assert not saved(tmp_path / "out")
    assert "odd: acc" in invoke(command(*options)).stdout
