"""SHEAR as the paper writes it: one sequence, one token at a time, on text and Python floats."""

import statistics

import torch

from tests.tiny import ids


def alpha(scores, low, high, beta=3.0, lam=0.01, k=5, sigma0=0.01, gamma=0.005):
    c, variance = scores[-1], statistics.pvariance(scores[-k:])
    f1 = lam * (c - high) / (1 - high) if c > high else -beta * (low - c) / low if c < low else 0.0
    return f1 * (1 + (min(variance / sigma0, 2) if variance > gamma else 0))


@torch.no_grad()
def decode(
    model,
    decode_text,
    prompt,
    count,
    artifact,
    think_end="</think>",
    forced=(),
    by_token=False,
    fixed=None,
    **constants,
):
    """Returns the tokens, each step's (index, c, alpha), and the tokens' log-probability."""
    info, tokens, steps, logprob = artifact.info, [], [], 0.0
    text, pending, anchored = "", True, False
    taus, tops = info.token if by_token else info, []  # top probabilities since the last anchor

    def edit(_, args):
        if not anchored:
            return None
        c = statistics.mean(tops) if by_token else artifact.probe(args[0][0, -1].cpu()).sigmoid().item()
        tops.clear()
        size = fixed or alpha([step[1] for step in steps] + [c], taus.tau_low, taus.tau_high, **constants)
        steps.append((len(tokens) - 1, c, size))
        return (args[0] + size * artifact.direction.to(model.device), *args[1:])

    layers = model.transformer.h if model.config.model_type == "gpt2" else model.get_decoder().layers
    with layers[info.layer].register_forward_pre_hook(edit):
        output = model(ids(prompt), use_cache=True)
        while True:
            logits = output.logits[0, -1]
            tokens.append(forced[len(tokens)] if len(tokens) < len(forced) else logits.argmax().item())
            tops.append(logits.softmax(-1).max().item())
            logprob += logits.log_softmax(-1)[tokens[-1]].item()
            if len(tokens) == count:
                return tokens, steps, logprob
            before, text = text, decode_text(tokens)
            starts = pending and bool(text[len(before) :].strip())
            pending &= not starts
            delimits = "\n\n" in text[max(len(before) - 1, 0) :]
            anchored = starts if info.anchor == "first_token" else delimits and not pending
            anchored &= think_end not in text
            pending |= delimits
            output = model(ids(tokens[-1:]), past_key_values=output.past_key_values, use_cache=True)
