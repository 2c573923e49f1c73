"""Times `--model shear` and its peers in turn, on GSM8K test problems with the papers' prompt."""

import gzip
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import Annotated

import torch
import typer
from transformers import AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

from shear_lmeval.data.benchmarks import gsm8k
from shear_lmeval.data.problems import user_turn
from shear_lmeval.editing.artifact import Artifact, Info
from shear_lmeval.editing.control import make_probe
from shear_lmeval.voting.cuts import spread

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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
    build: bool = False  # we also record every layer's states, as `shear build` does
    command: bool = False  # `lm_eval` itself, from its start to its end, for one token


WORKLOADS = {
    "reference": Workload(0, 64),
    "greedy-1": Workload(100, 1),
    "greedy-30": Workload(100, 30),
    "greedy-50": Workload(100, 50, budget=48),
    "greedy-500": Workload(100, 500, budget=48),
    "sampled-1": Workload(100, 1, sampling=SAMPLED),
    "sampled-30": Workload(100, 30, sampling=SAMPLED),
    "sampled-500": Workload(100, 500, budget=48, sampling=SAMPLED),
    "repeats-1x16": Workload(100, 1, sampling=SAMPLED, repeats=16),
    "repeats-30x16": Workload(100, 30, budget=48, sampling=SAMPLED, repeats=16),
    "long-8": Workload(100, 8, sampling={"temperature": 1.0}, long=True),
    "loglikelihood-30": Workload(100, 30, choices=4),
    "build-30": Workload(100, 30, build=True),
    "first-token": Workload(100, 1, command=True),
    "vote-8": Workload(100, 8, budget=384, vote=True),
    "vote-32": Workload(100, 32, budget=384, vote=True),
}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 6, "prompt_lookup_min": 3}


def back_end(name, vote):
    """`shear`, `vanilla`, `zero`, `no-draft`, `all`, `on-vllm`, `hf-N`, `vllm` or `vllm-ngram`."""
    if name.startswith("hf-"):
        return {"model": "hf", "arguments": {"batch_size": int(name[3:])}}
    if name.startswith("vllm"):
        return {"model": "vllm", "arguments": {"speculative_config": DRAFTS} if name == "vllm-ngram" else {}}
    arguments = {
        "shear": {},
        "vanilla": {"method": "vanilla"},
        "zero": {"beta": 0, "lam": 0},  # all the work of editing, on vanilla's tokens
        "no-draft": {"draft": False},
        "all": {"vote_stop": "all"},
        "on-vllm": {"engine": "vllm", "beta": 0, "lam": 0},
    }[name]
    voting = {"method": "vote", "split": "paragraph"} if vote else {}
    return {"model": "shear", "arguments": arguments | voting | {"resume": False}}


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


class Contender:
    """A process that keeps one back end loaded."""

    def __init__(self, python, chosen):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [python, Path(__file__).with_name("contender.py"), json.dumps(chosen)]
        self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._log, text=True)

    def measure(self, work):
        print(json.dumps(work), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        sys.exit(self._log.read())

    def close(self):
        self._process.communicate()


def first_token(python, chosen, model):
    arguments = {"pretrained": model, "dtype": "bfloat16", "max_length": 2048} | chosen["arguments"]
    command = [python, "-m", "lm_eval", "--batch_size", str(arguments.pop("batch_size", 1))]
    command += ["--model", chosen["model"], "--model_args", json.dumps(arguments), "--apply_chat_template"]
    command += ["--tasks", "shear_demo", "--limit", "1", "--gen_kwargs", "max_gen_toks=1"]
    start = time.perf_counter()
    done = subprocess.run([*command, "--device", DEVICE], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {"seconds": time.perf_counter() - start, "tokens": 1, "editing": 0, "peak_gb": math.nan}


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
    kept = {}  # vLLM takes a minute to start, so it stays loaded for as long as the model is the same
    for number, name in enumerate(workloads):
        spec = WORKLOADS[name]
        work, baseline = prepare(spec, model, traces, Path(scratch.name)), None
        work["seed"] = 1234 + workloads[:number].count(name)  # a workload that is named again draws anew
        for key in [key for key in kept if key[1] != work["model"] or spec.command]:
            kept.pop(key).close()
        for contender in on.split(","):
            python = vllm_python if "vllm" in contender else sys.executable
            chosen, key = back_end(contender, spec.vote), (contender, work["model"])
            if spec.command:
                result = first_token(python, chosen, model)
            else:
                kept[key] = kept.get(key) or Contender(python, chosen)
                result = kept[key].measure(work)
                if contender not in ("vllm", "on-vllm"):
                    kept.pop(key).close()
            baseline = baseline or result
            tokens, seconds = result["tokens"], result["seconds"]
            # A vote's job is an answer, however few tokens it takes. Generation is compared by the token.
            lead = seconds / baseline["seconds"] * (1 if spec.vote else baseline["tokens"] / tokens)
            note = f"{result['editing'] / seconds:.2%} in the edit" if result["editing"] else ""
            cells = [name, contender, tokens, f"{seconds:.1f}", f"{tokens / seconds:.0f}", f"{lead:.2f}x"]
            print("|", " | ".join(map(str, [*cells, f"{result['peak_gb']:.1f}", note])), "|", flush=True)
    for process in kept.values():
        process.close()


if __name__ == "__main__":
    typer.run(main)
