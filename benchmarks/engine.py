"""The engine with editing on, against transformers' own decoders, on random weights.

Needs only torch and transformers: PYTHONPATH=. python benchmarks/engine.py 30x2048 256x1024s
"""

import argparse
import re
import time

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen2Config

from shear_lmeval.editing.control import Control, make_probe
from shear_lmeval.editing.editor import Editor
from shear_lmeval.editing.steps import StepRule
from shear_lmeval.engine import Engine, Request, Sampling, runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT, STEP = 128, 40  # tokens
SAMPLED = {"temperature": 0.7, "top_p": 0.95}
R1_DISTILL_QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 131072,
}


def random_model(layers):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = Qwen2Config(**R1_DISTILL_QWEN_1_5B, num_hidden_layers=layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.lm_head.weight.data *= (
        10  # so that a few tokens hold most of the probability, as in a trained model
    )
    return model


def random_editor(config):
    texts = [".\n\n" if token % STEP == 0 else "a" for token in range(config.vocab_size)]
    direction = torch.nn.functional.normalize(torch.randn(config.hidden_size), dim=0)
    probe, layer = make_probe(len(direction)), config.num_hidden_layers * 2 // 3
    return Editor(layer, probe, direction, (0.9, 0.9), StepRule(texts), Control())


def contenders(model):
    """Each takes prompts, a number of tokens, and sampling settings."""
    editor = random_editor(model.config)

    def ours(tap, **options):
        engine = Engine(model, draft=False, **options)  # random weights loop, which would flatter drafts
        return lambda prompts, tokens, sampling: engine.complete(
            [Request(ids, tokens, sampling=Sampling(**sampling), seed=i) for i, ids in enumerate(prompts)],
            tap,
        )

    def settings(tokens, sampling):
        drawn = sampling | {"do_sample": True, "top_k": 0} if sampling else {"do_sample": False}
        return GenerationConfig(max_new_tokens=tokens, eos_token_id=-1, pad_token_id=0, **drawn)

    def generate(prompts, *how):
        ids = torch.tensor(prompts, device=DEVICE)
        model.generate(ids, settings(*how), attention_mask=torch.ones_like(ids))

    def generate_batch(prompts, tokens, sampling):
        done = model.generate_batch(prompts, settings(tokens, sampling), progress_bar=False)
        assert [len(one.generated_tokens) for one in done.values()] == [tokens] * len(prompts)

    return {
        "shear": ours(editor, graphs=True),
        "vanilla": ours(None, graphs=True),
        "eager": ours(editor),
        "generate": generate,
        "generate_batch": generate_batch,
    }


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def bandwidth_floor(model, rows, tokens):
    """The time to read the weights and the KV cache once for each decoding step."""
    buffer, config = torch.ones(2**29, device=DEVICE), model.config
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    head = config.hidden_size // config.num_attention_heads
    cache = rows * (PROMPT + tokens / 2) * config.num_hidden_layers * config.num_key_value_heads * head * 4
    return tokens * (weights + cache) / buffer.nbytes * min(seconds(buffer.sum) for _ in range(5))


def main(workloads, on, layers):
    model, runner.FUSE_AFTER = random_model(layers), 1
    calls, names = contenders(model), on.split(",")
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, {layers} layers, bfloat16")
    for name in names:
        print(f"{name} warmed up in {seconds(calls[name], [[1] * PROMPT] * 8, 8, SAMPLED):.1f} s")
    print(
        f"\n| Tokens/s (the first's lead) | {' | '.join(names)} | floor |\n|---"
        + "|--:" * len(names)
        + "|--:|"
    )
    for workload in workloads:
        rows, tokens = map(int, re.findall(r"\d+", workload))
        prompts = torch.randint(model.config.vocab_size, (rows, PROMPT)).tolist()
        times = []
        for name in names:
            times.append(seconds(calls[name], prompts, tokens, SAMPLED if workload.endswith("s") else {}))
            torch.cuda.empty_cache()
        times.append(bandwidth_floor(model, rows, tokens))
        cells = [f"{rows * tokens / taken:,.0f} ({taken / times[0]:.2f}x)" for taken in times]
        print(f"| `{workload}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help="ROWSxTOKENS, then s to sample")
    parser.add_argument("--on", default="shear,generate,generate_batch", help="also vanilla and eager")
    parser.add_argument("--layers", type=int, default=28)
    main(**vars(parser.parse_args()))
