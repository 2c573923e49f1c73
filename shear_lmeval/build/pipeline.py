"""The build from end to end."""

import json
import random
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shear_lmeval.build.fit import fit
from shear_lmeval.build.options import BuildOptions
from shear_lmeval.build.traces import TraceStore, generate_traces
from shear_lmeval.data.benchmarks import math_train
from shear_lmeval.data.problems import Problem, read_problems, user_turn
from shear_lmeval.editing.artifact import FORMAT, Artifact, Info, check_writable
from shear_lmeval.editing.identity import canonical_name, checkpoint_version, weight_sample
from shear_lmeval.editing.steps import StepRule
from shear_lmeval.engine import Engine
from shear_lmeval.engine.architectures import check_architecture, exact_context
from shear_lmeval.errors import ShearError, explain
from shear_lmeval.generation.question import Question, digest
from shear_lmeval.generation.text import Codec
from shear_lmeval.grading import label_steps, timeouts
from shear_lmeval.paths import cache_dir


def build(
    options: BuildOptions,
    output: Path,
    device: str | None = None,
    max_rows: int | None = None,
    *,
    model: Any = None,
) -> tuple[Artifact, Path]:
    """Writes the artifact to `output`. Returns it, and the folder that keeps its traces.

    `model` is the one that `options` names, if it is already loaded.
    """
    check_writable(output)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ShearError(f"--device {device}: {explain(error)}") from error
    problems = _choose_problems(options)
    try:
        config = AutoConfig.from_pretrained(options.model, revision=options.revision)
        tokenizer = AutoTokenizer.from_pretrained(options.model, revision=options.revision)
    except (OSError, ValueError) as error:
        raise ShearError(f"cannot load {options.model}: {explain(error)}") from error
    check_architecture(config)
    shape, context = config.get_text_config(), exact_context(config)
    if options.layer is not None and options.layer >= shape.num_hidden_layers:
        raise ShearError(
            f"--layer {options.layer}: the model's layers are 0 to {shape.num_hidden_layers - 1}"
        )
    texts, prompts = zip(*(_prompt(tokenizer, problem) for problem in problems), strict=True)
    if (longest := max(map(len, prompts))) >= context:
        raise ShearError(f"a problem of {longest} tokens leaves no room in the model's context of {context}")

    # Everything that shapes a trace. The problems are left out, so that a larger build reuses a smaller one.
    made_by = [canonical_name(options.model), checkpoint_version(options.model, options.revision)]
    key = digest(made_by, options.dtype, options.max_tokens, options.anchor, options.think_end)
    store = TraceStore(cache_dir() / "traces" / key[:16], shape.num_hidden_layers, shape.hidden_size)
    store.folder.mkdir(parents=True, exist_ok=True)
    about = store.folder / "model.json"
    with FileLock(store.folder / "lock"):
        if missing := [(t, p) for t, p in zip(texts, prompts, strict=True) if not store.has(p)]:
            model = _load(options, device) if model is None else model
            store.write_json(about, {"dtype": str(model.dtype), "weight_sample": weight_sample(model)})
            codec = Codec(tokenizer, model, options.think_end)
            questions = [
                Question(codec, text, prompt, options.max_tokens, context) for text, prompt in missing
            ]
            rule = StepRule(codec.texts, options.think_end, options.anchor)
            generate_traces(Engine(model, max_rows=max_rows), questions, rule, store, model.dtype)
            del model

    source = json.loads(about.read_bytes())
    dtype = getattr(torch, source["dtype"].removeprefix("torch."))
    traces, timeouts_before = [store.trace(prompt) for prompt in prompts], timeouts()
    labels = [label_steps(trace.steps, p.answer) for trace, p in zip(traces, problems, strict=True)]
    counts = [len(trace) for trace in labels]
    fitted = fit(
        labels,
        lambda layer: store.read_layer(prompts, counts, layer, dtype),
        store.layers,
        layer=options.layer,
        theta=options.theta,
        seed=options.seed,
    )
    info = Info(
        format=FORMAT,
        model=made_by[0] if Path(options.model).is_dir() else options.model,
        layer=fitted.layer,
        anchor=options.anchor,
        tau_low=fitted.taus[0].item(),
        tau_high=fitted.taus[1].item(),
        think_end=options.think_end,
        edit_size=fitted.edit_size,
        build={
            "command": options.command,
            "checkpoint": made_by[1],
            "dtype": source["dtype"],
            "versions": {name: version(name) for name in ("shear-lmeval", "torch", "transformers")},
        },
        figures={
            "problems": len(problems),
            "tokens": sum(trace.tokens for trace in traces),
            "cut_off": sum(trace.cut_off for trace in traces),
            "grader_timeouts": timeouts() - timeouts_before,
            **fitted.figures,
        },
        weight_sample=source["weight_sample"],
    )
    artifact = Artifact(info, fitted.direction, fitted.probe)
    artifact.save(output)
    return artifact, store.folder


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
        # Some templates print the date, which would make tomorrow's prompts new ones.
        today = date(2025, 1, 1).strftime
        text = tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, strftime_now=today
        )
    return text, tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)


def _load(options: BuildOptions, device: str | None) -> Any:
    placement = device or ("auto" if torch.cuda.is_available() else "cpu")
    return AutoModelForCausalLM.from_pretrained(
        options.model, revision=options.revision, dtype=options.dtype, device_map=placement
    ).eval()
