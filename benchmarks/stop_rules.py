"""What each stop rule saves, replayed over the samples of a run with `vote_stop=all`.

python benchmarks/stop_rules.py results/*/samples_*.jsonl
"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean, median

from shear_lmeval.grading import math_equal
from shear_lmeval.voting.tally import Ballot, Tally

ORDERS = 200  # random ones for each problem, for `confident`


def replay(vote, order, stop):
    """The winning answer, and the tokens of the completions that it took."""
    tally = Tally(order, stop)
    for place in order:
        tally.cast(place, Ballot(vote["answers"][place], vote["weights"][place]))
    tokens = sum(vote["tokens"][place] for place in order[: len(tally.counted)])
    return None if tally.winner is None else vote["answers"][tally.winner], tokens


def main(paths):
    rows = [json.loads(line) for path in paths for line in Path(path).read_bytes().splitlines()]
    votes, rng = [record["vote"] for row in rows for record in row["shear"]], random.Random(0)
    print(f"{len(votes)} problems, median {median(len(vote['answers']) for vote in votes)} completions\n")
    print("| `vote_stop` | Completion tokens | Saved | Winner differs from `all` |\n|---|--:|--:|--:|")
    for stop in ("all", "decided", "confident"):
        spent, differs = 0, []
        for vote in votes:
            late_first = list(range(len(vote["answers"])))[::-1]
            expected, _ = replay(vote, late_first, "all")
            shuffled = (rng.sample(late_first, len(late_first)) for _ in range(ORDERS))
            outcomes = [
                replay(vote, order, stop) for order in (shuffled if stop == "confident" else [late_first])
            ]
            spent += fmean(tokens for _, tokens in outcomes)
            differs.append(fmean(a != expected and not math_equal(a, expected) for a, _ in outcomes))
        saved = 1 - spent / sum(sum(vote["tokens"]) for vote in votes)
        print(f"| `{stop}` | {spent:,.0f} | {saved:.0%} | {fmean(differs):.2%} |")


if __name__ == "__main__":
    main(sys.argv[1:])
