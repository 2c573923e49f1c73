"""Times `--model shear` and its peers in turn, on GSM8K test problems with the papers' prompt."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoTokenizer

from shear_lmeval.data.benchmarks import gsm8k
from shear_lmeval.data.problems import user_turn
from shear_lmeval.grading import math_equal

SAMPLED = {"temperature": 0.7, "top_p": 0.95}


@dataclass
class Workload:
    first: int
    problems: int
    budget: int = 768
    sampling: dict = field(default_factory=dict)
    repeats: int = 1
    vote: bool = False


WORKLOADS = {
    "reference": Workload(0, 64),
    "greedy-1": Workload(100, 1),
    "greedy-30": Workload(100, 30),
    "greedy-500": Workload(100, 500),
    "sampled-1": Workload(100, 1, sampling=SAMPLED),
    "sampled-30": Workload(100, 30, sampling=SAMPLED),
    "sampled-500": Workload(100, 500, sampling=SAMPLED),
    "repeats-4x16": Workload(100, 4, sampling=SAMPLED, repeats=16),
    "vote-8": Workload(100, 8, budget=384, vote=True),
    "vote-40": Workload(100, 40, budget=384, vote=True),
}


def back_end(name, vote):
    """`shear`, `vanilla`, `zero`, `no-draft`, `all`, `confident`, `hf-N`, `vllm` or `vllm-ngram`."""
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
        "confident": {"vote_stop": "confident"},
    }[name]
    return {
        "model": "shear",
        "arguments": arguments | ({"method": "vote", "split": "paragraph"} if vote else {}),
    }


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
):
    tokenizer, problems = AutoTokenizer.from_pretrained(model), gsm8k()
    print(f"{model}, bfloat16, {os.cpu_count()} cores. Loading is not timed.\n")
    print(
        "| Workload | Back end | Tokens | Seconds | Tokens/s | Baseline's lead | Peak GB | Note |\n"
        + "|---" * 8
        + "|"
    )
    for name in workloads:
        spec = WORKLOADS[name]
        turns = [
            [{"role": "user", "content": user_turn(p.problem)}]
            for p in problems[spec.first :][: spec.problems]
        ]
        prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        work, baseline = asdict(spec) | {"model": model, "prompts": prompts}, None
        for contender in on.split(","):
            python = vllm_python if contender.startswith("vllm") else sys.executable
            result = measure(work, back_end(contender, spec.vote), python)
            baseline = baseline or result
            tokens, seconds = result["tokens"], result["seconds"]
            # A vote's job is an answer, however few tokens it takes. Generation is compared by the token.
            lead = seconds / baseline["seconds"] * (1 if spec.vote else baseline["tokens"] / tokens)
            note = f"{result['editing'] / seconds:.2%} in the edit" if result["editing"] else ""
            if "answers" in result and "answers" in baseline and result is not baseline:
                pairs = zip(result["answers"], baseline["answers"], strict=True)
                note = (
                    f"{sum(a != b and not (a and b and math_equal(a, b)) for a, b in pairs)} answers differ"
                )
            cells = [name, contender, tokens, f"{seconds:.1f}", f"{tokens / seconds:.0f}", f"{lead:.2f}x"]
            print("|", " | ".join(map(str, [*cells, f"{result['peak_gb']:.1f}", note])), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
