"""One vLLM engine, on one device or several."""

import math
import os
import pickle
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from shear_lmeval.errors import ShearError, explain
from shear_lmeval.vllm_engine.messages import Mail, News, Start, key_of
from shear_lmeval.vllm_engine.worker import OPERATOR, Worker


class Replica:
    def __init__(self, arguments: dict[str, Any], layers: Sequence[int]) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork fails once CUDA has been seen
        config = configure(arguments, layers)
        try:
            with torch.random.fork_rng([]):  # a worker in this process would replace the run's seed
                self._vllm = LLMEngine.from_vllm_config(
                    config, UsageContext.LLM_CLASS, disable_log_stats=True
                )
        except (ValueError, RuntimeError) as error:  # most often, too little memory for the context
            raise ShearError(f"vLLM did not start: {explain(error)}") from error
        self._live: dict[int, Start] = {}
        self._tapped = False

    def limits(self) -> tuple[str, int, int]:
        """The kind of device, the most rows in a batch, and the longest sequence."""
        config = self._vllm.vllm_config
        rows = config.scheduler_config.max_num_seqs
        return current_platform.device_type, rows, config.model_config.max_model_len

    def attach(self, tap: bytes) -> dict[str, int]:
        self._abort(list(self._live))
        self._tapped = tap != pickle.dumps(None)
        return self._vllm.collective_rpc("shear_attach", args=(tap,))[0]

    def exchange(self, mail: Mail) -> tuple[dict[int, Any], list[News]]:
        """Returns the notes of each job that the mail ends, and the news of one pass."""
        notes = dict.fromkeys(mail.ends)
        self._abort([*mail.ends, *mail.drops, *(start.key for start in mail.starts)])
        if mail and self._tapped:
            notes = pickle.loads(self._vllm.collective_rpc("shear_read", args=(pickle.dumps(mail),))[0])
        dropped = set(mail.drops)
        for start in (start for start in mail.starts if start.key not in dropped):
            prompt = {"type": "token", "prompt_token_ids": start.tokens, "cache_salt": start.salt}
            self._vllm.add_request(start.name, prompt, _sampling(start))
            self._live[start.key] = start
        return notes, [self._news(output) for output in self._vllm.step()] if self._live else []

    def close(self) -> None:
        self._vllm.engine_core.shutdown()

    def _abort(self, keys: list[int]) -> None:
        if live := [start.name for key in keys if (start := self._live.pop(key, None))]:
            self._vllm.abort_request(live)

    def _news(self, output: Any) -> News:
        key, (completion,) = key_of(output.request_id), output.outputs
        request = (self._live.pop(key) if output.finished else self._live[key]).request
        places, given = completion.logprobs or (), []
        if not request.max_tokens:
            places = output.prompt_logprobs[len(request.prompt) :]
            given = [place[token].logprob for place, token in zip(places, request.given, strict=True)]
        best = [max(entry.logprob for entry in place.values()) for place in places]
        return News(key, completion.token_ids, best, given, output.finished)


def configure(arguments: dict[str, Any], layers: Sequence[int]) -> Any:
    """vLLM's whole configuration, with room for a tap at `layers`."""
    if not (current_platform.is_cpu() or current_platform.is_cuda_alike()):
        raise ShearError("engine=vllm needs a CUDA, ROCm or CPU device that this build of vLLM can use")
    ours: dict[str, Any] = {"worker_cls": f"{Worker.__module__}.Worker", "skip_tokenizer_init": True}
    if layers:
        # `additional_config` is part of the compile cache's key, which knows nothing of hooks.
        marks = {"shear_layers": sorted(layers), "shear_version": version("shear-lmeval")}
        ours["additional_config"] = arguments.get("additional_config", {}) | marks
        ours["compilation_config"] = {"cudagraph_mode": "PIECEWISE"} | arguments.get("compilation_config", {})
        ours["async_scheduling"] = False  # a pass's tokens must be known before it starts
    try:
        config = EngineArgs(**arguments | ours).create_engine_config(UsageContext.LLM_CLASS)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ShearError(f"vLLM refuses its arguments: {explain(error)}") from error
    if layers:
        check_graphs(config.compilation_config)
        config.compilation_config.splitting_ops.append(OPERATOR)
    return config


def check_graphs(compilation: Any) -> None:
    graphs = compilation.cudagraph_mode
    captured = graphs != CUDAGraphMode.NONE
    for name, used in {
        f"cudagraph_mode={graphs.name}": graphs.has_full_cudagraphs(),
        "VLLM_USE_BREAKABLE_CUDAGRAPH": captured and compilation.mode != CompilationMode.VLLM_COMPILE,
        "use_inductor_graph_partition": captured and compilation.use_inductor_graph_partition,
        "cache_dir": compilation.cache_dir,  # it is used whatever the key
    }.items():
        if used:
            raise ShearError(f"the edit cannot be trusted to run with vLLM's {name}")


def _sampling(start: Start) -> SamplingParams:
    request, done = start.request, len(start.generated)
    return SamplingParams(
        **asdict(request.sampling),
        seed=(request.seed + done) % 2**63,  # a job that goes on must not draw its first numbers again
        max_tokens=max(request.max_tokens - done, 1),
        stop_token_ids=list(request.end_tokens),
        ignore_eos=True,
        logit_bias=dict.fromkeys(start.banned, -math.inf) or None,
        logprobs=1 if request.confidences else None,
        prompt_logprobs=None if request.max_tokens else 1,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
