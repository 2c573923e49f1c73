"""Sorts `--model_args` into ours and `--model hf`'s, and checks them before any weights load."""

import difflib
import inspect
import logging
import shlex
from pathlib import Path
from typing import Any

from lm_eval.models.huggingface import HFLM

from shear_lmeval.editing.artifact import Artifact, find
from shear_lmeval.errors import ShearError, validated
from shear_lmeval.harness.tasks.decoding import count
from shear_lmeval.settings import Settings

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HF_ARGUMENTS = set(inspect.signature(HFLM.__init__).parameters) - {"self", "kwargs"}
# What `from_pretrained` takes from its keyword arguments, besides the fields of the model's config.
LOADING_ARGUMENTS = {
    *("attn_implementation", "cache_dir", "config", "device_map", "experts_implementation", "force_download"),
    *("local_files_only", "low_cpu_mem_usage", "max_memory", "token", "torch_dtype", "use_safetensors"),
    *("variant", "weights_only"),
}
REFUSED = {"tp_plan": "use parallelize=True to spread a model", "truncation": "prompts are never cut"}


def split_arguments(arguments: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    ours = {name: value for name, value in arguments.items() if name in Settings.model_fields}
    if isinstance(ours.get("artifact"), Path):
        ours["artifact"] = str(ours["artifact"])
    theirs = {name: value for name, value in arguments.items() if name not in ours}
    for name, reason in REFUSED.items():
        if theirs.get(name):
            raise ShearError(f"{name} is not supported: {reason}")
    for name in ("max_batch_size", "max_length"):
        if theirs.get(name) is not None:
            theirs[name] = count(name, theirs[name])
    return validated(Settings, ours), theirs


def check_known(arguments: dict[str, Any], config: Any) -> None:
    known = {*HF_ARGUMENTS, *LOADING_ARGUMENTS, *Settings.model_fields}
    for name in arguments:
        if name not in known and name not in config.to_dict():
            close = difflib.get_close_matches(name, known, 1)
            raise ShearError(
                f"unknown model argument {name!r}" + (f": did you mean {close[0]}?" if close else "")
            )


def named_artifact(settings: Settings) -> Artifact | None:
    """The one that `artifact=` names: a folder, or a model that has one."""
    if settings.artifact is None:
        return None
    folder = Path(settings.artifact).expanduser()
    found = find(settings.artifact) or (folder if folder.is_dir() else None)
    if found is None:
        raise ShearError(f"artifact={settings.artifact} is neither a folder nor a model with an artifact")
    return Artifact.load(found)


def default_model(artifact: Artifact | None) -> str:
    name = artifact.info.model if artifact else DEFAULT_MODEL
    logger.warning(f"No pretrained model was given, so this run uses {name}.")
    return name


def own_artifact(model: str, arguments: dict[str, Any]) -> Artifact:
    if arguments.get("peft") or arguments.get("delta"):
        raise ShearError(
            "peft and delta change the model: merge it and run `shear build`, or name an artifact="
        )
    if folder := find(model):
        return Artifact.load(folder)
    revision = str(arguments.get("revision") or "main")
    command = ["shear", "build", "--model", model, *["--revision", revision] * (revision != "main")]
    raise ShearError(f"{model} has no artifact yet. Build one with: {shlex.join(command)}")
