"""`shear build`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from shear_lmeval.build.options import BuildOptions
from shear_lmeval.errors import validated

DEFAULT = BuildOptions(model="")


def build(
    context: typer.Context,
    model: Annotated[str, Option(help="A Hub id or a folder.")],
    output: Annotated[Path | None, Option(help="By default, where `--model shear` will find it.")] = None,
    problems: Annotated[int, Option(help="How many to use, at most.")] = DEFAULT.problems,
    data: Annotated[
        Path | None, Option(help="JSONL or CSV of problems and answers, in place of MATH.")
    ] = None,
    max_tokens: Annotated[int, Option(help="The budget of each trace.")] = DEFAULT.max_tokens,
    layer: Annotated[int | None, Option(help="By default, the best by Ridge R².")] = None,
    theta: Annotated[float, Option(help="The share of later steps that must be correct.")] = DEFAULT.theta,
    anchor: Annotated[str, Option(help="A step's first_token, or the delimiter before it.")] = DEFAULT.anchor,
    think_end: Annotated[str, Option(help="The marker that ends the reasoning.")] = DEFAULT.think_end,
    seed: Annotated[int, Option(help="For the problems, the splits and the probe.")] = DEFAULT.seed,
    revision: Annotated[str | None, Option(help="A Hub branch, tag or commit.")] = None,
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = DEFAULT.dtype,
    device: Annotated[str | None, Option(help="By default, all the GPUs there are, else the CPU.")] = None,
    max_batch_size: Annotated[int | None, Option(min=1, help="Caps the traces that run at once.")] = None,
    engine: Annotated[str, Option(help="hf or vllm, to generate the traces.")] = DEFAULT.engine,
    engine_args: Annotated[str, Option(help="vLLM's own: tensor_parallel_size=4.")] = "",
    refresh: Annotated[
        bool, Option("--refresh", help="Generate again the saved traces that lack token confidence.")
    ] = False,
) -> None:
    """Build a model's probe and direction. A build that was stopped goes on where it was."""
    given = {name: context.params[name] for name in BuildOptions.model_fields}
    given["engine_args"] = {}
    if engine_args:
        from shear_lmeval.harness.runs import parse_pairs

        given["engine_args"] = parse_pairs("--engine-args", engine_args)
    options = validated(BuildOptions, given)
    from accelerate import PartialState  # torch takes seconds to import

    from shear_lmeval.build import pipeline
    from shear_lmeval.editing.artifact import PAGE, built_folder

    output = output or built_folder(model)
    artifact, traces = pipeline.build(options, output, device, max_batch_size)

    info, figures = artifact.info, artifact.info.figures
    lines = {
        "Traces": "{problems} ({cut_off} cut off), {steps} steps, {correct_steps:.1%} correct".format(
            **figures
        ),
        "Layer": info.layer,
        "Held-out AUC": "{held_out_auc:.3f} on {held_out_steps} steps".format(**figures),
        "Valid s*": figures["valid_stability_indices"],
        "Direction consistency": (
            "{direction_consistency:.3f} ({direction_consistency_left_out:.3f} leaving each trace out)"
        ).format(**figures),
        "Relative edit size": f"{info.edit_size:.2%}" if info.edit_size else "no step is below tau_low",
        "Grader time-outs": figures["grader_timeouts"],
        "Token confidence": "kept" if info.token else "absent from some saved traces: --refresh adds it",
        "Artifact": output,
        "Analyses": output / PAGE if (output / PAGE).exists() else "failed",
        "Traces kept in": traces,
    }
    if PartialState().is_main_process:
        typer.echo("\n".join(f"{name:<22}{value}" for name, value in lines.items()))
