"""Times `--model shear` and its peers in turn, on GSM8K test problems with the papers' prompt."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

from shear_lmeval.data.benchmarks import gsm8k
from shear_lmeval.data.problems import user_turn
from shear_lmeval.editing.artifact import Artifact, Info
from shear_lmeval.editing.control import make_probe
from shear_lmeval.voting.cuts import spread

SAMPLED = {"temperature": 0.7, "top_p": 0.95}


@dataclass
class Workload:
    first: int
    problems: int
    budget: int = 768
    sampling: dict = field(default_factory=dict)
    repeats: int = 1
    vote: bool = False
    choices: int = 0  # scores so many continuations of each five-shot prompt, instead of generating
    long: bool = False  # a small random model, for as many tokens as real traces have


WORKLOADS = {
    "reference": Workload(0, 64),
    "greedy-1": Workload(100, 1),
    "greedy-30": Workload(100, 30),
    "greedy-500": Workload(100, 500),
    "sampled-1": Workload(100, 1, sampling=SAMPLED),
    "sampled-30": Workload(100, 30, sampling=SAMPLED),
    "sampled-500": Workload(100, 500, sampling=SAMPLED),
    "repeats-4x16": Workload(100, 4, sampling=SAMPLED, repeats=16),
    "long-8": Workload(100, 8, sampling={"temperature": 1.0}, long=True),
    "loglikelihood-30": Workload(100, 30, choices=4),
    "vote-8": Workload(100, 8, budget=384, vote=True),
    "vote-32": Workload(100, 32, budget=384, vote=True),
}


def back_end(name, vote):
    """`shear`, `vanilla`, `zero`, `no-draft`, `all`, `hf-N`, `vllm` or `vllm-ngram`."""
    if name.startswith("hf-"):
        return {"model": "hf", "arguments": {"batch_size": int(name[3:])}}
    if name.startswith("vllm"):
        drafts = {
            "method": "ngram",
            "num_speculative_tokens": 5,
            "prompt_lookup_max": 6,
            "prompt_lookup_min": 3,
        }
        return {"model": "vllm", "arguments": {"speculative_config": drafts} if name == "vllm-ngram" else {}}
    arguments = {
        "shear": {},
        "vanilla": {"method": "vanilla"},
        "zero": {"beta": 0, "lam": 0},  # all the work of editing, on vanilla's tokens
        "no-draft": {"draft": False},
        "all": {"vote_stop": "all"},
    }[name]
    return {
        "model": "shear",
        "arguments": arguments | ({"method": "vote", "split": "paragraph"} if vote else {}),
    }


def random_model(tokenizer, folder):
    """Qwen2's head shape and grouping at a fraction of its size, with an artifact of random weights."""
    torch.manual_seed(0)
    shape = {
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 4,
        "vocab_size": len(tokenizer),
    }
    config = Qwen2Config(**shape, num_attention_heads=6, num_key_value_heads=1, max_position_embeddings=16384)
    model = Qwen2ForCausalLM(config).bfloat16()
    model.save_pretrained(folder / "model")
    tokenizer.add_special_tokens({"eos_token": "<never>"})  # beyond the model's vocabulary
    tokenizer.save_pretrained(folder / "model")
    info = Info(
        format=1, model=str(folder / "model"), layer=2, anchor="first_token", tau_low=0.9, tau_high=0.9
    )
    Artifact(info, torch.nn.functional.normalize(torch.randn(768), dim=0), make_probe(768)).save(
        folder / "artifact"
    )
    return {"model": str(folder / "model"), "artifact": str(folder / "artifact"), "context": 16384}


def real_lengths(tokenizer, traces, count):
    """Evenly spaced quantiles of the lengths of real AIME traces, among those up to 12,000 tokens."""
    with gzip.open(traces / "aime25.jsonl.gz") as file:
        lengths = sorted(len(tokenizer.encode(json.loads(line)["response"], verbose=False)) for line in file)
    return spread([length for length in lengths if length <= 12000], count)


def prepare(spec, model, traces, folder):
    tokenizer, everything = AutoTokenizer.from_pretrained(model), gsm8k()
    problems = everything[spec.first :][: spec.problems]
    turns = [[{"role": "user", "content": user_turn(p.problem)}] for p in problems]
    prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    work = asdict(spec) | {"model": model, "prompts": prompts, "artifact": None, "context": 2048}
    if spec.choices:
        shots = [everything[-5 * i - 5 :][:5] for i in range(len(problems))]
        asked = ["".join(f"Q: {s.problem}\nA: {s.answer}\n\n" for s in five) for five in shots]
        work["prompts"] = [f"{before}Q: {p.problem}\nA:" for before, p in zip(asked, problems, strict=True)]
        work["scored_tokens"] = spec.choices * sum(map(len, tokenizer(work["prompts"])["input_ids"]))
    if spec.long:
        work |= random_model(tokenizer, folder) | {"budget": real_lengths(tokenizer, traces, spec.problems)}
    return work


def measure(work, contender, python):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "work.json")
        file.write_text(json.dumps({"work": work, "back_end": contender}))
        done = subprocess.run(
            [python, Path(__file__).with_name("contender.py"), file], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return json.loads(file.read_text())


def main(
    workloads: Annotated[list[str], typer.Argument(help=", ".join(WORKLOADS))],
    on: Annotated[str, typer.Option(help=back_end.__doc__ + " The first is the baseline.")] = "shear,hf-32",
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    vllm_python: Annotated[str, typer.Option(help="A Python that has vLLM.")] = sys.executable,
    traces: Annotated[Path, typer.Option(help="Real traces, for their lengths.")] = Path(
        "../shared/data/traces"
    ),
):
    scratch = tempfile.TemporaryDirectory()
    print(f"{model}, bfloat16, {os.cpu_count()} cores. Loading is not timed.\n")
    print(
        "| Workload | Back end | Tokens | Seconds | Tokens/s | Baseline's lead | Peak GB | Note |\n"
        + "|---" * 8
        + "|"
    )
    for name in workloads:
        spec = WORKLOADS[name]
        work, baseline = prepare(spec, model, traces, Path(scratch.name)), None
        for contender in on.split(","):
            python = vllm_python if contender.startswith("vllm") else sys.executable
            result = measure(work, back_end(contender, spec.vote), python)
            baseline = baseline or result
            tokens, seconds = result["tokens"], result["seconds"]
            # A vote's job is an answer, however few tokens it takes. Generation is compared by the token.
            lead = seconds / baseline["seconds"] * (1 if spec.vote else baseline["tokens"] / tokens)
            note = f"{result['editing'] / seconds:.2%} in the edit" if result["editing"] else ""
            cells = [name, contender, tokens, f"{seconds:.1f}", f"{tokens / seconds:.0f}", f"{lead:.2f}x"]
            print("|", " | ".join(map(str, [*cells, f"{result['peak_gb']:.1f}", note])), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
