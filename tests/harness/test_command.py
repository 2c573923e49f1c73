"""The stock command, on our wheel installed outside the checkout."""

import json
import os
import site
import socket
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shear_lmeval.editing.artifact import built_folder
from tests import tiny

MATHS = [f"shear_{name}" for name in ("aime24", "aime25", "amc23", "gsm8k", "math500", "olympiad")]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A Python with the wheel installed. It borrows this one's packages, but not its `.pth` files."""
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, Path(__file__).parents[2]]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(folder / "venv")
    [packages], [wheel] = (folder / "venv").glob("**/site-packages"), folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(packages)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def python(*arguments, **environment):
        command = [folder / "venv/bin/python", *map(str, arguments)]
        return subprocess.run(
            command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )

    return python, packages


def outputs(folder):
    [results] = folder.glob("*/results_*.json")
    samples = {
        path.name.removeprefix("samples_").rpartition("_")[0]: list(
            map(json.loads, path.read_text().splitlines())
        )
        for path in folder.glob("*/samples_*.jsonl")
    }
    return json.loads(results.read_text()), samples


def test_the_wheel_ships_tasks_and_artifacts_and_starts_light(installed):
    python, packages = installed
    assert (packages / "shear_lmeval/tasks/aime24.yaml").exists()
    assert len(list(packages.glob("shear_lmeval/artifacts/*/weights.safetensors"))) == 2
    assert not (packages / "tasks").exists()
    loaded = python(
        "-c", "import sys; print(*sorted(m for m in sys.modules if 'shear' in m or 'torch' in m))"
    )
    assert loaded.stdout.split() == ["shear_lmeval", "shear_lmeval._autoload"]


def test_runs_our_tasks_and_stock_ones_with_no_flag(installed, talker_folder, shared_data, tmp_path):
    tiny.artifact(talker_folder).save(built_folder(talker_folder))
    tasks = ["aime24", "aime25", "shear_demo", *MATHS]
    done = installed[0](
        *("-m", "lm_eval", "--model", "shear", "--model_args", f"pretrained={talker_folder},max_length=600"),
        *("--tasks", ",".join(tasks), "--limit", 2, "--log_samples", "--output_path", tmp_path),
        SHEAR_DATA_DIR=str(shared_data / "hub"),
    )
    assert done.returncode == 0, done.stderr
    assert "tokens/s" in done.stderr
    results, samples = outputs(tmp_path)
    assert all(0 <= results["results"][task]["math_equal,none"] <= 1 for task in tasks)
    assert "exact_match,none" in results["results"]["aime24"]
    assert results["config"]["shear"]["steps_edited"] > 0
    for row in (row for task in tasks for row in samples[task]):
        [record] = row["shear"]
        assert record["text"] == row["resps"][0][0]
        assert record["tokens"] > 0
        assert record["steps"][0].keys() == {"token", "c", "alpha", "size", "offset"}


def test_two_processes_give_one_processs_samples(installed, talker_folder):
    """An odd number of problems, so that the harness pads one process."""
    tiny.artifact(talker_folder).save(built_folder(talker_folder))
    script = f"""if True:
        import json, sys
        from lm_eval import simple_evaluate, tasks
        from shear_lmeval.paths import shipped
        manager = tasks.TaskManager(None, str(shipped("tasks")), False, {{"repeats": 2}})
        arguments = {{"pretrained": {talker_folder!r}, "resume": False}}
        results = simple_evaluate(model="shear", model_args=arguments, limit=3,
            tasks=["shear_demo"], gen_kwargs={{"temperature": 2.0, "max_gen_toks": 20}}, task_manager=manager)
        if results:
            rows = sorted((row["doc_id"], row["resps"]) for row in results["samples"]["shear_demo"])
            totals = [results["config"]["shear"][name] for name in ("samples", "steps_edited")]
            print(json.dumps([rows, results["results"]["shear_demo"]["no_answer,none"], totals]))
    """
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = str(unused.getsockname()[1])
    group = {
        "WORLD_SIZE": "2",
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environments = [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"] + [{}]
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda environment: installed[0]("-c", script, **environment), environments))
    assert [run.returncode for run in runs] == [0, 0, 0], [run.stderr[-2000:] for run in runs]
    together, alone = (json.loads(run.stdout.splitlines()[-1]) for run in (runs[0], runs[2]))
    assert together == alone
    assert together[2][0] == 6


def test_a_mistake_is_one_line(installed):
    done = installed[0](
        "-m", "lm_eval", "--model", "shear", "--model_args", "beta=-1", "--tasks", "shear_demo"
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: beta=-1.0")
    assert "Traceback" not in done.stderr


def test_the_engine_and_the_edit_import_without_the_harness(installed):
    heavy = {"lm_eval", "datasets", "platformdirs"}
    code = f"import sys, shear_lmeval.editing.editor; print({heavy} & sys.modules.keys())"
    assert installed[0]("-c", code).stdout.strip() == "set()"
