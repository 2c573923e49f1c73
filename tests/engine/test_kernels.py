"""Each kernel against float64 arithmetic."""

import os
import random
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from shear_lmeval.engine import Engine, Job, Request, Span, attention, device, layers
from shear_lmeval.engine.kernels import pointwise
from shear_lmeval.engine.plan import READERS, TILES, make_plan, section
from shear_lmeval.engine.proof import plain_attention, prove
from shear_lmeval.engine.store import Pool, Store
from shear_lmeval.errors import ShearError
from tests import tiny

DEVICE = torch.empty(0, device=tiny.DEVICE).device
INTERPRETED = "TRITON_INTERPRET" in os.environ
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "width", "window", "cap"),
    [
        (torch.float32, 4, 4, 8, attention.NO_WINDOW, 0.0),
        (torch.float32, 7, 1, 96, 300, 5.0),
        (torch.bfloat16, 12, 2, 128, attention.NO_WINDOW, 0.0),
        (torch.bfloat16, 4, 2, 256, 70, 50.0),
        (torch.bfloat16, 6, 3, 33, 300, 0.0),  # never in pairs, like a CPU without them
        (torch.float16, 15, 5, 64, attention.NO_WINDOW, 0.0),
        pytest.param(torch.float32, 2, 1, 24, 300, 5.0, id="small"),
    ],
)
def test_attention_over_prompts_drafts_and_forks(dtype, heads, kv_heads, width, window, cap):
    torch.manual_seed(0)
    rng, store = random.Random(0), Store(999)
    kernels = import_module("shear_lmeval.engine.kernels.cuda") if INTERPRETED else attention.kernels(DEVICE)
    pool, seen = Pool.empty(kernels.block_size(kv_heads, width), dtype, DEVICE), {}

    def start(parent=None, shared=0):
        job = Job(Request([]), [])
        seen[job] = seen[parent][:shared] if parent else torch.empty(0, 2, kv_heads, width, dtype=dtype)
        job.blocks = store.share(parent.blocks, shared) if parent else job.blocks
        return job

    def feed(job, count):
        span = Span(job, len(seen[job]), [0] * count)
        seen[job] = torch.cat([seen[job], torch.randn(count, 2, kv_heads, width).to(dtype)])
        job.blocks = store.extend(job.blocks, span.end)
        return span

    def check(spans, splits):
        pool.grow(store.size)
        tile_tokens = kernels.TILE_ROWS // (heads // kv_heads)
        plan, store.copies = make_plan(spans, store.copies, tile_tokens, splits), {}
        new = torch.cat(
            [seen[span.job][span.start :] for span in spans] + [seen[spans[0].job][:3] * torch.nan]
        )
        query = torch.randn(len(new), heads, width).to(dtype)  # the last three tokens are padding
        inputs = (x.to(DEVICE) for x in (query, new[:, 0], new[:, 1]))
        output = kernels.attend(*inputs, pool.address, device.upload(plan, DEVICE), 0.2, window, cap)
        sizes = [len(span.tokens) for span in spans]
        for span, q, ours in zip(spans, query[:-3].split(sizes), output[:-3].cpu().split(sizes), strict=True):
            expected = plain_attention(q, *seen[span.job].unbind(1), 0.2, window, cap)
            assert (ours - expected).norm() / expected.norm() < TOLERANCE[dtype]

    trace = start()
    spans = [feed(trace, 700)]
    jobs = [trace, start(trace, 333)]  # shares what this very pass computes
    check([*spans, feed(jobs[1], 5)], splits=1)
    for splits in (4, 256):
        jobs += [start(rng.choice(jobs[:2]), rng.randint(1, 338)) for _ in range(5)] + [start(trace, 640)]
        check([feed(job, rng.choice([1, 1, 17, 90])) for job in jobs], splits)


@pytest.mark.skipif(not attention.HAS_TRITON or tiny.DEVICE == "cuda", reason="needs Triton and no GPU")
def test_the_gpu_kernel_in_tritons_interpreter():
    test = f"{__file__}::test_attention_over_prompts_drafts_and_forks[small]"
    subprocess.run(
        [sys.executable, "-m", "pytest", test], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.parametrize("fault", [torch.nan, 0])
def test_the_proof_stops_a_kernel_that_gets_one_token_wrong(fault, monkeypatch):
    kernels = attention.kernels(DEVICE)
    case, attend = (kernels, DEVICE, torch.bfloat16, (12, 2, 128), attention.NO_WINDOW, 0.0), kernels.attend
    prove.__wrapped__(*case)
    last = torch.tensor([-1], device=DEVICE)
    monkeypatch.setattr(kernels, "attend", lambda *inputs: attend(*inputs).index_fill(0, last, fault))
    with pytest.raises(ShearError, match="wrong results"):
        prove.__wrapped__(*case)


def forks_plan(cuts, splits):
    """One token of each fork, which has so many blocks of one trace and then two of its own."""
    store, jobs = Store(999), [Job(Request([]), []) for _ in cuts]
    trace = store.extend(jobs[0].blocks, max(cuts) * 64)
    for job, cut in zip(jobs, cuts, strict=True):
        job.blocks = store.extend(store.share(trace, cut * 64), cut * 64 + 65)
    return make_plan([Span(job, len(job.blocks) * 64 - 64, [0]) for job in jobs], {}, 64, splits)


@pytest.mark.parametrize("cuts", [[16] * 8, [1, 1, 2, 3, 5, 6, 11, 15]])
def test_forks_read_their_shared_blocks_together(cuts):
    *_, first, last = section(forks_plan(cuts, splits=256), TILES).reshape(-1, 5).T
    assert (last - first + 1).sum() == max(cuts) + 2 * len(cuts)


@pytest.mark.parametrize("splits", [1, 7, 64, 500, 2000])
def test_a_plan_keeps_to_its_splits(splits):
    """The GPU's buffers have room for no more."""
    assert 60 <= len(section(forks_plan(range(1, 61), splits), READERS)) <= 60 + splits


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 50, 401])
def test_the_linear_kernel_rounds_the_exact_product(rows):
    linear = pytest.importorskip("shear_lmeval.engine.kernels.linear")
    torch.manual_seed(rows)
    weight, bias, x = (torch.randn(shape).bfloat16() for shape in ((192, 302), (192,), (1, rows, 302)))
    if not linear.suits(weight):
        pytest.skip("needs AVX-512 BF16 without AMX")
    for offset in (bias, None):
        exact = x.double() @ weight.double().T + (0 if offset is None else offset.double())
        ours = linear.multiply(linear.pack(weight), offset, x)
        assert ((ours - exact).abs() <= exact.abs() * 2**-8 + 1e-4).all()


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_the_cpu_layer_is_at_least_as_exact_as_the_models_own(name, dtype, monkeypatch):
    model = tiny.model(name, hidden_size=128, intermediate_size=200, initializer_range=0.1).cpu()
    for weight in (weight for key, weight in model.named_parameters() if "norm" in key):
        weight.data.uniform_(0.5, 1.5)
    model, (prompt, given), calls = model.to(dtype), tiny.prompts(2), []

    def logprobs(model):
        requests = [Request(prompt + given[:i], given=[token]) for i, token in enumerate(given)]
        return torch.tensor([job.logprob for job in Engine(model).complete(requests)])

    gate = pointwise.gate
    monkeypatch.setattr(pointwise, "gate", lambda x: calls.append(x) or gate(x))
    ours = logprobs(model)
    assert calls
    monkeypatch.setattr(layers, "CLASSES", ())
    theirs, exact = logprobs(model), logprobs(model.double())
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm() + 1e-4
