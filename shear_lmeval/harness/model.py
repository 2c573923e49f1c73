"""`--model shear`. It loads and tokenises as `--model hf` does, and runs on our engine."""

import gc
import logging
from collections import Counter
from collections.abc import Generator
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from accelerate.utils import gather_object
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length

from shear_lmeval.editing.identity import (
    checkpoint_version,
    files_checksum,
    runs_other_code,
    tensors_checksum,
)
from shear_lmeval.engine import Engine, Job, Request, Stepper
from shear_lmeval.engine.architectures import check_architecture
from shear_lmeval.errors import ShearError, explain, validated
from shear_lmeval.generation.driver import drive
from shear_lmeval.generation.question import Question, digest
from shear_lmeval.generation.resuming import Resuming, Table
from shear_lmeval.generation.text import Codec
from shear_lmeval.harness import arguments, cache, logs
from shear_lmeval.harness.tasks.backend import running_tasks, running_uncached
from shear_lmeval.method import Method, check_tokenizer, edit_scale
from shear_lmeval.response import Record, Response
from shear_lmeval.settings import ENGINE_SETTINGS, Decoding, Settings

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers

Score = tuple[float, bool, list[dict[str, Any]]]  # log-probability, whether greedy, steps


class ShearLM(HFLM):
    ENGINE = "hf"

    def __new__(cls, *_: Any, **kwargs: Any) -> "ShearLM":
        if cls is ShearLM and kwargs.get("engine") == "vllm":
            from shear_lmeval.harness.vllm_model import VllmLM  # it imports this module

            return super().__new__(VllmLM)
        return super().__new__(cls)

    def __init__(self, pretrained: Any = None, **kwargs: Any) -> None:
        settings, theirs = arguments.split_arguments(kwargs)
        self._check_engine(settings)
        self.settings, self._hf_arguments = settings, theirs
        self._artifact = arguments.named_artifact(settings)
        if pretrained is None:
            pretrained = arguments.default_model(self._artifact)
        self._name = pretrained if isinstance(pretrained, str) else pretrained.name_or_path
        if not isinstance(pretrained, str):
            self._check_before_loading(pretrained.config)
        device = theirs.get("device") or "cuda"
        if device.startswith("cuda") and not torch.cuda.is_available():
            device = "cpu"
        super().__init__(pretrained, **{"max_batch_size": None} | theirs | {"device": device})

        if accelerator := getattr(self, "accelerator", None):  # `hf` counts only one machine's GPUs
            self._rank, self._world_size = accelerator.process_index, accelerator.num_processes
        check_architecture(self.model.config, self.max_length)
        # Taken now, as training may go on writing there. Only the first process writes results.
        names = (pretrained, self.peft, self.delta) if self.rank == 0 else ()
        folders = [Path(name, theirs.get("subfolder") or "") for name in names if isinstance(name, str)]
        self._files_checksum = files_checksum(folders)
        self._loaded_classes = set(map(type, self.model.modules())) if isinstance(pretrained, str) else set()
        self._cache_file: Table | None = None
        self._totals: Counter[str] = Counter()
        self._totals_of: dict[str, Any] = {}  # the tasks of the evaluation that they count
        self._make_method()
        logs.log_records_with_samples()

    def use(self, settings: Settings) -> None:
        """Changes the method, and keeps the loaded model."""
        self._check_engine(settings)
        if any(getattr(settings, name) != getattr(self.settings, name) for name in ENGINE_SETTINGS):
            self.__dict__.pop("engine", None)
            gc.collect()  # the next engine sizes itself by the free memory
        self.settings, self._artifact = settings, arguments.named_artifact(settings)
        self._check_artifact(self.config)
        self._make_method()

    def _check_engine(self, settings: Settings) -> None:
        if settings.engine != self.ENGINE:
            raise ShearError(f"engine={settings.engine}: this model was made for engine={self.ENGINE}")

    def _make_method(self) -> None:
        artifact = self._artifact if self.settings.needs_artifact else None
        if artifact:
            artifact.check_weights(self._name, self.model)
        marker = self.think_end_token
        marker = self.tokenizer.decode([marker]) if isinstance(marker, int) else marker
        marker = marker or (self._artifact and self._artifact.info.think_end) or None
        self.codec = Codec(self.tokenizer, self.model, marker, always_thinks=self.think_end_token is not None)
        self.method = Method(self.settings, artifact, self.codec)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        lm = super().create_from_arg_obj(arg_dict, additional_config)
        arg_dict.setdefault("pretrained", lm.pretrained)  # the harness names the results' folder after it
        return lm

    def _get_config(self, pretrained: str, **kwargs: Any) -> None:
        try:
            super()._get_config(pretrained, **kwargs)
        except (OSError, ValueError) as error:
            raise ShearError(f"cannot load {pretrained}: {explain(error)}") from error
        self._check_before_loading(self.config)

    def _create_tokenizer(self, *args: Any, **kwargs: Any) -> None:
        super()._create_tokenizer(*args, **kwargs)
        if self._hf_arguments.get("think_end_token") is None:
            check_tokenizer(self.settings, self._artifact, self.tokenizer)

    def _check_before_loading(self, config: Any) -> None:
        theirs = self._hf_arguments
        arguments.check_known(theirs, config)
        check_architecture(config, theirs.get("max_length") or resolve_max_length(config.get_text_config()))
        self._check_artifact(config)

    def _check_artifact(self, config: Any) -> None:
        if self.settings.needs_artifact:
            self._artifact = self._artifact or arguments.own_artifact(self._name, self._hf_arguments)
            self._artifact.check_config(self._name, config)
            edit_scale(self.settings, self._artifact)

    @cached_property
    def engine(self) -> Engine:
        return Engine(
            self.model,
            max_rows=self.max_batch_size,
            kv_tokens=self.settings.kv_tokens,
            draft=self.settings.draft,
            graphs=self.settings.graphs,
            autocast=self.mixed_precision_dtype,
        )

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        if cache_hook.dbdict is not None:
            self._cache_file = cache.own_table(cache_hook.dbdict)

    def check(self, requests: list[Instance]) -> None:
        """Raises what this method would of an evaluation's requests, and generates nothing."""
        generating = [request for request in requests if request.request_type == "generate_until"]
        if len(generating) < len(requests):
            self.method.check_scoring()
        for question in self._questions(generating):
            next(self.method.procedure(question))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        questions = self._questions(requests)
        logs.warn_of_checkpoint(self.model.generation_config, any(q.sampling.temperature for q in questions))
        keys = [self.method.key(question) for question in questions]
        # Sorted, so that a prompt follows the one that it shares the most with.
        ordered = sorted(zip(keys, questions, strict=True), key=lambda pair: pair[1].prompt)
        work = {key: self.method.procedure(question) for key, question in ordered}
        records, totals = self._run(work, "Generating", disable_tqdm)

        for key, question in dict(ordered).items():
            totals.update(logs.count_sample(records[key], shrunk=question.room() < question.budget))
        logs.warn(self._add_totals(totals), self.settings, self.max_length)
        return [self._response(records[key]) for key in keys]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        self.batch_size_per_gpu = 2**20  # `hf` then hands over all its windows in one call
        return super().loglikelihood_rolling(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        def score(context: list[int], continuation: list[int]) -> Generator[list[Request], Job, Score]:
            if not continuation:
                return 0.0, True, []
            job = yield [Request(context, given=continuation)]
            return job.logprob, job.is_greedy, [asdict(step) for step in job.notes.steps] if job.notes else []

        self.method.check_scoring()
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        if (longest := max((len(a) + len(b) - 1 for a, b in pairs), default=0)) > self.max_length:
            raise ShearError(
                f"a request of {longest} tokens exceeds the context of {self.max_length}, "
                "and prompts are never cut"
            )
        if self.settings.vote:
            logger.warning(f"method={self.settings.method} has nothing to vote on in a loglikelihood task.")
        keys = [digest(pair) for pair in pairs]
        work = {key: score(*pair) for pair, key in sorted(zip(pairs, keys, strict=True))}
        scores, totals = self._run(work, "Scoring", disable_tqdm)
        totals.update(logs.count_steps(step for *_, steps in scores.values() for step in steps))
        self._add_totals(totals)
        return [scores[key][:2] for key in keys]

    def get_model_info(self) -> dict[str, Any]:
        ours = {"version": version("shear-lmeval"), "pretrained": self._name, "seed": torch.initial_seed()}
        checksum, whole = tensors_checksum(self.model.state_dict().items())
        ours |= {"weights_checksum": checksum if whole else None, "files_checksum": self._files_checksum}
        totals = logs.summary(self._totals, voted=self.settings.vote == "vote")
        return super().get_model_info() | {"shear": ours | self.method.describe() | totals}

    def _questions(self, requests: list[Instance]) -> list[Question]:
        self._refuse_votes_on_code(requests)
        questions: list[Question] = []
        context = self.max_length
        for i, (request, index) in enumerate(zip(requests, self._sample_indices(requests), strict=True)):
            if index is None:
                questions.append(questions[-1])  # so nothing more is generated
                continue
            text, given = request.args[:2]
            decoding = validated(lambda **kw: Decoding(**normalize_gen_kwargs(kw, self.max_gen_toks)), given)
            again = i > 0 and request is requests[i - 1]
            prompt = questions[-1].prompt if again else self.tok_encode(text) or [self.prefix_token_id]
            until = [stop for stop in decoding.until if stop]
            seed = (torch.initial_seed(), index)
            questions.append(
                Question(
                    self.codec, text, prompt, decoding.max_gen_toks, context, until, decoding.sampling, seed
                )
            )
        return questions

    def _sample_indices(self, requests: list[Instance]) -> list[int | None]:
        """Each request's place among all processes' samples of its prompt, since a task may ask one twice.

        None for the padding that evens out the processes.
        """
        repeats: Counter[int] = Counter()
        asked = []
        for i, request in enumerate(requests):
            repeats[id(request)] += 1
            if not (self.world_size > 1 and request.repeats and repeats[id(request)] > request.repeats):
                asked.append((request.doc_id or 0, self.rank, i, digest(request.task_name, request.args[0])))
        indices: list[int | None] = [None] * len(requests)
        samples: Counter[str] = Counter()
        for _, rank, i, prompt in sorted(gather_object(asked) if self.world_size > 1 else asked):
            if rank == self.rank:
                indices[i] = samples[prompt]
            samples[prompt] += 1
        return indices

    def _run(self, work: dict[str, Any], label: str, quiet: bool) -> tuple[dict[str, Any], Counter[str]]:
        """Each procedure's result, and what it took."""
        engine: Stepper = self.engine
        totals: Counter[str] = Counter()
        if resuming := self._resuming():
            engine, totals = resuming, resuming.totals
            work = {key: resuming.counted(procedure) for key, procedure in work.items()}
        before = engine.counts.kept
        results = dict(drive(engine, self.method.tap, work, label, quiet or self.rank != 0))
        totals["computed"] = engine.counts.kept - before
        return results, totals

    def _resuming(self) -> Resuming | None:
        if running_uncached(self):  # the harness never takes back an earlier run's cache
            self._cache_file = None
        if self._cache_file is None:
            if not self.settings.resume:
                return None
            if runs_other_code(self.model, self._loaded_classes):
                logger.warning("The model has hooks or layers of its own, so no sequence is saved or reused.")
                return None
        codec = self.codec
        text = [self.tokenizer.get_vocab(), codec.special, codec.think_end, codec.always_thinks]
        return cache.resuming(
            self.engine, self._cache_file, [self._identity(), text], self.settings, self.method
        )

    def _identity(self) -> list[Any]:
        """Changes when the model does. It is taken for each run, as the caller may have trained the model."""
        checksum, whole = tensors_checksum([*self.model.state_dict().items(), *self.model.named_buffers()])
        # An adapter's scale is in its files, not in its weights.
        names = filter(None, [self.peft] if whole else [self._name, self.peft, self.delta])
        subfolder = self._hf_arguments.get("subfolder")
        files = [(name, checkpoint_version(name, self.revision, subfolder)) for name in names]
        config = self.model.config.to_dict() | {"_name_or_path": None}
        return [checksum, files, config, self.mixed_precision_dtype]

    def _add_totals(self, totals: Counter[str]) -> Counter[str]:
        """Every process calls this equally often, as the harness asks them all for the same request types."""
        everyone: Counter[str] = Counter()
        for theirs in self.gather_object(totals) or []:
            everyone.update(theirs)
        if (tasks := running_tasks()) and tasks is not self._totals_of:
            self._totals, self._totals_of = Counter(), tasks
        self._totals.update(everyone)
        return everyone

    def _response(self, record: Record) -> Response:
        """With `think_end_token`, tasks see only what follows it, as with `hf`. The record keeps it all."""
        if self.think_end_token is None:
            return Response.of(record.text, record)
        return Response.of(record.text.rpartition(self.codec.think_end)[2].lstrip(), record)

    def _refuse_votes_on_code(self, requests: list[Instance]) -> None:
        tasks = running_tasks()
        for name in {request.task_name for request in requests} & tasks.keys() if self.settings.vote else ():
            if not getattr(tasks[name], "votable", not tasks[name].config.unsafe_code):
                raise ShearError(f"{name} asks for code, which method={self.settings.method} cannot vote on")
