"""Splits what a run did into its method, which is compared, and its conditions, which must be the same."""

import re
from typing import Any

from shear_lmeval.report import provenance
from shear_lmeval.report.samples import Json, Samples, digest

UNEDITED = re.compile(r"hf|vllm|sglang.*|.*-completions")  # the harness's models that run a model as it is
# Arguments that decide only the speed, or where files are, or that a condition of their own covers.
IMMATERIAL = {
    *("draft", "graphs", "kv_tokens", "resume", "artifact"),
    *("pretrained", "model", "revision", "seed", "base_url"),
    *("dtype", "torch_dtype", "max_length", "max_model_len", "max_gen_toks", "trust_remote_code"),
    *("batch_size", "max_batch_size", "device", "device_map", "parallelize", "attn_implementation"),
    *("max_memory", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "low_cpu_mem_usage"),
    *("cache_dir", "download_dir", "local_files_only", "force_download", "use_safetensors", "logits_cache"),
    *("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size", "tp_size", "dp_size"),
    *("gpu_memory_utilization", "mem_fraction_static", "swap_space", "enforce_eager", "max_num_seqs"),
    *("max_num_batched_tokens", "enable_prefix_caching", "enable_chunked_prefill", "disable_log_stats"),
    *("num_concurrent", "max_retries", "timeout", "tokenizer_backend", "tokenized_requests"),
}
BUDGETS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
NEUTRAL = {"repetition_penalty": (1,), "num_beams": (1,), "top_p": (1,), "top_k": (0, -1), "min_p": (0,)}
WORDING = (
    "description",
    "doc_to_text",
    "doc_to_choice",
    "gen_prefix",
    "target_delimiter",
    "fewshot_delimiter",
)
# Where two runs agree on one of these, the conditions that would only hint at it do not matter.
PROOFS = {
    "weights": ("model", "revision"),
    "loaded weights": ("weight files",),
    "problem set": ("data",),
    "prompts": ("chat template", "system message", "shots", "few-shot examples", "prompt wording"),
    "room": ("context",),
}
DIGESTS = {
    *("loaded weights", "weight files", "problem set", "prompts", "system message", "few-shot examples"),
    *("prompt wording", "filters"),
}


def listed(values: Json) -> str:
    return ", ".join(f"{name}={_short(value)}" for name, value in sorted(values.items()))


def _short(value: Any) -> str:
    if isinstance(value, list):
        text = "|".join(map(str, value))
        return text if len(text) <= 30 else f"{text[:16]}…{digest(value)[:6]}"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def method(results: Json) -> tuple[str, Json]:
    """Its name, and the settings that can change its answers."""
    if not (ours := results["config"].get("shear")):
        name, server = provenance.backend(results), provenance.model_arguments(results).get("base_url")
        return f"vanilla ({name})" if UNEDITED.fullmatch(name) else name, {
            "base_url": server
        } if server else {}
    settings = {name: value for name, value in ours["settings"].items() if name not in IMMATERIAL}
    if "artifact" in ours:
        settings["artifact"] = ours["artifact"]["sha256"][:8]
    if "pieces_sha256" in ours:
        settings["pieces"] = ours["pieces_sha256"][:8]
    return settings.pop("method"), {"engine": "hf"} | settings


def seed(results: Json, sampled: bool) -> Any:
    """What makes this run's draws its own. None if it draws nothing, so that any other run repeats it."""
    config = results["config"]
    if ours := config.get("shear"):
        return ours["seed"] if sampled or _vote_draws(ours["settings"]) else None
    if not sampled:
        return None
    if provenance.backend(results) == "vllm":  # it ignores --seed
        return provenance.model_arguments(results).get("seed", 1234)
    given = (config.get("torch_seed"), provenance.model_arguments(results).get("seed"))
    return given if given != (None, None) else results["date"]


def _vote_draws(settings: Json) -> bool:
    """Independent samples, sampled completions, or the order of a sequential test."""
    return "samples" in settings or settings.get("completions") == "sampled" or "vote_error" in settings


def conditions(results: Json, task: str, problems: int, samples: Samples | None) -> Json:
    """None stands for what the files do not say."""
    config, settings = results["config"], results["configs"][task]
    arguments, ours = provenance.model_arguments(results), config.get("shear", {})
    others = arguments.keys() - IMMATERIAL - ours.get("settings", {}).keys()
    dtype = str(config.get("model_dtype") or arguments.get("dtype") or "auto").removeprefix("torch.")
    data = {name: settings.get(name) for name in ("dataset_path", "dataset_name", "test_split")}
    data |= provenance.public(settings.get("dataset_kwargs") or {}) | provenance.metadata(results, task)
    chat, shots = results.get("chat_template"), settings.get("num_fewshot") or 0
    examples = [
        config.get("fewshot_seed"),
        bool(results.get("fewshot_as_multiturn")),
        settings.get("fewshot_split"),
    ]
    found: Json = {
        "model": str(arguments.get("pretrained") or arguments.get("model") or results["model_name"]).rstrip(
            "/"
        ),
        "revision": str(arguments.get("revision", "main")),
        "weights": config.get("model_sha") or None,
        "loaded weights": ours.get("weights_checksum"),
        "weight files": ours.get("files_checksum"),
        "precision": None if dtype == "auto" else dtype,
        "model arguments": listed({name: arguments[name] for name in others}) or "none",
        "task version": str(results.get("versions", {}).get(task)),
        "filters": _code_digest(settings.get("filter_list")),
        "data": listed({k: v for k, v in data.items() if v is not None and k not in ("repeats", "sandbox")}),
        "problems": problems,
        "chat template": "none" if chat is None else digest(chat)[:8],
        "system message": digest(results.get("system_instruction")),
        "shots": shots,
        "few-shot examples": digest(examples) if shots else None,
        "prompt wording": _code_digest([settings.get(name) for name in WORDING]),
        "context": results.get("max_length"),
    }
    budget = 0
    if settings.get("output_type") == "generate_until":
        given = provenance.public(settings.get("generation_kwargs") or {})
        budget = int(
            next((given[name] for name in BUDGETS if name in given), arguments.get("max_gen_toks", 256))
        )
        inherits = provenance.backend(results) == "hf" and not task.startswith("shear_")
        until = given.get("until") or []
        found |= {
            "token budget": budget,
            "sampling": _sampling(given, inherits),
            "repeats": settings.get("repeats", 1),
            "stop strings": repr(sorted({until} if isinstance(until, str) else set(until))),
        }
    if samples:
        rows = samples.problems
        found["problem set"] = digest([(doc_id, row.content) for doc_id, row in rows.items()])
        found["prompts"] = digest([row.prompt for row in rows.values()])
        longest = max(row.prompt_bytes for row in rows.values())  # no token is shorter than a byte
        found["room"] = longest + budget < (found["context"] or 0) or None
    return found


def _code_digest(value: Any) -> str:
    return digest(re.sub(r" at 0x\w+", "", repr(value)))  # a function may be recorded with its address


def _sampling(given: Json, inherits: bool) -> str:
    kept = {
        name: value
        for name, value in given.items()
        if name not in ("until", "do_sample", *BUDGETS) and value not in (None, *NEUTRAL.get(name, ()))
    }
    if given.get("do_sample", float(given.get("temperature") or 0) > 0):
        return listed(kept | ({"top_k": "the checkpoint's"} if inherits and "top_k" not in given else {}))
    rest = listed({k: v for k, v in kept.items() if k not in ("temperature", "top_p", "top_k", "min_p")})
    return f"greedy, {rest}" if rest else "greedy"


def differing(ours: Json, theirs: Json) -> list[str]:
    """The conditions that keep two runs apart, less those that another one explains."""
    known = [name for name, value in ours.items() if value is not None and theirs.get(name) is not None]
    names = [name for name in known if ours[name] != theirs[name]]
    for proof, hints in PROOFS.items():
        if proof in known and proof not in names:
            names = [name for name in names if name not in hints]
    causes = {
        "loaded weights": ("model", "revision", "weights", "weight files", "precision", "model arguments"),
        "weight files": ("model", "model arguments"),
        "weights": PROOFS["weights"],
        "problem set": ("problems", "data"),
        "prompts": ("problems", "problem set", *PROOFS["prompts"]),
    }
    return [name for name in names if not set(causes.get(name, ())) & set(names)]


def explain(ours: Json, theirs: Json) -> str:
    return "; ".join(
        f"other {name}" if name in DIGESTS else f"{name} {ours[name]} against {theirs[name]}"
        for name in differing(ours, theirs)
    )
