"""The build from end to end."""

import logging
import random
from contextlib import AbstractContextManager, closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shear_lmeval.build.analyses import analyse
from shear_lmeval.build.fit import fit
from shear_lmeval.build.labelled import Labelled
from shear_lmeval.build.options import BuildOptions
from shear_lmeval.build.page import render
from shear_lmeval.build.sharing import fill_store
from shear_lmeval.build.team import Team
from shear_lmeval.build.traces import TraceStore, generate_traces
from shear_lmeval.data.benchmarks import math_train
from shear_lmeval.data.problems import Problem, read_problems, user_turn
from shear_lmeval.editing.artifact import FORMAT, Artifact, Info, check_writable, read_folder, write_folder
from shear_lmeval.editing.identity import canonical_name, checkpoint_version, weight_sample
from shear_lmeval.editing.steps import StepRule
from shear_lmeval.engine import Engine, Stepper
from shear_lmeval.engine.architectures import check_architecture, exact_context
from shear_lmeval.errors import ShearError, explain
from shear_lmeval.generation.question import Question, digest
from shear_lmeval.generation.text import Codec, fix_date
from shear_lmeval.grading import label_steps, timeouts
from shear_lmeval.paths import cache_dir
from shear_lmeval.vllm_engine import VllmEngine
from shear_lmeval.vllm_engine.arguments import check_arguments, check_device, shaping
from shear_lmeval.vllm_engine.outline import outline

logger = logging.getLogger(__name__)


def build(
    options: BuildOptions,
    output: Path,
    device: str | None = None,
    max_rows: int | None = None,
    *,
    model: Any = None,
) -> tuple[Artifact, Path]:
    """Writes the artifact to `output`, on every machine. Returns it, and the folder that keeps its traces.

    `model` is the one that `options` names, if it is already loaded.
    """
    check_writable(output)
    if options.engine == "vllm":
        check_arguments(options.engine_args)
        check_device(device)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ShearError(f"--device {device}: {explain(error)}") from error
    plan, team = Plan(options), Team()
    if len(set(team.each(lambda: digest(plan.prompts, options.model_dump(exclude={"model", "data"}))))) > 1:
        raise ShearError("the processes were given different problems or options")
    placement = device or (team.device if team.size > 1 else "auto" if torch.cuda.is_available() else "cpu")

    def generate(share: list[int]) -> None:
        loaded = _load(options, placement) if model is None else model
        plan.generate(loaded, share, max_rows, quiet=team.rank > 0)

    def copy() -> None:
        if read_folder(output) != files:
            write_folder(output, files)

    fill_store(team, plan.store, plan.prompts, generate, options.refresh)
    files = team.first(lambda: _fit_and_explain(plan, output))
    team.in_turn(copy)
    return Artifact.load(output), plan.store.folder


class Plan:
    """A build's problems and prompts, and where their traces are kept. It loads no weights."""

    def __init__(self, options: BuildOptions) -> None:
        self.options, self.problems = options, _choose_problems(options)
        try:
            config = AutoConfig.from_pretrained(options.model, revision=options.revision)
            self._tokenizer = AutoTokenizer.from_pretrained(options.model, revision=options.revision)
        except (OSError, ValueError) as error:
            raise ShearError(f"cannot load {options.model}: {explain(error)}") from error
        fix_date(self._tokenizer)
        check_architecture(config)
        shape, self._context = config.get_text_config(), exact_context(config)
        if options.layer is not None and options.layer >= shape.num_hidden_layers:
            raise ShearError(
                f"--layer {options.layer}: the model's layers are 0 to {shape.num_hidden_layers - 1}"
            )
        self._texts, self.prompts = zip(*(_prompt(self._tokenizer, p) for p in self.problems), strict=True)
        if (longest := max(map(len, self.prompts))) >= self._context:
            raise ShearError(
                f"a problem of {longest} tokens leaves no room in the model's context of {self._context}"
            )
        # All that shapes a trace. The problems are left out, so that a larger build reuses a smaller one.
        self.checkpoint = checkpoint_version(options.model, options.revision)
        made_by = [canonical_name(options.model), self.checkpoint]
        made_by += map(str, sorted(shaping(options.engine_args).items()))
        key = digest(made_by, options.dtype, options.max_tokens, options.anchor, options.think_end)
        self.store = TraceStore(cache_dir() / "traces" / key[:16], shape.num_hidden_layers, shape.hidden_size)

    def generate(self, model: Any, share: list[int], max_rows: int | None, quiet: bool) -> None:
        options, store = self.options, self.store
        source = store.source() or {"dtype": str(model.dtype), "weight_sample": weight_sample(model)}
        store.save_source(source)
        codec = Codec(self._tokenizer, model, options.think_end)
        questions = [
            Question(codec, self._texts[i], self.prompts[i], options.max_tokens, self._context) for i in share
        ]
        rule = StepRule(codec.texts, options.think_end, options.anchor)
        try:
            with self._engine(model, max_rows) as engine:
                generate_traces(engine, questions, rule, store, _dtype(source), quiet)
        except OSError as error:
            raise ShearError(f"cannot save a trace in {store.folder}: {error.strerror}") from error

    def _engine(self, model: Any, max_rows: int | None) -> AbstractContextManager[Stepper]:
        options = self.options
        if options.engine == "hf":
            return nullcontext(Engine(model, max_rows=max_rows))
        context = min(self._context, max(map(len, self.prompts)) + options.max_tokens)
        return closing(VllmEngine(model, options.engine_args, context, max_rows, options.revision))


def _fit_and_explain(plan: Plan, output: Path) -> dict[str, bytes]:
    options, store, source = plan.options, plan.store, plan.store.source()
    assert source
    traces, timeouts_before = [store.trace(prompt) for prompt in plan.prompts], timeouts()
    labels = [label_steps(trace.steps, p.answer) for trace, p in zip(traces, plan.problems, strict=True)]
    steps = Labelled(labels, [trace.confidences for trace in traces], options.theta, options.seed)

    def read(layer: int, keep: np.ndarray | None = None) -> Tensor:
        return store.read_layer(plan.prompts, steps.lengths, layer, _dtype(source), keep)

    fitted = fit(steps, read, store.layers, options.layer)
    info = Info(
        format=FORMAT,
        model=canonical_name(options.model) if Path(options.model).is_dir() else options.model,
        anchor=options.anchor,
        think_end=options.think_end,
        **fitted.fields,
        build={
            "command": options.command,
            "checkpoint": plan.checkpoint,
            "dtype": source["dtype"],
            "versions": {name: version(name) for name in ("shear-lmeval", "torch", "transformers")},
        },
        figures={
            "problems": len(traces),
            "tokens": sum(trace.tokens for trace in traces),
            "cut_off": sum(trace.cut_off for trace in traces),
            "grader_timeouts": timeouts() - timeouts_before,
            **fitted.figures,
        },
        weight_sample=source["weight_sample"],
    )
    artifact = Artifact(info, fitted.direction, fitted.probe)
    artifact.save(output)  # first, so that nothing below can cost it
    try:
        figures, points = analyse(steps, read, store.layers, artifact)
        info.figures |= figures
        artifact.save(output, render(info, points))
    except Exception as error:
        logger.warning(f"The artifact is saved, but its analyses failed: {error!r}")
    return read_folder(output)


def _dtype(source: dict[str, Any]) -> torch.dtype:
    return getattr(torch, source["dtype"].removeprefix("torch."))


def _choose_problems(options: BuildOptions) -> list[Problem]:
    problems = read_problems(options.data) if options.data else math_train()
    # A problem that stood twice could be both trained and reported on.
    problems = list({problem.problem: problem for problem in problems}.values())
    random.Random(options.seed).shuffle(problems)
    return problems[: options.problems]


def _prompt(tokenizer: Any, problem: Problem) -> tuple[str, list[int]]:
    text = user_turn(problem.problem)
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return text, tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)


def _load(options: BuildOptions, placement: str) -> Any:
    if options.engine == "vllm":
        config = AutoConfig.from_pretrained(options.model, revision=options.revision)
        return outline(options.model, config, options.revision, options.dtype)
    try:
        return AutoModelForCausalLM.from_pretrained(
            options.model, revision=options.revision, dtype=options.dtype, device_map=placement
        ).eval()
    except OSError as error:
        raise ShearError(f"cannot load {options.model}: {explain(error)}") from error
