"""The engine with editing on, against transformers' own decoders, on random weights.

Needs only torch and transformers: PYTHONPATH=. python benchmarks/engine.py --rows 256 --tokens 128
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen2Config

from shear_lmeval.editing.control import Control, make_probe
from shear_lmeval.editing.editor import Editor
from shear_lmeval.editing.steps import StepRule
from shear_lmeval.engine import Engine, Request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
R1_DISTILL_QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 131072,
}


def seconds(call):
    """Of the second call, so that nothing is cold."""
    for _ in range(2):
        start = time.perf_counter()
        call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return time.perf_counter() - start


def bandwidth_floor(model, rows, prompt, tokens):
    """The time to read the weights and the KV cache once for each decoding step."""
    buffer, config = torch.ones(2**28, device=DEVICE), model.config
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    head = config.hidden_size // config.num_attention_heads
    cache = rows * (prompt + tokens / 2) * config.num_hidden_layers * config.num_key_value_heads * head * 4
    return tokens * (weights + cache) / buffer.nbytes * seconds(buffer.sum)


def main(rows, prompt, tokens, layers, skip):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = Qwen2Config(**R1_DISTILL_QWEN_1_5B, num_hidden_layers=layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompts = torch.randint(config.vocab_size, (rows, prompt))
    texts = [".\n\n" if token % 40 == 0 else "a" for token in range(config.vocab_size)]
    direction = torch.nn.functional.normalize(torch.randn(config.hidden_size), dim=0)
    editor = Editor(
        layers * 2 // 3, make_probe(len(direction)), direction, (0.9, 0.9), StepRule(texts), Control()
    )
    engine = Engine(model, draft=False)  # random weights loop, which would flatter drafts
    settings = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    contenders = {
        "shear": lambda: engine.complete([Request(ids, tokens) for ids in prompts.tolist()], editor),
        "generate": lambda: model.generate(prompts.to(DEVICE), settings),
        "generate_batch": lambda: model.generate_batch(prompts.tolist(), settings, progress_bar=False),
    }
    times = {name: seconds(call) for name, call in contenders.items() if name not in skip}
    times["bandwidth floor"] = bandwidth_floor(model, rows, prompt, tokens)
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, {layers} layers, {rows} rows")
    for name, taken in times.items():
        print(f"{name:<16}{rows * tokens / taken:>9.0f} tokens/s{taken / times['shear']:>8.2f}x our time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 256, "prompt": 128, "tokens": 128, "layers": 28}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--skip", nargs="*", default=[], choices=["generate", "generate_batch"])
    main(**vars(parser.parse_args()))
