"""What `engine=vllm` needs and what it refuses, checked before any weights load."""

import dataclasses
import difflib
import os
from importlib.util import find_spec
from typing import Any

from packaging.specifiers import SpecifierSet

from shear_lmeval.engine import Request
from shear_lmeval.errors import ShearError

VERSIONS = SpecifierSet(">=0.32,<0.37")  # as in pyproject.toml
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
MOST_BANNED = 1024  # the newer runner's limit on a logit bias
SPEED_ONLY = {
    *("tensor_parallel_size", "data_parallel_size", "distributed_executor_backend", "gpu_memory_utilization"),
    *("kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens", "enforce_eager", "cpu_offload_gb"),
    *("enable_prefix_caching", "enable_chunked_prefill", "compilation_config", "watermark"),
}
REFUSED = {
    "the tap would not see the tokens that are fed": (
        *("speculative_config", "spec_method", "spec_model", "spec_tokens", "async_scheduling"),
        "pipeline_parallel_size",
    ),
    "it splits a pass's tokens": ("prefill_context_parallel_size", "enable_dbo", "ubatch_size"),
    "it brings in keys and values from elsewhere": (
        *("kv_transfer_config", "kv_offloading_size", "kv_sharing_fast_prefill"),
    ),
    "it changes the model": (
        *("enable_lora", "model_class_overrides", "model_weights", "hf_config_path", "runner", "convert"),
    ),
    "it changes how tokens are chosen or scored": (
        *("logits_processors", "logprobs_mode", "masked_token_ids", "watermark_config"),
        "override_generation_config",
    ),
    # Under `priority`, a request can be preempted after its blocks are cached and before they are written.
    "another order of preemption can leave unwritten blocks in the prefix cache": (
        *("scheduling_policy", "scheduler_cls"),
    ),
    "use data_parallel_size alone, on a Ray cluster": (
        *("data_parallel_address", "data_parallel_backend", "data_parallel_rank", "data_parallel_size_local"),
    ),
    "the engine sets it": ("model", "revision", "dtype", "worker_cls"),
    "set HF_TOKEN or HF_HOME in the environment": ("hf_token", "download_dir"),
    "samples are seeded by --seed": ("seed",),
}


def vllm_version() -> str:
    install = "run `pip install '.[vllm]'` in your clone of shear-lmeval"
    if not find_spec("vllm"):
        raise ShearError(f"engine=vllm needs vLLM: {install}")
    import vllm

    if not VERSIONS.contains(vllm.__version__, prereleases=True):
        raise ShearError(f"engine=vllm is checked for vllm{VERSIONS}, not {vllm.__version__}: {install}")
    return vllm.__version__


def known_arguments() -> set[str]:
    vllm_version()
    from vllm import EngineArgs

    return {field.name for field in dataclasses.fields(EngineArgs)}


def shaping(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that may change more than the rounding, and so belong in the key of what is saved."""
    return {name: value for name, value in arguments.items() if name not in SPEED_ONLY}


def check_arguments(arguments: dict[str, Any]) -> None:
    known = known_arguments()
    if unknown := arguments.keys() - known:
        name = min(unknown)
        close = difflib.get_close_matches(name, known, 1)
        raise ShearError(f"vLLM has no argument {name!r}" + (f": did you mean {close[0]}?" if close else ""))
    for reason, names in REFUSED.items():
        for name in names:
            if arguments.get(name) and not (name.endswith("parallel_size") and arguments[name] == 1):
                raise ShearError(f"{name} is not supported with engine=vllm: {reason}")
    if str(arguments.get("load_format")).lower() == "dummy":
        raise ShearError("load_format=dummy is not supported with engine=vllm: it makes the weights random")
    for name in ("data_parallel_size", "tensor_parallel_size"):
        if type(size := arguments.get(name, 1)) is not int or size < 1:
            raise ShearError(f"{name}={size!r}: it must be a whole number from 1 up")
    for name in ("compilation_config", "additional_config"):
        if not isinstance(arguments.get(name, {}), dict):
            raise ShearError(f"{name} must be a mapping, not {arguments[name]!r}")
    if arguments.get("data_parallel_size", 1) > 1 and not find_spec("ray"):
        raise ShearError("data_parallel_size needs Ray: pip install ray")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ShearError("engine=vllm starts its own processes: use data_parallel_size, not a launcher")


def check_device(device: str | None) -> None:
    if device not in (None, "cpu", "cuda", "cuda:0"):  # the harness passes the last by default
        raise ShearError(
            f"vLLM chooses its own devices: set CUDA_VISIBLE_DEVICES in place of device={device}"
        )


def check_model(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise ShearError(
            f"engine=vllm does not support the {config.model_type} architecture; "
            f"it does these: {', '.join(ARCHITECTURES)}"
        )


def check_request(request: Request, context: int) -> None:
    sampling = request.sampling
    if 0 < sampling.temperature < 0.01:
        raise ShearError(f"temperature={sampling.temperature}: vLLM would raise it to 0.01")
    if sampling.min_p and sampling.top_p < 1:
        raise ShearError("min_p with top_p is not supported with engine=vllm, which applies min_p first")
    if request.ban and len(request.ban.tokens) > MOST_BANNED:
        raise ShearError(f"vLLM can ban {MOST_BANNED} tokens, and this method bans {len(request.ban.tokens)}")
    # vLLM scores a text only on its way to one more token.
    length = len(request.prompt) + len(request.given) + max(request.max_tokens, 1)
    if length > context:
        raise ShearError(
            f"a request needs {length} positions, and vLLM has {context}: set max_length={context - 2}"
        )
