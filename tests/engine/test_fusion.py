"""The static step: padded to a graph's size, with each layer compiled. On a GPU, replayed from graphs too."""

from functools import cache, partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from shear_lmeval.engine import Engine, Request, Sampling, fusion, linears, runner
from shear_lmeval.engine.architectures import SUPPORTED, decoder_layers, is_static
from shear_lmeval.engine.graphs import padded
from tests import tiny

STATIC = [name for name in SUPPORTED if name != "qwen3_moe"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(engine):
    tap = tiny.editor(tiny.artifact(), beta=20.0, lam=8.0)
    prompts = tiny.prompts(6) + tiny.prompts(2)
    requests = [Request(p, 20 + 9 * i, sampling=Sampling(i % 2), seed=i) for i, p in enumerate(prompts)]
    jobs = engine.complete(requests, tap)
    return [job.response for job in jobs], [step.c for job in jobs for step in job.notes.steps]


def test_a_layer_compiles_as_one_graph_for_all_layers_and_sizes(monkeypatch):
    model, counter = tiny.model("llama").cpu(), CompileCounterWithBackend("aot_eager")
    tokens, scores = run(Engine(model))
    compiled = torch.compile(fusion._forward, backend=counter, fullgraph=True, dynamic=False)
    monkeypatch.setattr(fusion, "_compiled", cache(lambda: compiled))
    monkeypatch.setattr(linears, "_cpu_product", lambda *weights: partial(linears._multiply, *weights))
    engine, forward = Engine(model), runner.Runner._forward

    def as_on_a_gpu(self, inputs, wanted, plan):
        inputs = torch.nn.functional.pad(torch.tensor(inputs), (0, padded(inputs.shape[1]) - inputs.shape[1]))
        return forward(self, inputs, wanted, plan=torch.nn.functional.pad(plan, (0, 9999 - len(plan))))

    monkeypatch.setattr(runner.Runner, "_forward", as_on_a_gpu)
    for layer in decoder_layers(model):
        layer.forward = partial(fusion.fused, layer)
    assert run(engine) == (tokens, pytest.approx(scores, abs=5e-3))
    assert counter.frame_count == 1


@needs_gpu
@pytest.mark.parametrize("name", STATIC)
def test_graphs_and_fusion_agree_with_the_eager_step(name, monkeypatch):
    model, replays = tiny.model(name), []
    tokens, scores = run(Engine(model))
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(runner, "FUSE_AFTER", 20)
    engine = Engine(model, graphs=True)
    for _ in range(2):
        assert run(engine) == (tokens, pytest.approx(scores, abs=5e-3))
    assert len(replays) > engine.counts.passes


def test_only_a_model_whose_python_we_know_is_static():
    assert not is_static(tiny.model("qwen3_moe"))
    assert not is_static(tiny.model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}))
    assert is_static(model := tiny.model())
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert not is_static(model)
