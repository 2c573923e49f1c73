"""Runs workloads on one back end: a line of JSON in for each, and a line out with what it measured.

`generation.py` starts this file, maybe with another Python: vLLM needs an environment of its own.
"""

import json
import os
import resource
import sys
import tempfile
import time
from functools import cache
from itertools import repeat
from pathlib import Path


class Harness:
    """`shear` or `hf`, through lm-eval's interface."""

    def __init__(self, work, back_end):
        import torch
        from lm_eval.api.registry import get_model

        torch.manual_seed(work["seed"])
        arguments = {"dtype": "bfloat16", "device": "cuda" if torch.cuda.is_available() else "cpu"}
        arguments |= {"artifact": work["artifact"]} if back_end["model"] == "shear" else {}
        arguments |= {"max_length": work["context"]}
        self.lm = get_model(back_end["model"])(work["model"], **arguments, **back_end["arguments"])

    def generate(self, prompts, sampling, budgets, repeats=1):
        """Returns the texts and their total of tokens."""
        settings = {"until": [], "do_sample": bool(sampling)} | (sampling | {"top_k": 0} if sampling else {})
        arguments = [
            (prompt, settings | {"max_gen_toks": n}) for prompt, n in zip(prompts, budgets, strict=False)
        ]
        texts = self._ask("generate_until", [one for one in arguments for _ in range(repeats)])
        if not hasattr(texts[0], "record"):
            return texts, sum(len(self.lm.tok_encode(text, add_special_tokens=False)) for text in texts)
        return texts, sum(t.record.vote.total_tokens if t.record.vote else t.record.tokens for t in texts)

    def score(self, pairs):
        self._ask("loglikelihood", pairs)

    def record(self, prompts, budget):
        from shear_lmeval.build.traces import TraceStore, generate_traces
        from shear_lmeval.editing.steps import StepRule
        from shear_lmeval.generation.question import Question

        lm, config = self.lm, self.lm.model.config
        questions = [Question(lm.codec, text, lm.tok_encode(text), budget, lm.max_length) for text in prompts]
        with tempfile.TemporaryDirectory() as folder:
            store = TraceStore(Path(folder), config.num_hidden_layers, config.hidden_size)
            generate_traces(lm.engine, questions, StepRule(lm.codec.texts), store, lm.model.dtype, quiet=True)
            return sum(store.trace(question.prompt).tokens for question in questions)

    def reset(self):
        self.generate(["Warm up."], {}, [4])

    def _ask(self, kind, arguments):
        from lm_eval.api.instance import Instance

        return getattr(self.lm, kind)([Instance(kind, {}, one, 0) for one in arguments], disable_tqdm=True)


class Vllm:
    def __init__(self, work, back_end):
        from vllm import LLM, SamplingParams

        self._params = SamplingParams
        self._llm = LLM(
            work["model"], dtype="bfloat16", max_model_len=work["context"], **back_end["arguments"]
        )

    def generate(self, prompts, sampling, budgets, repeats=1):
        settings = {"temperature": 0, "n": repeats} | sampling
        params = [self._params(max_tokens=n, **settings) for _, n in zip(prompts, budgets, strict=False)]
        outputs = [
            one for done in self._llm.generate(prompts, params, use_tqdm=False) for one in done.outputs
        ]
        return [one.text for one in outputs], sum(len(one.token_ids) for one in outputs)

    def score(self, pairs):
        """As lm-eval's `vllm` model does it."""
        params = self._params(temperature=0, max_tokens=1, prompt_logprobs=1, detokenize=False)
        self._llm.generate([context + rest for context, rest in pairs], params, use_tqdm=False)

    def reset(self):
        self.generate(["Warm up."], {}, [4])
        self._llm.reset_prefix_cache()


def papers_vote(generate, work):
    """One sampled request for every prefix of every trace. Returns the tokens generated."""
    sys.path.append(str(Path(__file__).parents[1]))
    from shear_lmeval.voting.cuts import PARAGRAPH, subthought_ends

    traces, tokens = generate(work["prompts"], {}, repeat(work["budget"]))
    prefixes = [
        prompt + trace[:end].rstrip(" ")
        for prompt, trace in zip(work["prompts"], traces, strict=True)
        for end in subthought_ends(trace, PARAGRAPH, {"</think>": "<think>"})
    ]
    return tokens + generate(prefixes, {"temperature": 1.0, "top_p": 0.95}, repeat(work["budget"]))[1]


@cache
def time_the_edit():
    """Returns a list that grows by the duration of each call into the edit."""
    from shear_lmeval.editing.editor import Editor
    from shear_lmeval.vllm_engine.follower import Follower

    durations, outer = [], Follower if "vllm" in sys.modules else Editor  # on vLLM, the edit is inside that

    def timed(call):
        def wrapper(*arguments):
            start = time.perf_counter()
            result = call(*arguments)
            durations.append(time.perf_counter() - start)
            return result

        return wrapper

    for name in {"read", "prepare", "__call__", "collect", "finish"} & {*dir(outer)}:
        setattr(outer, name, timed(getattr(outer, name)))
    return durations


def measure(runner, work, ours):
    runner.reset()
    editing = time_the_edit() if ours else []
    editing.clear()
    start = time.perf_counter()
    if work["choices"]:
        pairs = [(prompt, f" It is {n}.") for prompt in work["prompts"] for n in range(work["choices"])]
        runner.score(pairs)
        tokens = work["scored_tokens"]
    elif work["vote"] and not ours:
        tokens = papers_vote(runner.generate, work)
    elif work["build"] and ours:
        tokens = runner.record(work["prompts"], work["budget"])
    else:
        budgets = work["budget"] if work["long"] else repeat(work["budget"])
        _, tokens = runner.generate(work["prompts"], work["sampling"], budgets, work["repeats"])
    result = {"seconds": time.perf_counter() - start, "tokens": tokens, "editing": sum(editing)}
    return result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def main(back_end):
    results, runner = os.fdopen(os.dup(1), "w"), None
    os.dup2(2, 1)  # libraries log to standard output
    for work in map(json.loads, sys.stdin):
        runner = runner or (Vllm if back_end["model"] == "vllm" else Harness)(work, back_end)
        print(json.dumps(measure(runner, work, back_end["model"] == "shear")), file=results, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
