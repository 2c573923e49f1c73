"""Runs one workload on one back end, in a process of its own, and writes what it measured.

`generation.py` starts this file, maybe with another Python: vLLM needs an environment of its own.
"""

import json
import resource
import sys
import time
from pathlib import Path


def harness_model(work, back_end):
    """A function from prompts and settings to texts, through lm-eval's interface."""
    import torch
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    torch.manual_seed(1234)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lm = get_model(back_end["model"])(work["model"], dtype="bfloat16", device=device, **back_end["arguments"])

    def generate(prompts, sampling, budget, repeats=1):
        settings = {"until": [], "max_gen_toks": budget, "do_sample": bool(sampling)}
        settings |= sampling | {"top_k": 0} if sampling else {}
        requests = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in prompts]
        return lm.generate_until([request for request in requests for _ in range(repeats)], disable_tqdm=True)

    return generate, lm


def vllm_model(work, back_end):
    from vllm import LLM, SamplingParams

    llm = LLM(work["model"], dtype="bfloat16", max_model_len=2048, seed=1234, **back_end["arguments"])

    def generate(prompts, sampling, budget, repeats=1):
        params = SamplingParams(n=repeats, max_tokens=budget, **{"temperature": 0} | sampling)
        return [
            one.text for result in llm.generate(prompts, params, use_tqdm=False) for one in result.outputs
        ]

    return generate, None


def papers_vote(generate, work):
    """One sampled request for every prefix of every trace. Returns all the text generated."""
    sys.path.append(str(Path(__file__).parents[1]))
    from shear_lmeval.voting.cuts import PARAGRAPH, subthought_ends

    traces = generate(work["prompts"], {}, work["budget"])
    prefixes = [
        prompt + trace[:end].rstrip(" ")
        for prompt, trace in zip(work["prompts"], traces, strict=True)
        for end in subthought_ends(trace, PARAGRAPH, {"</think>": "<think>"})
    ]
    return traces + generate(prefixes, {"temperature": 1.0, "top_p": 0.95}, work["budget"])


def time_the_edit(tap):
    """Returns a list that grows by the duration of each call into the edit."""
    durations = []

    def timed(call):
        def wrapper(*arguments):
            start = time.perf_counter()
            result = call(*arguments)
            durations.append(time.perf_counter() - start)
            return result

        return wrapper

    for name in ("prepare", "__call__", "collect", "finish"):
        setattr(type(tap), name, timed(getattr(type(tap), name)))
    return durations


def main(work, back_end):
    from transformers import AutoTokenizer

    generate, lm = (vllm_model if back_end["model"] == "vllm" else harness_model)(work, back_end)
    generate(["Warm up."], {}, 4)
    ours = back_end["model"] == "shear"
    editing = time_the_edit(lm.method.tap) if ours and lm.method.tap else []
    start = time.perf_counter()
    if work["vote"] and not ours:
        texts = papers_vote(generate, work)
    else:
        texts = generate(work["prompts"], work["sampling"], work["budget"], work["repeats"])
    result = {"seconds": time.perf_counter() - start, "editing": sum(editing)}

    if work["vote"] and ours:
        from shear_lmeval.grading import extract_answer

        result["tokens"] = sum(text.record.vote.total_tokens for text in texts)
        result["answers"] = [extract_answer(text, cut_off=text.record.cut_off) for text in texts]
    else:  # counted alike for every back end
        tokenizer = AutoTokenizer.from_pretrained(work["model"])
        result["tokens"] = sum(map(len, tokenizer(list(texts), add_special_tokens=False)["input_ids"]))
    return result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(json.dumps(main(**json.loads(file.read_text()))))
