"""Both engines, in float32, on the same requests."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from shear_lmeval.build.traces import Recorder, TraceStore
from shear_lmeval.editing.control import Control
from shear_lmeval.editing.editor import Editor, TokenEditor
from shear_lmeval.editing.steps import StepRule
from shear_lmeval.engine import Ban, Engine, Request, Sampling
from shear_lmeval.errors import ShearError
from shear_lmeval.vllm_engine import VllmEngine
from tests import tiny

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see .ci/vllm")

# Room for about three of the sequences below, and prompts that take several passes.
TIGHT = {
    "block_size": 32,
    "num_gpu_blocks_override": 20,
    "kv_cache_memory_bytes": 2**24,
    "max_num_batched_tokens": 48,
    "long_prefill_token_threshold": 24,
    "scheduler_reserve_full_isl": False,
    "enable_prefix_caching": True,
}
EAGER = {"enforce_eager": True}
# How vLLM runs Llama and Qwen2 from 0.35 on. In a process of its own, since it patches transformers' classes.
HF_LAYERS = {"model_impl": "transformers", "distributed_executor_backend": "mp"}
CASES = {
    "llama-eager": ("llama", EAGER),
    "qwen2-compiled": ("qwen2", {}),
}
MORE = {
    "llama-compiled": ("llama", {}),
    "qwen2-eager": ("qwen2", EAGER),
    "llama-transformers-eager": ("llama", EAGER | HF_LAYERS),
    "qwen2-transformers-compiled": ("qwen2", HF_LAYERS),
    "mistral-eager": ("mistral", EAGER),
    "qwen3-eager": ("qwen3", EAGER),
    "llama-running-ahead": ("llama", EAGER),
    "qwen2-two-ranks": ("qwen2", EAGER | {"tensor_parallel_size": 2}),
    "llama-two-replicas": ("llama", EAGER | {"data_parallel_size": 2}),  # needs `ray start --head`
}
CHOSEN = os.environ.get("SHEAR_VLLM_CASES", ",".join(CASES)).split(",")
WIDTH = 64  # vLLM has no kernel for narrower heads
HEADS = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SHAPES = {"qwen2": {"use_sliding_window": False}, "mistral": {"sliding_window": 70}}
PROMPTS = tiny.prompts(8, longest=90)


@pytest.fixture(scope="module", params=CHOSEN)
def engines(request, tmp_path_factory):
    name, arguments = (CASES | MORE)[request.param]
    model, folder = tiny.model(name, **HEADS | SHAPES.get(name, {})), tmp_path_factory.mktemp(name)
    model.save_pretrained(folder)
    model.name_or_path = str(folder)
    theirs = VllmEngine(model, TIGHT | arguments, context=400, max_rows=8)
    theirs.layers.update(range(tiny.LAYERS))
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "llama-running-ahead":
            # As by default, the scheduler has a process of its own, and runs past our stops and lifted bans.
            patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
            patch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "1")  # so only our ids keep requests apart
        yield Engine(model, draft=False), theirs
    theirs.close()


def editor(kind=Editor, scale=1.0, taus=(0.45, 0.55)):
    artifact, rule = tiny.artifact(width=WIDTH), StepRule(tiny.TEXTS, "<never>")
    return kind(1, artifact.probe, artifact.direction, taus, rule, Control(beta=20, lam=8), scale)


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.response, a.finish, a.is_greedy) == (b.response, b.finish, b.is_greedy)
        assert [a.logprob, *a.confidences] == pytest.approx([b.logprob, *b.confidences], abs=5e-3)
        steps = [job.notes.steps if job.notes else [] for job in (a, b)]
        assert [step.token for step in steps[0]] == [step.token for step in steps[1]]
        assert [step.c for step in steps[0]] == pytest.approx([step.c for step in steps[1]], abs=1e-3)
        assert [step.alpha for step in steps[0]] == pytest.approx([step.alpha for step in steps[1]], abs=0.05)


def both(engines, requests, tap):
    results = [engine.complete([replace(request) for request in requests], tap) for engine in engines]
    assert_same(*results)
    return results[1]


def run(engine, requests):
    jobs = [engine.submit(request) for request in requests]
    while engine.busy:
        engine.step()
    return jobs


def test_edited_text_and_scores_under_preemption(engines):
    requests, evictions = [Request(prompt, 150) for prompt in PROMPTS * 2], engines[1].counts.evictions
    edited = both(engines, requests, editor())
    assert engines[1].counts.evictions > evictions
    plain = both(engines, requests[:8], None)
    assert sum(a.response != b.response for a, b in zip(edited, plain, strict=False)) >= 4


def test_forks_that_crowd_out_a_half_fed_prompt(engines):
    """The cache fills just as the prompt ends a block. With priority for forks, it would go unwritten."""
    prompt, results = [token for prompt in PROMPTS * 2 for token in prompt][:380], []
    for engine in engines:
        with engine.session(editor()):
            job = engine.submit(Request(prompt, 20, confidences=True))
            engine.step()
            engine.step()
            results.append([job, *run(engine, [Request([5], 14, [6]), Request([5], 2, prompt[:240])])])
    assert_same(*results)


def test_edited_blocks_serve_no_other_prompt_or_method(engines):
    [trace] = both(engines, [Request(PROMPTS[0], 100)], editor())
    longer = Request(trace.tokens[:-10], 30)
    both(engines, [longer], None)
    both(engines, [Request(PROMPTS[0], 30, trace.response[:90])], editor(scale=-1))
    results = []
    for engine in engines:
        with engine.session(editor()):
            run(engine, [Request(PROMPTS[0], 100)])
            results.append(run(engine, [replace(longer), Request(PROMPTS[0], 30, trace.response[:90])]))
    assert_same(*results)


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("kind", [Editor, TokenEditor])
def test_forks_continue_the_edited_trace_from_its_blocks(engines, kind, restored):
    tap, prompt, results = editor(kind, taus=(0.25, 0.3)), PROMPTS[1], []
    for engine in engines:
        fed, first = engine.counts.fed, Request(prompt, 200, keep=True, confidences=True)
        with engine.session(tap):
            [trace] = run(engine, [first])
            if restored and engine is engines[1]:
                engine.release(trace)
                trace = replace(trace, request=replace(first, keep=True), notes=None)
            fork = Request(prompt, 10, parent=trace, confidences=True)
            forks = [replace(fork, given=trace.response[:cut]) for cut in range(200, 99, -10)]
            if kind is Editor:  # as when the text is tokenised again
                forks += [replace(fork, given=[*trace.response[:150], 3, 4, 5][:n]) for n in (151, 153)]
            results.append(run(engine, forks))
    assert_same(*results)
    assert engines[1].counts.fed - fed < sum(len(job.tokens) for job in results[1]) * 0.7


def test_a_dropped_fork_is_aborted(engines):
    engine = engines[1]
    fed = engine.counts.fed
    with engine.session(editor()):
        [trace] = run(engine, [Request([5, 6], 20, keep=True)])
        dropped, unsent = (engine.submit(Request([5, 6], 300, trace.response, parent=trace)) for _ in "ab")
        engine.release(unsent)
        while not dropped.generated:
            engine.step()
        engine.release(dropped)
        run(engine, [Request([7], 300)])
    assert not dropped.finish and not unsent.generated
    assert engine.counts.fed - fed < 500


def test_stops_end_tokens_and_bans(engines):
    ban = Ban(tuple(range(3, 12)), lambda tokens: len(tokens) >= 100)
    requests = [Request(p, 120, end_tokens=frozenset({7})) for p in PROMPTS]
    requests += [Request(p, 120, stop=lambda tokens: len(tokens) == 101) for p in PROMPTS]
    requests += [Request(p, 120, ban=ban, confidences=True) for p in PROMPTS]
    jobs = both(engines, requests, editor())
    assert {job.finish for job in jobs} == {"eos", "stop", "length"}
    assert all(not set(job.tokens[len(job.request.prompt) : 100]) & set(ban.tokens) for job in jobs[16:])
    assert any(set(job.tokens[100:]) & set(ban.tokens) for job in jobs[16:])


def test_scoring(engines):
    [trace] = engines[0].complete([Request(PROMPTS[0], 60)], editor())
    requests = [Request(PROMPTS[0], given=given) for given in (trace.response, *PROMPTS)]
    edited, plain = both(engines, requests, editor()), both(engines, requests, None)
    assert edited[0].is_greedy and not plain[0].is_greedy


def test_samples_follow_their_seed_and_are_edited(engines):
    requests = [Request(PROMPTS[0], 80, sampling=Sampling(1.0), seed=2**200 + n % 4) for n in range(8)]
    jobs = engines[1].complete(requests, editor())
    assert len({tuple(job.response) for job in jobs}) == 4
    scored = engines[0].complete([Request(PROMPTS[0], given=job.response) for job in jobs], editor())
    for a, b in zip(scored, jobs, strict=True):
        assert [step.c for step in a.notes.steps] == pytest.approx([s.c for s in b.notes.steps], abs=1e-3)


def test_the_build_records_the_same_states(engines, tmp_path_factory):
    states = []
    for engine in engines:
        store = TraceStore(tmp_path_factory.mktemp("traces"), tiny.LAYERS, WIDTH)
        recorder = Recorder(StepRule(tiny.TEXTS, "<never>"), store, torch.float32)
        counts = [
            len(job.notes.steps) for job in engine.complete([Request(p, 99) for p in PROMPTS], recorder)
        ]
        states.append([store.read_layer(PROMPTS, counts, n, torch.float32) for n in range(tiny.LAYERS)])
    torch.testing.assert_close(*states, atol=5e-3, rtol=1e-3)


def test_what_vllm_would_do_differently_is_refused(engines):
    for cause, request in {
        "min_p with top_p": Request([5], 9, sampling=Sampling(1.0, 0.9, min_p=0.1)),
        "temperature=0.001": Request([5], 9, sampling=Sampling(0.001)),
        "max_length=398": Request([5], given=[5] * 399),
    }.items():
        with pytest.raises(ShearError, match=cause):
            engines[1].complete([request])
