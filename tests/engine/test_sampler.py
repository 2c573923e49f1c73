import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shear_lmeval.engine import Sampling
from shear_lmeval.engine.sampler import argmax, sample

KEYS = torch.randint(2**62, (20_000,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("spread", [0.3, 4.0])  # a nucleus of most tokens, or of a few
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.7, top_p=0.95),
        Sampling(1.3, top_k=20),
        Sampling(0.6, top_p=0.8, top_k=20),
        Sampling(1.0, min_p=0.1),
        Sampling(1.0, top_p=0.9, min_p=0.5),
    ],
)
def test_draws_from_the_distribution_of_transformers(sampling, spread):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * spread
    warped = TemperatureLogitsWarper(sampling.temperature)(None, logits)
    warped = TopKLogitsWarper(sampling.top_k or 300)(None, warped)
    warped = MinPLogitsWarper(sampling.min_p)(None, TopPLogitsWarper(sampling.top_p)(None, warped))
    expected = warped.softmax(-1)[0].double() * len(KEYS)
    counts = sample(logits.expand(len(KEYS), -1), sampling, KEYS).bincount(minlength=300)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(1.0, top_p=0.95)])
def test_rounding_does_not_change_a_draw_even_from_a_flat_distribution(sampling):
    logits, noise = torch.randn(2, 300, 20_000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(
        sample(logits, sampling, KEYS[:300]), sample(logits + noise * 1e-5, sampling, KEYS[:300])
    )


@pytest.mark.parametrize("vocabulary", [1024, 1000])
def test_argmax_takes_the_first_of_equals(vocabulary):
    logits = torch.randint(0, 200, (50, vocabulary), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(argmax(logits), logits.argmax(-1))
