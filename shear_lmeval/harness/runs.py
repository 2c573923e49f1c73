"""Runs lm-eval as its command would, but on a model that is already loaded."""

import copy
import difflib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from lm_eval import simple_evaluate
from lm_eval._cli.utils import key_val_to_dict
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

from shear_lmeval.errors import ShearError, explain
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.harness.tasks.backend import running_tasks
from shear_lmeval.paths import shipped
from shear_lmeval.settings import Settings

SEEDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")


def parse_pairs(option: str, text: str) -> dict[str, Any]:
    """`a=1,b=x`, with the types that `lm_eval` would give them."""
    try:
        return {name.strip(): value for name, value in key_val_to_dict(text.strip(" ,")).items()}
    except ValueError as error:
        raise ShearError(f"{option}: {explain(error)}") from None


class _Rehearsed(Exception):
    """All was checked, and the model would now start."""


@dataclass
class Evaluation:
    """All of an `lm_eval` command but the model."""

    tasks: list[str]
    metadata: dict[str, Any]
    gen_kwargs: dict[str, Any]
    limit: int | None
    seed: int | None
    confirm_run_unsafe_code: bool

    @cached_property
    def _manager(self) -> TaskManager:
        ours = TaskManager(include_path=shipped("tasks"), include_defaults=False, metadata=self.metadata)
        if set(self.tasks) <= set(ours.all_tasks):  # the harness's own index takes seconds
            return ours
        return TaskManager(metadata=self.metadata)

    def check_names(self) -> None:
        known = self._manager.all_tasks
        for name in self.tasks:
            if name not in known and not (name.endswith(".yaml") and Path(name).is_file()):
                close = difflib.get_close_matches(name, known, 1)
                raise ShearError(f"unknown task {name!r}" + (f": did you mean {close[0]}?" if close else ""))

    def rehearse(self, lm: ShearLM, methods: Sequence[Settings]) -> None:
        """Loads the tasks and puts their requests to each method, up to where it would generate."""

        def check(_: Any) -> NoReturn:
            tasks = running_tasks()
            for name, task in tasks.items():
                if self.metadata.get("repeats", task.config.repeats) != task.config.repeats:
                    raise ShearError(f"{name} is not one of our tasks, so only its YAML can set repeats")
            requests = [request for task in tasks.values() for request in task.instances]
            for settings in methods:
                lm.use(settings)
                lm.check(requests)
            raise _Rehearsed

        stand_in = copy.copy(lm)
        stand_in.__dict__.update(generate_until=check, loglikelihood=check, loglikelihood_rolling=check)
        try:
            self._evaluate(stand_in)
        except _Rehearsed:
            return
        except (OSError, ValueError) as error:
            raise ShearError(explain(error)) from error

    def run(self, lm: ShearLM, model_args: dict[str, Any], folder: Path) -> None:
        """`folder` then has the results and samples of this run, in place of an earlier one's."""
        staging = folder.with_name(f".{folder.name}.partial")
        tracker = EvaluationTracker(output_path=str(staging))
        results = self._evaluate(lm, model_args=model_args, evaluation_tracker=tracker)
        if results is None:  # not the first process
            return
        results["config"]["model"] = tracker.general_config_tracker.model_source = "shear"
        samples = {
            task: sorted(rows, key=lambda row: row["doc_id"]) for task, rows in results.pop("samples").items()
        }
        shutil.rmtree(staging, ignore_errors=True)
        tracker.save_results_aggregated(results, samples)
        for task, rows in samples.items():
            tracker.save_results_samples(task, rows)
        if not _is_whole(staging, sum(map(len, samples.values()))):
            shutil.rmtree(staging, ignore_errors=True)
            raise ShearError(f"cannot write the results to {folder}: is the disk full?")
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)

    def _evaluate(self, lm: ShearLM, **options: Any) -> Any:
        return simple_evaluate(
            model=lm,
            tasks=list(self.tasks),
            task_manager=self._manager,
            apply_chat_template=bool(lm.tokenizer.chat_template),
            gen_kwargs=dict(self.gen_kwargs) or None,
            limit=self.limit,
            confirm_run_unsafe_code=self.confirm_run_unsafe_code,
            max_batch_size=lm.max_batch_size,
            device=str(lm.device),
            **({} if self.seed is None else dict.fromkeys(SEEDS, self.seed)),
            **options,
        )


def _is_whole(folder: Path, rows: int) -> bool:
    """The harness only warns of a write that failed."""
    try:
        [results] = folder.glob("*/results_*.json")
        json.loads(results.read_bytes())
    except ValueError:
        return False
    return rows == sum(path.read_bytes().count(b"\n") for path in folder.glob("*/samples_*.jsonl"))
