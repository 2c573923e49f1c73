"""vLLM's worker with a tap in it, loaded through `worker_cls`.

The tap is one custom operator. The compiler cannot see into it and the captured graphs are split around it,
as they are around attention, so it runs as Python in every pass.
"""

import pickle
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.outputs import AsyncModelRunnerOutput

from shear_lmeval.vllm_engine.follower import Follower
from shear_lmeval.vllm_engine.messages import key_of

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker

OPERATOR = "vllm::shear_tap"
_running: list[Follower] = []  # an operator takes no objects. Empty in vLLM's own warm-up passes


def _operator(hidden: Tensor, layer: int) -> None:
    for follower in _running:
        follower(layer, hidden)


direct_register_custom_op("shear_tap", _operator, ["hidden"], fake_impl=lambda hidden, layer: None)


def _tap_input(layer: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(args) == 1:  # a layer of transformers', which takes [1, tokens, width]
        state = args[0][0].clone()
        torch.ops.vllm.shear_tap(state, layer)
        return (state[None],)
    # One of vLLM's own. The state is split in two, or else whole with no residual, as in the first layer.
    positions, hidden, residual, *rest = args
    state = hidden.clone() if residual is None else hidden + residual
    torch.ops.vllm.shear_tap(state, layer)
    return (positions, state, None, *rest)


class Worker(StockWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._follower: Follower | None = None
        self._counts: Counter[str] = Counter()
        for layer in self.vllm_config.additional_config.get("shear_layers", ()):
            self.get_model().model.layers[layer].register_forward_pre_hook(partial(_tap_input, layer))
        # Each runner orders the batch in its own way, and knows the order once it has prepared the inputs.
        runner = self.model_runner
        self._older = hasattr(runner, "input_batch")
        name = "_prepare_inputs" if self._older else "prepare_inputs"
        setattr(runner, name, partial(self._prepare, getattr(runner, name)))

    def shear_attach(self, tap: bytes) -> dict[str, int]:
        """Starts afresh with a pickled tap or None. Returns the counts since the last time."""
        self._follower = Follower(loaded) if (loaded := pickle.loads(tap)) else None
        counts, self._counts = self._counts, Counter()
        return dict(counts)

    def shear_read(self, mail: bytes) -> bytes:
        assert self._follower
        notes = self._follower.read(pickle.loads(mail))
        return b"" if self.rank else pickle.dumps(notes)  # the ranks all see the same hidden states

    def execute_model(self, scheduler_output: Any) -> Any:
        fed, evicted = scheduler_output.total_num_scheduled_tokens, scheduler_output.preempted_req_ids or ()
        self._counts.update(passes=fed > 0, fed=fed, evictions=len(evicted))
        self._order: list[str] = []
        try:
            return super().execute_model(scheduler_output)
        finally:
            _running.clear()

    def _prepare(self, prepare_inputs: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare_inputs(scheduled, *args, **kwargs)
        if self._follower:
            self._order = list((self.model_runner.input_batch if self._older else inputs).req_ids)
            old, counts = scheduled.scheduled_cached_reqs, scheduled.num_scheduled_tokens
            starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
            starts |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
            self._follower.prepare((key_of(name), starts[name], counts[name]) for name in self._order)
            _running.append(self._follower)
        return inputs

    def sample_tokens(self, grammar_output: Any) -> Any:
        # The older runner samples for half-fed prompts too and then winds back their generators, which fails
        # on a CPU. So those rows go without.
        runner = self.model_runner
        generators = runner.input_batch.generators if self._older else {}
        aside = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        output = super().sample_tokens(grammar_output)
        generators.update(aside)
        if not self._follower or output is None:  # None follows a failed pass, whose error vLLM raises
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            output = output.get_output()
        if output.req_ids != self._order:
            raise RuntimeError("vLLM ran a batch in another order than the tap was told")
        best = output.logprobs.logprobs.max(1).tolist() if output.logprobs else [0.0] * len(self._order)
        self._follower.collect(
            (key_of(name), token, best[row])
            for row, name in enumerate(self._order)
            for token in output.sampled_token_ids[row]
        )
        return output
