import pytest

from shear_lmeval.engine import Engine, Request, Sampling
from shear_lmeval.engine.architectures import SUPPORTED
from tests import reference, tiny

STRONG = {"beta": 20.0, "lam": 8.0}


def spell(tokens):
    return "".join(tiny.TEXTS[token] for token in tokens)


def editor(artifact, think_end="<never>", **constants):
    return tiny.editor(artifact, think_end, **STRONG | constants)


def assert_matches(job, expected):
    tokens, steps, _ = expected
    assert job.response == tokens
    assert [step.token for step in job.notes.steps] == [step[0] for step in steps]
    ours = [value for step in job.notes.steps for value in (step.c, step.alpha)]
    assert ours == pytest.approx([value for step in steps for value in step[1:]], abs=5e-3)


@pytest.mark.parametrize("anchor", ["first_token", "delimiter"])
@pytest.mark.parametrize("think_end", ["<never>", "</think>", "</>"])
def test_batched_editing_equals_the_reference(anchor, think_end):
    model, artifact, prompts = tiny.model(), tiny.artifact(anchor=anchor), tiny.prompts(8, longest=40)
    expected = [reference.decode(model, spell, p, 120, artifact, think_end, **STRONG) for p in prompts]
    requests = [Request(prompt, 120) for prompt in prompts]
    tight = Engine(model, kv_tokens=6 * 64)
    for engine in (Engine(model, draft=False), Engine(model), tight):
        for job, plain in zip(engine.complete(requests, editor(artifact, think_end)), expected, strict=True):
            assert_matches(job, plain)

    # The case is worth something: it evicts, the edit changes the text, and the text has all that it should.
    assert tight.counts.evictions
    assert [job.response for job in Engine(model).complete(requests)] != [tokens for tokens, *_ in expected]
    pairs = {tuple(tiny.TEXTS[t] for t in pair) for r, *_ in expected for pair in zip(r, r[1:], strict=False)}
    assert ("\n", "\n") in pairs
    assert any(first == ".\n\n" for first, _ in pairs)
    assert think_end == "<never>" or any(think_end in spell(tokens[:80]) for tokens, *_ in expected)


@pytest.mark.parametrize("name", SUPPORTED)
def test_every_architecture_is_edited_alike(name):
    model, artifact, prompts = tiny.model(name), tiny.artifact(), tiny.prompts(2)
    jobs = Engine(model).complete([Request(prompt, 50) for prompt in prompts], editor(artifact, k=3))
    for job, prompt in zip(jobs, prompts, strict=True):
        assert_matches(job, reference.decode(model, spell, prompt, 50, artifact, "<never>", k=3, **STRONG))


def test_the_layer_is_the_one_that_hidden_states_numbers():
    model, artifact = tiny.model(), tiny.artifact(layer=2)
    [job] = Engine(model).complete([Request([5, 6], given=[7, 8])], editor(artifact))
    state = model(tiny.ids([5, 6, 7]), output_hidden_states=True).hidden_states[2][0, -1].cpu()
    [step] = job.notes.steps
    assert step.c == pytest.approx(artifact.probe(state).sigmoid().item(), abs=1e-4)
    assert step.size == pytest.approx(abs(step.alpha) / state.norm().item(), rel=1e-4)


def test_a_scored_continuation_is_edited_as_if_generated():
    model, artifact = tiny.model(), tiny.artifact()
    [context, first, second] = tiny.prompts(3)
    # The same tokens with the prompt ending elsewhere must not share edited keys and values.
    pairs = [(context, first + second), (context + first, second), (context, first)]
    jobs = Engine(model).complete([Request(a, given=b) for a, b in pairs], editor(artifact))
    for job, (a, b) in zip(jobs, pairs, strict=True):
        expected = reference.decode(model, spell, a, len(b), artifact, "<never>", forced=b, **STRONG)
        assert_matches(job, expected)
        assert job.logprob == pytest.approx(expected[2], rel=1e-4)


@pytest.mark.parametrize("kv_tokens", [None, 5 * 64, 7 * 64])
@pytest.mark.parametrize("edited", [False, True])
def test_a_fork_equals_a_fresh_request_with_its_prefix(edited, kv_tokens):
    model, prompts = tiny.model(), tiny.prompts(3, longest=40)
    tap = editor(tiny.artifact()) if edited else None
    engine, forks = Engine(model, kv_tokens=kv_tokens, draft=kv_tokens is not None), []
    with engine.session(tap):
        for prompt in prompts:
            engine.submit(Request(prompt, 150, keep=True))
        while engine.busy:
            for trace in (job for job in engine.step() if job.request.keep):
                for cut in (150, 149, 101, 128 - len(trace.request.prompt), 17, 1):
                    request = Request(
                        trace.request.prompt, 70, trace.response[:cut], Sampling(1.0), cut, parent=trace
                    )
                    forks.append(engine.submit(request))

    if kv_tokens is None:  # no prefix was computed twice: a fork feeds one token for each that it generates
        assert engine.counts.fed <= sum(map(len, prompts)) + 3 * 149 + len(forks) * 70
    else:
        assert engine.counts.evictions
    for fork in forks:
        fork.request.parent = None
        [fresh] = Engine(model, draft=False).complete([fork.request], tap)
        assert fork.response == fresh.response
        if edited:
            assert_matches(fork, (fresh.response, [(s.token, s.c, s.alpha) for s in fresh.notes.steps], 0))
