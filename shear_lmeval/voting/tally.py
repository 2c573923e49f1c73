"""Counts votes, and knows how many more it needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from shear_lmeval.grading import group_answers

Stop = Literal["decided", "all", "confident"]
BET = 0.8  # of the sequential test: near the best stake when nine votes in ten agree


@dataclass(frozen=True)
class Ballot:
    answer: str | None
    weight: float = 1.0  # from 0 to 1


class Tally:
    """Ballots are counted in a fixed `order` of their places, whatever order they arrive in.

    So the winner, and the ballots that it took, never depend on timing. The lowest place wins a tie.
    """

    def __init__(self, order: Sequence[int], stop: Stop = "all", error: float = 0.05) -> None:
        self.order, self._stop, self._error = order, stop, error
        self.counted: list[Ballot] = []
        self._arrived: dict[int, Ballot] = {}
        self._groups: list[int | None] = []  # for each counted ballot, the first one with its answer
        self._weights: dict[int, Fraction] = defaultdict(Fraction)  # exact, so that a tie is a tie
        self._lowest: dict[int, int] = {}
        self.needed = self._needed()  # so many ballots, from the start of `order`, are sure to be counted

    @property
    def done(self) -> bool:
        return self.needed == len(self.counted)

    @property
    def winner(self) -> int | None:
        """The place of the first ballot counted for the leading answer."""
        return None if (leader := self._leader()) is None else self.order[leader]

    @property
    def entropy(self) -> float | None:
        votes = Counter(group for group in self._groups if group is not None)
        if not votes or len(self.counted) < len(self.order):
            return None
        return sum(n / votes.total() * math.log2(votes.total() / n) for n in votes.values())

    def cast(self, place: int, ballot: Ballot) -> None:
        self._arrived[place] = ballot
        while not self.done and (place := self.order[len(self.counted)]) in self._arrived:
            self.counted.append(self._arrived[place])
            self._groups = group_answers([counted.answer for counted in self.counted])
            if (group := self._groups[-1]) is not None:
                self._weights[group] += Fraction(self.counted[-1].weight)
                self._lowest[group] = min(place, self._lowest.get(group, place))
            self.needed = self._needed()

    def _leader(self) -> int | None:
        return max(
            self._weights, key=lambda group: (self._weights[group], -self._lowest[group]), default=None
        )

    def _needed(self) -> int:
        """Where the count would stop if every ballot still out went to the leader with full weight."""
        counted, total = len(self.counted), len(self.order)
        if self._stop == "all":
            return total
        leader = self._leader()
        standings = {group: (self._weights[group], -self._lowest[group]) for group in self._weights}
        weight, rank = standings.pop(leader) if leader is not None else (Fraction(0), -total)
        # The strongest rival may be an answer that nobody has given yet.
        rival_weight, rival_rank = max(standings.values(), default=(Fraction(0), -total))
        test = _SequentialTest(total)
        if self._stop == "confident":
            for ballot, group in zip(self.counted, self._groups, strict=True):
                test.add(0 if group is None else ballot.weight if group == leader else -ballot.weight)
        for n in range(counted, total):
            best_case = (rival_weight + total - n, max(rival_rank, -min(self.order[n:])))
            if (weight, rank) > best_case or (self._stop == "confident" and test.wealth >= 2 / self._error):
                return n
            weight, rank = weight + 1, max(rank, -self.order[n])
            test.add(1)
        return total


class _SequentialTest:
    """Bets that one answer has over half the weight of all ballots, which are drawn in random order.

    If it has not, its wealth is a supermartingale, and reaches 2 / error with chance at most error / 2
    (Ville's inequality). The answers that lose the full count can be pooled into two sets with at most half
    the weight each, and pooling only raises an answer's wealth. So a loser passes with chance at most error.
    """

    def __init__(self, total: int) -> None:
        self.wealth, self._left, self._sum = 1.0, total, 0.0

    def add(self, vote: float) -> None:
        """`vote` is a ballot's weight: positive if it is for the answer, and negative if for another."""
        fair = max(-1.0, min(1.0, -self._sum / self._left))  # the mean of what is left, at an exact half
        self.wealth *= (1 + BET * vote) / (1 + BET * fair)
        self._left, self._sum = self._left - 1, self._sum + vote
