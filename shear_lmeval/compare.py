"""From a model to a leaderboard: every method on one loaded model, under one protocol."""

import gc
import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shear_lmeval.build import pipeline
from shear_lmeval.build.options import BuildOptions
from shear_lmeval.editing.artifact import built_folder, check_writable, find
from shear_lmeval.errors import ShearError, validated
from shear_lmeval.generation.question import digest
from shear_lmeval.generation.text import fix_date
from shear_lmeval.harness.arguments import named_artifact, split_arguments
from shear_lmeval.harness.cache import HARMLESS, without
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.harness.runs import Evaluation, parse_pairs
from shear_lmeval.harness.vllm_model import VllmLM
from shear_lmeval.report import check_output
from shear_lmeval.settings import Decoding, Settings

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers

# A build files its traces and artifact under the model's name, which says nothing of these.
UNBUILDABLE = ("subfolder", "gguf_file", "tokenizer")


@dataclass
class Row:
    """A method with its settings: one row of the leaderboard."""

    name: str  # as it was asked for
    arguments: dict[str, Any]  # for `lm_eval --model_args`
    settings: Settings

    def folder(self, evaluation: Evaluation) -> str:
        """The same for the same run, so that it replaces its own results and no other's."""
        run = {name: value for name, value in self.arguments.items() if name not in HARMLESS}
        run |= {name: value for name, value in self.settings.resolved().items() if name not in HARMLESS}
        return f"{self.settings.method}-{digest(run, asdict(evaluation))[:8]}"


def plan(methods: Sequence[str], shared: dict[str, Any]) -> list[Row]:
    """Each method is `name`, or `name:setting=value:...`. It gets those `shared` settings that it reads."""
    rows = [_row(name, shared) for name in methods]
    if idle := [key for key in shared if not any(key in row.arguments for row in rows)]:
        raise ShearError(f"{idle[0]} has no effect with any of {', '.join(methods)}")
    return rows


def _row(name: str, shared: dict[str, Any]) -> Row:
    method, *pairs = re.split(r":(?=\w+=)", name)
    own = {key: value for pair in pairs for key, value in parse_pairs(name, pair).items()}
    if refused := own.keys() - (Settings.model_fields.keys() - {"method", "engine"}):
        raise ShearError(f"{name}: {min(refused)} is not a setting of a method")
    given = shared | {"method": method} | own
    unread = Settings.model_fields.keys() - _read(given) - own.keys()
    arguments = {key: value for key, value in given.items() if key not in unread}
    settings, _ = split_arguments(arguments)
    named_artifact(settings)
    return Row(name, arguments, settings)


def _read(arguments: dict[str, Any]) -> set[str]:
    with warnings.catch_warnings(action="ignore"):  # of types, which are checked next
        ours = {name: value for name, value in arguments.items() if name in Settings.model_fields}
        return {*Settings.model_construct(**ours).resolved(), "artifact"}


def gen_kwargs(max_tokens: int | None, repeats: int, **sampling: float | None) -> dict[str, Any]:
    """What to change in each task's generation settings."""
    given: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if "temperature" in given:
        given["do_sample"] = given["temperature"] > 0
    validated(Decoding, given | {"max_gen_toks": 1})
    idle = sorted(given.keys() - {"temperature", "do_sample"}) + ["repeats"] * (repeats > 1)
    if idle and not given.get("do_sample"):
        raise ShearError(f"--{idle[0].replace('_', '-')} needs sampling: add a --temperature above 0")
    return given | ({"max_gen_toks": max_tokens} if max_tokens else {})


def compare(
    shared: dict[str, Any],
    methods: Sequence[str],
    evaluation: Evaluation,
    output: Path,
    build_args: dict[str, Any],
    device: str | None = None,
    max_batch_size: int | None = None,
) -> list[Path]:
    """Returns each method's folder of lm-eval output, or none in any process but the first."""
    rows = plan(methods, shared)
    folders = [output / row.folder(evaluation) for row in rows]
    for i, row in enumerate(rows):
        if (first := folders.index(folders[i])) < i:
            raise ShearError(f"{rows[first].name} and {row.name} are the same method")
    check_output(output)
    evaluation.check_names()
    unbuilt = [row for row in rows if _lacks_artifact(row)]
    if unbuilt and (other := [name for name in UNBUILDABLE if shared.get(name)]):
        raise ShearError(
            f"{unbuilt[0].name} needs an artifact, and a build cannot follow {other[0]}=: "
            "save the model and its tokenizer in one folder and give that as --model, or name an artifact="
        )
    if unbuilt or build_args:
        options = _build_options(shared, build_args)
        check_writable(built_folder(options.model))

    placement = {"device": device, "max_batch_size": max_batch_size}
    lm = ShearLM.create_from_arg_obj(_row("vanilla", shared).arguments, placement)
    fix_date(lm.tokenizer)  # a comparison may run past midnight
    evaluation.rehearse(
        lm, [without(row.settings, row.settings.edit) if row in unbuilt else row.settings for row in rows]
    )
    if unbuilt:
        if isinstance(lm, VllmLM):
            options = options.model_copy(update={"engine": "vllm", "engine_args": lm.vllm_arguments})
        logger.warning(f"{unbuilt[0].name} needs an artifact, so this comes first: {options.command}")
        pipeline.build(options, built_folder(options.model), device, max_batch_size, model=lm.model)
        gc.collect()  # the build's engine, whose memory ours will want
        lm.barrier()
        for row in unbuilt:  # vLLM has to know the layer before it starts
            lm.use(row.settings)
    for number, (row, folder) in enumerate(zip(rows, folders, strict=True), 1):
        if lm.rank == 0:
            logger.warning(f"Method {number} of {len(rows)}: {row.name}")
        lm.use(row.settings)
        public = {name: value for name, value in row.arguments.items() if name != "token"}
        evaluation.run(lm, public, folder)
    return folders if lm.rank == 0 else []


def _lacks_artifact(row: Row) -> bool:
    """One that a build would supply. A build cannot describe a model with `peft` or `delta`."""
    given = any(row.arguments.get(name) for name in ("peft", "delta")) or row.settings.artifact
    return row.settings.needs_artifact and not given and not find(row.arguments["pretrained"])


def _build_options(shared: dict[str, Any], given: dict[str, Any]) -> BuildOptions:
    if fixed := given.keys() & {"model", "revision", "dtype", "engine", "engine_args"}:
        raise ShearError(f"--build-args cannot set {min(fixed)}: the build runs the model as it is compared")
    marker = shared.get("think_end_token")
    inherited = {"think_end": marker} if isinstance(marker, str) else {}
    loaded = {name: str(shared[name]) for name in ("revision", "dtype") if name in shared}
    return validated(BuildOptions, inherited | given | loaded | {"model": shared["pretrained"]})
