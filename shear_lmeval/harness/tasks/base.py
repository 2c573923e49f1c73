"""What all our tasks share: repeats, generation settings, and one grading pass over every sample."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any, ClassVar

import datasets
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask
from lm_eval.config.group import AggMetricConfig

from shear_lmeval.errors import ShearError
from shear_lmeval.harness.tasks import decoding, scoring
from shear_lmeval.harness.tasks.backend import Backend, running_groups, running_model
from shear_lmeval.harness.tasks.scoring import Grade, Sample

Doc = dict[str, Any]


class ShearTask(ConfigurableTask):
    """Subclasses load their documents and grade them; `columns` is the place to report more.

    The YAML names the subclass under `class:`, and needs no `metric_list` or `filter_list`.
    `self.config.metadata` holds the YAML's metadata, the model's arguments and `--metadata`.
    """

    headline: ClassVar[str]  # the name of the share of samples that are correct
    votable: ClassVar[bool] = False  # whether two answers can be compared, and so voted on
    stock_protocol: ClassVar[bool] = False  # whether requests must stay as the harness would make them

    def __init__(self, config: dict[str, Any]) -> None:
        config = {"test_split": "test", "metric_list": [], **config}
        config.pop("class", None)
        repeats = config.setdefault("metadata", {}).get("repeats", config.get("repeats", 1))
        super().__init__(config=config | {"repeats": decoding.count("repeats", repeats)})

    @abstractmethod
    def load_docs(self) -> list[Doc]:
        """The problems. Each is logged whole."""

    @abstractmethod
    def grade(self, docs: list[Doc], samples: list[list[Sample]]) -> list[list[Grade]]:
        """Grade `samples[i]` against `docs[i]`. One call has all of this process's documents."""

    def columns(self, doc: Doc, grades: list[Grade]) -> dict[str, float]:
        """One problem's values."""
        return {
            self.headline: fmean(grade.correct for grade in grades),
            **scoring.pass_columns(grades),
            **scoring.explaining_columns(grades),
        }

    def download(self, dataset_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self.dataset = {self.config.test_split: datasets.Dataset.from_list(self.load_docs())}

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        if key == "generation_kwargs" and update and not self.stock_protocol:
            value, update = decoding.overridden(self.config.generation_kwargs, value), False
        super().set_config(key, value, update)

    def build_all_requests(self, **kwargs: Any) -> None:
        if self.config.repeats > 1 and not decoding.samples(self.config.generation_kwargs):
            raise ShearError(
                f"{self.config.task}: repeats={self.config.repeats} with greedy decoding would give the same "
                f"response every time. Sample with {decoding.HOW_TO_SAMPLE}."
            )
        if subset := kwargs.get("samples"):
            subset[:] = sorted(set(subset))  # in place: the harness labels the logged rows from this list
        problems = min(len(subset or self.eval_docs), kwargs.get("limit") or math.inf)
        if problems < (processes := kwargs.get("world_size", 1)):  # the harness would fail in some of them
            raise ShearError(
                f"{self.config.task}: {processes} processes need as many problems, not {problems}."
            )
        # The request cache would replay another run's settings, repeats or data file.
        super().build_all_requests(**kwargs | {"cache_requests": False})

        backend = self._backend = Backend(running_model(), self.config.metadata)
        if not self.stock_protocol:
            backend.ignore_checkpoint_settings(self.instances)
            if not kwargs.get("apply_chat_template"):
                backend.warn_of_unused_chat_template(self.config.task)
        elif decoding.budget(self.config.generation_kwargs) < (backend.context or math.inf):
            return  # the stock task runs with this budget, so its score must stand
        if note := backend.fit_budgets(self.instances):
            self.config.metadata["budget_shrunk"] = note

    def apply_filters(self) -> None:
        self._backend.finish()
        for request in self.instances:
            del request.resps[request.repeats :]  # the padding that evens out several processes
        if self._predict_only:
            super().apply_filters()
            return
        samples = [
            [self._backend.sample(request, text) for text in request.resps] for request in self.instances
        ]
        graded = self.grade([request.doc for request in self.instances], samples)
        for request, grades in zip(self.instances, graded, strict=True):
            request.filtered_resps["none"] = grades

    def process_results(self, doc: Doc, results: list[Any]) -> dict[str, float]:
        if self._predict_only:
            return super().process_results(doc, results)
        [grades] = results
        if isinstance(grades, str):  # a bare response, as other tasks take it
            [grades] = self.grade([doc], [[Sample(grades)]])
        columns = self.columns(doc, grades)
        if new := [name for name in columns if name not in self._higher_is_better]:
            self._higher_is_better |= {name: name not in scoring.LOWER_IS_BETTER for name in new}
            self._average_in_groups([name for name in new if name != "timeouts"])  # a count, not a share
        return columns

    def _average_in_groups(self, names: list[str]) -> None:
        """A group's YAML cannot list the columns that depend on the model or the repeats, such as maj@16."""
        for group in running_groups().values():
            if (group.metadata or {}).get("average_every_column") and self in group.get_all_tasks():
                listed = {entry.metric for entry in group.aggregate_metric_list}
                group.aggregate_metric_list += [
                    AggMetricConfig(name, weight_by_size=False) for name in names if name not in listed
                ]

    def aggregation(self) -> dict[str, Callable[..., Any]]:
        """The harness gives its own `mean` a standard error over problems."""
        return defaultdict(lambda: mean, super().aggregation(), timeouts=sum)

    @property
    def _predict_only(self) -> bool:
        return "bypass" in self._metric_fn_list
