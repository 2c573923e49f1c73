"""Output files that the real harness wrote."""

import csv
import json
from unittest import mock

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

from shear_lmeval.paths import shipped
from shear_lmeval.report import write_report
from tests import tiny
from tests.tasks.scripted import ScriptedLM, box

PROBLEMS = 12
MARKUP = "</script><!--<script><img src=x onerror='window.ran=1'> =1+1 \\end{document} 😀 **x**"


class Scripted(ScriptedLM):
    """Goes by any name in the results, as a backend does."""

    def __init__(self, script, info):
        super().__init__(script)
        self.get_model_info = lambda: info

    def chat_template(self, chat_template=False):
        return "{{ messages }}"


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    """Tasks in the harness's own style. The answer to problem n is n."""
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"problem": f"Say {n} now. {MARKUP}", "answer": str(n)} for n in range(PROBLEMS)]
    for name, some in {"all": rows, "few": rows[:4], "other": rows[::-1]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))

    def task(name, data="all", **fields):
        source = {"data_files": {"test": str(folder / f"{data}.jsonl")}, "cache_dir": str(folder / "cache")}
        return {
            **{"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"},
            **{"doc_to_text": "problem", "doc_to_target": "answer", "generation_kwargs": {"until": ["Q:"]}},
            **{"metric_list": [{"metric": "exact_match"}], **fields},
        }

    def group(name, by_size):
        metrics = [{"metric": "exact_match", "weight_by_size": by_size}]
        return {"group": name, "task": ["plain", "short"], "aggregate_metric_list": metrics}

    filters = [
        {
            "name": name,
            "filter": [{"function": "regex", "regex_pattern": pattern}, {"function": "take_first"}],
        }
        for name, pattern in {"strict": r"^(\d+)$", "loose": r"(\d+)"}.items()
    ]
    choice = {"output_type": "multiple_choice", "doc_to_choice": ["7", "3"], "doc_to_target": 0}
    choice |= {"generation_kwargs": None, "metric_list": [{"metric": "acc"}, {"metric": "mcc"}]}
    configs = [task("plain"), task("short", "few"), task("gpqa_main"), task("filtered", filter_list=filters)]
    for i, config in enumerate(
        [*configs, task("choice", **choice), group("even", False), group("sized", True)]
    ):
        (folder / f"{i}.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture(scope="session")
def evaluate(task_folder):
    """Runs the harness and saves what its command would. Returns the results file."""

    def run(output, model, task="shear_custom", arguments=None, metadata=None, log=True, **options):
        metadata = ({"data": str(task_folder / "all.jsonl")} if task == "shear_custom" else {}) | (
            metadata or {}
        )
        folders = [str(shipped("tasks")), str(task_folder)]
        manager = TaskManager(
            include_path=folders, include_defaults=False, metadata=(arguments or {}) | metadata
        )
        tracker = EvaluationTracker(output_path=str(output))
        with mock.patch("lm_eval.evaluator.add_env_info"):  # seconds spent listing the installed packages
            results = simple_evaluate(
                model,
                arguments,
                [task],
                task_manager=manager,
                evaluation_tracker=tracker,
                bootstrap_iters=10,
                **options,
            )
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples if log else None)
        for name in samples if log else ():
            tracker.save_results_samples(name, samples[name])
        [path] = output.glob(f"*/results_{tracker.date_id}.json")
        return path

    return run


@pytest.fixture
def scripted(evaluate, tmp_path):
    """A run that gets these problems right: a collection, or a list of one for each repeat."""

    def run(name, right, task="shear_custom", arguments=None, say=box, **options):
        repeats = right if isinstance(right, list) else [right]
        asked = []

        def script(request):
            asked.append(request)
            n = int(request.doc["answer"])
            return say(n if n in repeats[(len(asked) - 1) % len(repeats)] else 99)

        if len(repeats) > 1:
            options = {"gen_kwargs": {"temperature": 0.7}, "metadata": {"repeats": len(repeats)}} | options
        arguments = {"pretrained": "org/model"} | (arguments or {})
        return evaluate(tmp_path / "runs", Scripted(script, {"model": name}), task, arguments, **options)

    return run


@pytest.fixture
def report(tmp_path):
    """Returns what is printed, on one line, and the CSV's rows."""

    def run(*folders, **options):
        text = write_report(folders or [tmp_path / "runs"], tmp_path / "report", **options)
        with (tmp_path / "report/leaderboard.csv").open(newline="", encoding="utf-8") as file:
            return " ".join(text.split()), list(csv.DictReader(file))

    return run


@pytest.fixture(scope="session")
def model_runs(evaluate, tmp_path_factory):
    """A tiny model that ends now and then, under `--model hf` and under several of our methods."""
    folder = tmp_path_factory.mktemp("model_runs")
    tokenizer, checkpoint = AutoTokenizer.from_pretrained(tiny.SMOL), str(folder / "model")
    tiny.talker(tokenizer, [*tiny.WORDS, tokenizer.eos_token], seed=2).save_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    tiny.artifact(checkpoint, edit_size=0.5).save(folder / "artifact")
    model, artifact = {"pretrained": checkpoint, "resume": False}, {"artifact": str(folder / "artifact")}
    options = {"limit": 8, "gen_kwargs": {"max_gen_toks": 40}, "device": "cpu", "apply_chat_template": True}
    vote = {"method": "vote", "split": "paragraph", "vote_stop": "all"}
    with mock.patch("lm_eval.models.huggingface.HfApi", side_effect=OSError):  # a folder is not on the Hub
        for task in ("shear_custom", "choice"):
            evaluate(folder, "hf", task, {"pretrained": checkpoint}, batch_size=8, **options)
            evaluate(folder, "shear", task, model | {"method": "vanilla"}, **options)
        for method in [
            artifact | {"method": "shear_scaled", "strength": 0.5},
            artifact | {"method": "shear_scaled", "strength": 2},
            vote,
            vote | artifact | {"vote_weight": "probe"},
        ]:
            evaluate(folder, "shear", arguments=model | method, **options)
    return folder
