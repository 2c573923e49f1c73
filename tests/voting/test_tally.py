import math
import random
from fractions import Fraction

import pytest

from shear_lmeval.voting.tally import Ballot, Tally


def count(ballots, order=None, stop="all", arrivals=None, error=0.05):
    tally = Tally(order or list(range(len(ballots))), stop, error)
    for place in arrivals or range(len(ballots)):
        tally.cast(place, ballots[place])
    assert tally.done
    return tally


def winning(ballots, tally):
    return None if tally.winner is None else ballots[tally.winner].answer


@pytest.mark.parametrize(
    ("answers", "winner", "entropy"),
    [
        (["3", "0.5", r"\frac12", "3.0", "1/2"], "0.5", -0.4 * math.log2(0.4) - 0.6 * math.log2(0.6)),
        (["2", "1", "1", "2"], "2", 1),
        ([None, None, "4"], "4", 0),
        ([None, None], None, None),
    ],
)
def test_the_mode_wins_and_the_earliest_breaks_a_tie(answers, winner, entropy):
    ballots = [Ballot(answer) for answer in answers]
    tally = count(ballots)
    assert winning(ballots, tally) == winner
    assert tally.entropy == pytest.approx(entropy)


def test_decided_picks_what_all_picks():
    rng, saved = random.Random(0), 0
    for case in range(3000):
        n = rng.randint(1, 11)
        # Equality need not be transitive: 5 equals both "5 m" and "5 cm".
        answers = rng.choice(
            [["1", "1", "2", None], ["1", "2", "3"], ["5", r"5\text{ m}", r"5\text{ cm}", "6"]]
        )
        weights = rng.choice([[1.0], [0.0, 0.5, 1.0], [0.1, 0.2, 0.3, 1.0], [rng.random() for _ in range(n)]])
        ballots = [Ballot(rng.choice(answers), rng.choice(weights)) for _ in range(n)]
        order, arrivals = (rng.sample(range(n), n) for _ in range(2))
        full, early = count(ballots, order), count(ballots, order, "decided", arrivals)
        assert early.winner == full.winner, case
        assert len(early.counted) == len(count(ballots, order, "decided", order).counted)
        saved += n - len(early.counted)
        if "5" not in answers:
            voters = [b.answer for b in ballots if b.answer]
            totals = {a: sum(Fraction(b.weight) for b in ballots if b.answer == a) for a in voters}
            assert winning(ballots, full) == max(totals, key=totals.get, default=None)
    assert saved > 1000


@pytest.mark.parametrize("stop", ["decided", "confident"])
def test_every_ballot_said_to_be_needed_is_counted(stop):
    rng = random.Random(1)
    for _ in range(300):
        n = rng.randint(1, 30)
        tally, asked = Tally(rng.sample(range(n), n), stop), 0
        while not tally.done:
            asked = max(asked, tally.needed)
            tally.cast(tally.order[len(tally.counted)], Ballot(rng.choice(["1", "1", "1", "2", None])))
        assert asked == len(tally.counted)


def test_a_unanimous_vote_needs_just_over_half():
    same = [Ballot("7")] * 44
    assert len(count(same, list(range(43, -1, -1)), "decided").counted) == 23  # a rival would win a tie
    assert len(count(same, list(range(44)), "decided").counted) == 22
    assert len(count(same * 7, stop="confident").counted) == 7


@pytest.mark.parametrize("votes", [(21, 20), (14, 13, 13), (20, 20), (30, 6, 4)])
def test_confident_errs_no_more_than_it_says(votes):
    rng, ballots = random.Random(2), [Ballot(str(a)) for a, n in enumerate(votes) for _ in range(n)]
    orders = [rng.sample(range(len(ballots)), len(ballots)) for _ in range(300)]
    errors = [winning(ballots, count(ballots, order, "confident", error=0.2)) != "0" for order in orders]
    assert sum(errors) / len(errors) <= 0.2
