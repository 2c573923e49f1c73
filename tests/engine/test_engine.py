import random
from collections import Counter

import pytest
import torch
from accelerate import dispatch_model

from shear_lmeval.engine import Engine, Request, Sampling, device
from shear_lmeval.engine.architectures import SUPPORTED, check_architecture
from shear_lmeval.engine.store import BLOCK
from shear_lmeval.errors import ShearError
from tests import tiny


def generate(model, prompt, count):
    output = model.generate(tiny.ids(prompt), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return output[0, len(prompt) :].tolist()


def responses(engine, requests):
    return [job.response for job in engine.complete(requests)]


@pytest.fixture(scope="module")
def llama():
    return tiny.model()


@pytest.mark.parametrize("name", SUPPORTED)
def test_gives_the_tokens_of_generate(name):
    model, prompts = tiny.model(name), tiny.prompts(4)
    expected = [generate(model, prompt, 60) for prompt in prompts]
    assert len({token for tokens in expected for token in tokens}) > 5
    for draft in (False, True):
        assert responses(Engine(model, draft=draft), [Request(p, 60) for p in prompts]) == expected


def test_leaves_the_model_as_it_was(llama):
    before = llama(tiny.ids([3, 4, 5])).logits
    Engine(llama).complete([Request([3], 5)])
    assert torch.equal(llama(tiny.ids([3, 4, 5])).logits, before)
    assert not any({"forward", "q_proj"} & vars(module).keys() for module in llama.modules())


def test_follows_weights_that_change_between_runs():
    model = tiny.model()
    engine = Engine(model)
    before = responses(engine, [Request([3, 4], 20)])
    model.model.layers[0].mlp.up_proj.weight.data[1:] *= -1
    assert responses(engine, [Request([3, 4], 20)]) == [generate(model, [3, 4], 20)] != before


def test_runs_a_model_that_accelerate_has_spread(tmp_path):
    model, prompts = tiny.model(), tiny.prompts(3)
    expected = [generate(model, prompt, 20) for prompt in prompts]
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"],
        0 if tiny.DEVICE == "cuda" else "cpu",
    )
    places |= {"model.layers.1": "disk", "model.layers.2": "cpu", "lm_head": "disk"}
    spread = dispatch_model(
        model.cpu(), places, main_device=places["model.norm"], offload_dir=tmp_path, force_hooks=True
    )
    assert responses(Engine(spread), [Request(p, 20) for p in prompts]) == expected


@pytest.mark.parametrize(
    ("config", "context", "message"),
    [
        (tiny.config("falcon_mamba"), 10, "falcon_mamba architecture"),
        (tiny.config("gpt2"), 2000, "max_length=1024"),
        (tiny.config("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), 2000, "dynamic"),
        (tiny.config("gemma2", use_bidirectional_attention=True), 10, "bidirectional"),
    ],
)
def test_refuses_what_it_cannot_run_exactly(config, context, message):
    with pytest.raises(ShearError, match=message):
        check_architecture(config, context)


def test_longrope_runs_within_its_original_context():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}
    model = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=200)
    with pytest.raises(ShearError, match="phi3 with longrope.*max_length=200"):
        check_architecture(model.config, 201)
    [prompt] = tiny.prompts(1)
    count = 200 - len(prompt)
    assert responses(Engine(model), [Request(prompt, count)]) == [generate(model, prompt, count)]


def test_ends_on_an_end_token_a_stop_or_the_budget(llama):
    tokens = generate(llama, [5, 6], 40)
    jobs = Engine(llama).complete(
        [
            Request([5, 6], 40, end_tokens=frozenset([tokens[9]])),
            Request([5, 6], 40, stop=lambda so_far: len(so_far) == 2 + 33),
            Request([5, 6], 1),
        ]
    )
    assert [job.finish for job in jobs] == ["eos", "stop", "length"]
    assert [job.response for job in jobs] == [tokens[: tokens.index(tokens[9]) + 1], tokens[:33], tokens[:1]]


@pytest.mark.parametrize("seed", range(9))
def test_any_schedule_gives_the_same_tokens(llama, seed, monkeypatch):
    """Row caps, chunked prompts, shared prefixes, drafts and evictions, against one request at a time."""
    rng = random.Random(seed)
    stem = tiny.prompts(1, seed=seed)[0] * 2
    requests = [
        Request(
            stem[: rng.randrange(len(stem))] + prompt[: rng.choice([1, 200])],
            rng.randint(1, 90),
            sampling=rng.choice(
                [Sampling(), Sampling(0.3), Sampling(1.0, top_p=0.9), Sampling(2.0, top_k=5)]
            ),
            seed=rng.randrange(3),
        )
        for prompt in tiny.prompts(10, seed=seed)
    ]
    alone = Engine(llama, draft=False)
    expected = [responses(alone, [request])[0] for request in requests]
    small = device.Profile(
        rows=8,
        cheap_rows=4,
        tokens=rng.choice([7, 100, 999]),
        splits=[1, 3, 999][seed % 3],
        logits=rng.choice([1, 999, 2**20]),
        pass_cost=99,
        read_cost=1,
    )
    monkeypatch.setattr(device, "profile", lambda _: small)
    engine = Engine(llama, max_rows=rng.choice([3, None]), kv_tokens=rng.choice([576, 704, None]))
    assert responses(engine, requests) == expected
    assert responses(engine, requests[::-1]) == expected[::-1]


def test_evicts_when_the_store_is_full(llama):
    requests = [Request(prompt, 150) for prompt in tiny.prompts(6, longest=30)]
    tight = Engine(llama, kv_tokens=7 * BLOCK)
    assert responses(tight, requests) == responses(Engine(llama), requests)
    assert tight.counts.evictions > 0
    assert tight.counts.peak_blocks <= 7


def test_a_sequence_larger_than_the_store_is_an_error(llama):
    with pytest.raises(ShearError, match="not enough memory for one sequence"):
        Engine(llama, kv_tokens=BLOCK).complete([Request([3] * 50, 50)])


def test_goes_on_when_the_device_runs_out_of_memory():
    model, requests = tiny.model(), [Request(prompt, 40) for prompt in tiny.prompts(8)]
    expected, engine, calls = responses(Engine(model), requests), Engine(model), Counter()

    def fail_sometimes(_, args):
        calls["all"] += 1
        if args[0].shape[1] > 200 or calls["all"] == 12:
            calls["failed"] += 1
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_pre_hook(fail_sometimes)
    assert responses(engine, requests) == expected
    assert calls["failed"] >= 2


def test_running_out_of_memory_early_leaves_room_for_a_long_sequence():
    model, failures = tiny.model(), [torch.OutOfMemoryError] * 3
    engine = Engine(model, kv_tokens=10 * BLOCK)

    def fail(*_):
        if failures:
            raise failures.pop()

    model.model.layers[1].register_forward_pre_hook(fail)
    assert [job.finish for job in engine.complete([Request([3], 5), Request([4] * 600, 5)])] == ["length"] * 2
    failures += [torch.OutOfMemoryError] * 99
    with pytest.raises(ShearError, match="even one sequence"):
        engine.complete([Request([3], 5)])


def test_feeds_no_padding_and_replaces_finished_rows_at_once(llama):
    engine = Engine(llama, max_rows=2, draft=False)
    engine.complete([Request([3], 30), Request([4, 4], 10), Request([5], 10), Request([6], 10)])
    assert (engine.counts.passes, engine.counts.fed) == (30, 61)


def test_drafts_save_passes_on_a_loop():
    model = tiny.model(initializer_range=0.02)
    engine = Engine(model)
    assert responses(engine, [Request([3, 4], 300)]) == [generate(model, [3, 4], 300)]
    assert engine.counts.passes < 75


def test_repeats_compute_and_store_their_prompt_once(llama):
    prompt, engine = (tiny.prompts(1)[0] * 300)[:300], Engine(llama, draft=False)
    engine.complete([Request(prompt, 5, sampling=Sampling(1.0), seed=seed) for seed in range(16)])
    assert engine.counts.fed == 299 + 16 * 5
    assert engine.counts.peak_blocks == 300 // BLOCK + 16


def test_scores_a_continuation(llama):
    context, greedy = tiny.prompts(1)[0], generate(llama, tiny.prompts(1)[0], 8)
    continuations = [greedy, greedy[:1], [*greedy[:3], 1], (tiny.prompts(2)[1] * 700)[:700]]
    jobs = Engine(llama).complete([Request(context, given=given) for given in continuations])
    for job, given in zip(jobs, continuations, strict=True):
        logprobs = llama(tiny.ids(context + given)).logits[0, len(context) - 1 : -1].log_softmax(-1)
        assert job.logprob == pytest.approx(logprobs[range(len(given)), given].sum().item(), rel=1e-4)
    assert [job.is_greedy for job in jobs] == [True, True, False, False]


def test_mixed_precision_stays_close(llama):
    request = Request(tiny.prompts(1)[0], given=tiny.prompts(2)[1])
    [mixed], [exact] = (Engine(llama, autocast=dtype).complete([request]) for dtype in (torch.bfloat16, None))
    assert mixed.logprob != exact.logprob
    assert mixed.logprob == pytest.approx(exact.logprob, rel=0.02)


def test_large_attention_scores_are_not_rounded_to_bfloat16():
    """Real Qwen2 models add biases that lift every score by thousands, which the softmax then ignores."""
    model = tiny.model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    attention, (prompt, given) = model.model.layers[0].self_attn, tiny.prompts(2)
    with torch.no_grad():
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight[7::8], projection.bias[7::8] = 0, 128
    [exact] = Engine(model).complete([Request(prompt, given=given)])
    [halved] = Engine(model.bfloat16()).complete([Request(prompt, given=given)])
    rounded = model(tiny.ids(prompt + given)).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    error = abs(rounded[range(len(given)), given].sum().item() - exact.logprob)
    assert abs(halved.logprob - exact.logprob) < error / 4


def test_300_forks_of_a_16000_token_trace_store_it_once():
    model = tiny.model(max_position_embeddings=17000, num_hidden_layers=1)
    engine, trace = Engine(model, draft=False), (tiny.prompts(1)[0] * 16000)[:16000]
    with engine.session():
        parent = engine.submit(Request([3], 1, trace, keep=True))
        while engine.busy:
            engine.step()
        forks = [engine.submit(Request([3], 3, trace[:cut], parent=parent)) for cut in range(16000, 100, -53)]
        while engine.busy:
            engine.step()
    assert [fork.generated for fork in forks] == [3] * 300
    assert engine.counts.fed == 16001 + 300 * 3
    assert engine.counts.peak_blocks <= 251 + 2 * 128  # the trace, and the tail of each running fork
    assert forks[-20].response[-3:] == generate(model, [3, *forks[-20].request.given], 3)
