"""What a run was asked to do, with its secrets taken out, and the command that asks it again."""

import json
import re
import shlex
from pathlib import PurePath
from typing import Any

from shear_lmeval.paths import shipped
from shear_lmeval.report.samples import Json, Samples

SECRET_NAME = re.compile(
    r"(^|hf.|hub.|api.|access.|bearer.|session.)token$|key$|auth|secret|passw|credential|cookie|header", re.I
)
SECRET_TEXT = re.compile(r"(?<=://)[^/\s]*@|\b(hf_|sk-)[\w-]{20,}")
URL_QUERY = re.compile(r"(://[^\s?]*)\?\S*")
RECORDED = ("version", "config_source", "budget_shrunk", "sandboxed_by")  # metadata that no user gave
SEEDS = {"random_seed": 0, "numpy_seed": 1234, "torch_seed": 1234, "fewshot_seed": 1234}
CLASSES = {"HFLM": "hf", "hf-auto": "hf", "huggingface": "hf", "VLLM": "vllm"}


def public(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: public(inner) for name, inner in value.items() if not SECRET_NAME.search(name)}
    if isinstance(value, list):
        return [public(inner) for inner in value]
    return URL_QUERY.sub(r"\1", SECRET_TEXT.sub("", value)) if isinstance(value, str) else value


def _given(arguments: Json | str | None) -> Json:
    """Older versions of the harness, and its Python interface, record arguments as one string."""
    if not isinstance(arguments, str):
        return public(arguments or {})
    pairs = re.findall(r"(?:^|,)\s*(\w+)=([^,]*)", arguments)
    return public({name: _typed(value) for name, value in pairs})


def _typed(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def backend(results: Json) -> str:
    config = results["config"]
    return "shear" if "shear" in config else CLASSES.get(config["model"], config["model"])


def model_arguments(results: Json) -> Json:
    given = _given(results["config"].get("model_args"))
    if not (ours := results["config"].get("shear")):
        return given
    if not given:  # the model was made in Python
        given = {name: value for name, value in ours["settings"].items() if name != "think_end"}
    given = {name: value for name, value in given.items() if value is not None}
    return {"pretrained": ours["pretrained"], "method": ours["settings"]["method"]} | given


def metadata(results: Json, task: str) -> Json:
    """The harness mixes the model's arguments into what `--metadata` gave."""
    others = {*RECORDED, *model_arguments(results)}
    given = public(results["configs"][task].get("metadata") or {})
    return {name: value for name, value in given.items() if name not in others}


def command(results: Json, name: str, tasks: dict[str, Samples | None]) -> str:
    """`name` is a task, or a group of these `tasks`."""
    config, configs = results["config"], [results["configs"][task] for task in tasks]
    shots = {task.get("num_fewshot") or 0 for task in configs}
    source = PurePath((configs[0].get("metadata") or {}).get("config_source", ""))
    ours = (shipped("tasks") / f"{name}.yaml").exists()
    chat = results.get("chat_template") is not None
    seeds = {seed: config.get(seed, default) for seed, default in SEEDS.items()}
    chosen = {task: list(samples.problems) for task, samples in tasks.items() if samples}
    whole = all(len(ids) == results["n-samples"][task]["original"] for task, ids in chosen.items())
    options = {
        "model": backend(results),
        "model_args": _arguments(model_arguments(results)),
        "tasks": name,
        "include_path": source.name and not (ours or "lm_eval" in source.parts) and str(source.parent),
        "num_fewshot": len(shots) == 1 and (any(shots) or not ours) and str(*shots),
        "limit": config.get("limit") and f"{config['limit']:.12g}",
        "samples": not (config.get("limit") or whole) and json.dumps(chosen),
        "gen_kwargs": _arguments(_given(config.get("gen_kwargs"))),
        "metadata": _arguments({k: v for task in tasks for k, v in metadata(results, task).items()}),
        "system_instruction": public(results.get("system_instruction")),
        "apply_chat_template": chat,
        "fewshot_as_multiturn": chat and any(shots) and str(bool(results.get("fewshot_as_multiturn"))),
        "seed": seeds != SEEDS and ",".join(map(str, seeds.values())),
        "batch_size": str(config.get("batch_size") or 1) != "1" and config["batch_size"],
        "device": config.get("device") != "cuda:0" and config.get("device"),
        "confirm_run_unsafe_code": any(task.get("unsafe_code") for task in configs),
        "log_samples": True,
        "output_path": "results",
    }
    words = ["lm_eval"]
    for option, value in options.items():
        if value:
            words += [f"--{option}"] if value is True else [f"--{option}", str(value)]
    return shlex.join(words)


def _arguments(values: Json) -> str:
    """As `name=value` where the harness would read that back unchanged, and else as JSON."""

    def plain(value: Any) -> bool:
        if isinstance(value, str):
            return bool(re.fullmatch(r"[\w./:+@~|-]+", value)) and _typed(value) == value
        return isinstance(value, int | float) and value >= 0

    if all(map(plain, values.values())):
        return ",".join(f"{name}={value}" for name, value in values.items())
    return json.dumps(values, ensure_ascii=False)


def versions(results: Json) -> str:
    config = results["config"]
    ours = config.get("shear", {})
    torch = re.search(r"PyTorch version: (\S+)", results.get("pretty_env_info") or "")
    known = {
        "shear-lmeval": ours.get("version"),
        "lm-eval": results.get("lm_eval_version"),
        "transformers": results.get("transformers_version"),
        "torch": torch and torch[1],
        "vllm": ours.get("vllm_version"),
        "model revision": config.get("model_sha"),
        "artifact": ours.get("artifact", {}).get("sha256", "")[:12],
    }
    return ", ".join(f"{name} {value}" for name, value in known.items() if value)
