"""`shear compare`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from shear_lmeval.cli.report import show
from shear_lmeval.errors import ShearError
from shear_lmeval.report import write_report

METHODS = "vanilla,shear,vote"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEMO_METHODS = "vanilla,shear,shear_scaled,vote:split=paragraph:max_forks=3"
OWN_OPTIONS = {
    "pretrained": "--model",
    "method": "--methods",
    "engine": "--engine",
    "device": "--device",
    "batch_size": "--max-batch-size",
    "max_batch_size": "--max-batch-size",
}


def compare(
    model: Annotated[str | None, Option(help="A Hub id or a folder. By default, the demo's.")] = None,
    tasks: Annotated[str, Option(help="Tasks, groups or YAML files, parted by commas.")] = "shear_demo",
    methods: Annotated[
        str | None,
        Option(help=f"By default, {METHODS}. One may have its own settings: vote:vote_weight=probe."),
    ] = None,
    output: Annotated[Path, Option(help="For the results, samples and leaderboard.")] = Path("results"),
    limit: Annotated[int | None, Option(min=1, help="Only the first so many problems of a task.")] = None,
    repeats: Annotated[int, Option(min=1, help="Samples of each problem. Needs --temperature.")] = 1,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="By default, lm-eval's.")] = None,
    temperature: Annotated[float | None, Option(help="By default, decoding is greedy.")] = None,
    top_p: Annotated[float | None, Option(help="Needs --temperature.")] = None,
    top_k: Annotated[int | None, Option(help="Needs --temperature.")] = None,
    min_p: Annotated[float | None, Option(help="Needs --temperature.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="By default, each task's own budget.")] = None,
    model_args: Annotated[
        str, Option(help="As for lm_eval: dtype=float32,split=paragraph. Each method gets those it reads.")
    ] = "",
    metadata: Annotated[str, Option(help="For the tasks, as for lm_eval: data=problems.csv.")] = "",
    build_args: Annotated[str, Option(help="`shear build` options, if it must run: problems=200.")] = "",
    engine: Annotated[str | None, Option(help="hf, the default, or vllm.")] = None,
    device: Annotated[str | None, Option(help="By default, a GPU if there is one.")] = None,
    max_batch_size: Annotated[int | None, Option(min=1, help="Caps the sequences that run at once.")] = None,
    confirm_run_unsafe_code: Annotated[
        bool, Option("--confirm-run-unsafe-code", help="For lm-eval's own code tasks, which have no sandbox.")
    ] = False,
) -> None:
    """Run methods on one model and write their leaderboard. With no options, a demo.

    A comparison that was stopped goes on where it was.
    """
    from shear_lmeval import compare as comparison  # torch takes seconds to import
    from shear_lmeval.harness.runs import Evaluation, parse_pairs

    shared, for_tasks = parse_pairs("--model-args", model_args), parse_pairs("--metadata", metadata)
    if misplaced := shared.keys() & OWN_OPTIONS:
        raise ShearError(f"--model-args cannot set {min(misplaced)}: use {OWN_OPTIONS[min(misplaced)]}")
    if "repeats" in for_tasks:
        raise ShearError("--metadata cannot set repeats: use --repeats")
    evaluation = Evaluation(
        _listed("--tasks", tasks),
        for_tasks | ({"repeats": repeats} if repeats > 1 else {}),
        comparison.gen_kwargs(
            max_tokens, repeats, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p
        ),
        limit,
        seed,
        confirm_run_unsafe_code,
    )
    if methods is None:
        methods = DEMO_METHODS if model is None else METHODS
    folders = comparison.compare(
        {"pretrained": DEMO_MODEL if model is None else model}
        | shared
        | ({"engine": engine} if engine else {}),
        _listed("--methods", methods),
        evaluation,
        output,
        parse_pairs("--build-args", build_args),
        device,
        max_batch_size,
    )
    if folders:
        show(write_report(folders, output), output)


def _listed(option: str, text: str) -> list[str]:
    if names := [name for name in re.split(r"\s*,\s*", text.strip()) if name]:
        return list(dict.fromkeys(names))
    raise ShearError(f"{option} is empty")
