"""The two ways to gather votes: forks of one trace, or independent samples."""

import random
from collections.abc import Callable, Generator
from dataclasses import replace
from statistics import fmean

from shear_lmeval.engine import Job, Request, Sampling
from shear_lmeval.generation.question import Instead, Procedure, Question
from shear_lmeval.grading import extract_answer, math_equal
from shear_lmeval.response import Record, Vote
from shear_lmeval.settings import Settings
from shear_lmeval.voting.cuts import PARAGRAPH, marker_pattern, spread, subthought_ends
from shear_lmeval.voting.prefixes import token_cuts, tokenised_again
from shear_lmeval.voting.tally import Ballot, Tally

SPARE = 16  # without them, a close vote would run its last completions one after another
IN_FLIGHT = 128  # completions of one problem that wait or run at once; each holds a copy of its token ids


class Poll:
    """One problem's completions and their ballots, by place."""

    def __init__(self, question: Question, settings: Settings, order: list[int]) -> None:
        self._question, self._settings = question, settings
        self.tally = Tally(order, settings.vote_stop, settings.vote_error)
        self.ballots: dict[int, Ballot] = {}
        self.records: dict[int, Record] = {}
        self.tokens: dict[int, int] = {}

    def gather(
        self, completion: Callable[[int], Request | Record | None]
    ) -> Generator[list[Request], Job, None]:
        """Asks for the completions that the tally is sure to count, and offers the next few as spare."""
        tally, made, out = self.tally, 0, dict[Request, int]()  # by position in the tally's order
        while True:
            requests = []
            while (
                not tally.done and made < min(tally.needed + SPARE, len(tally.order)) and len(out) < IN_FLIGHT
            ):
                if isinstance(outcome := completion(tally.order[made]), Request):
                    out[outcome], outcome.spare = made, True
                    requests.append(outcome)
                else:
                    self.cast(tally.order[made], outcome)
                made += 1
            if tally.done:
                return
            needed = [
                request for request, position in out.items() if request.spare and position < tally.needed
            ]
            for request in needed:
                request.spare = False
            job = yield needed + [request for request in requests if request.spare]
            place = tally.order[out.pop(job.request)]
            self.tokens[place] = job.generated
            self.cast(place, self._question.record(job))

    def cast(self, place: int, record: Record | None) -> None:
        ballot = self.ballots[place] = self.ballot(record)
        # Only a ballot that is the first counted with its answer can be returned.
        before = self.tally.order[: self.tally.order.index(place)]
        if record and all(self.ballots[p].answer != ballot.answer for p in before if p in self.ballots):
            self.records[place] = record
        self.tally.cast(place, ballot)

    def ballot(self, record: Record | None) -> Ballot:
        if record is None:
            return Ballot(None)
        question = self._question
        answer = extract_answer(
            record.text, prompt=question.text, cut_off=record.cut_off, think_end=question.codec.think_end
        )
        if self._settings.vote_weight == "count":
            return Ballot(answer)
        return Ballot(answer, fmean([step["c"] for step in record.steps[-self._settings.k :]] or [0]))

    def result(self, first: Record, trace_tokens: int, cuts: list[int]) -> Record:
        """`first` stands if it agrees with the winner, or if nobody voted."""
        winner, chosen = self.tally.winner, first
        if winner is not None and not math_equal(self.ballot(first).answer, str(self.ballots[winner].answer)):
            chosen = self.records[winner]
        counted = dict(zip(self.tally.order, self.tally.counted, strict=False))
        ballots = [counted.get(place) for place in range(len(self.tally.order))]
        answers = [ballot.answer if ballot else None for ballot in ballots]
        weights = [ballot.weight if ballot else None for ballot in ballots]
        entropy = self.tally.entropy if self._settings.vote_stop == "all" else None
        tokens = [self.tokens.get(place, 0) if ballot else 0 for place, ballot in enumerate(ballots)]
        vote = Vote(first, trace_tokens + sum(tokens), cuts, answers, weights, tokens, entropy)
        return replace(chosen, vote=vote)


def vote(question: Question, settings: Settings) -> Procedure:
    job = yield [question.request(keep=True)]
    trace = question.record(job)
    pattern = marker_pattern(settings.markers) if settings.split == "markers" else PARAGRAPH
    ends = subthought_ends(trace.text, pattern, question.codec.markers)
    cuts, response = spread(ends, settings.max_forks), job.response
    sampled = settings.completions == "sampled"
    lengths = token_cuts(question.codec, response, cuts) if sampled else []

    def prefix(place: int) -> list[int]:
        return (
            response[: lengths[place]]
            if sampled
            else tokenised_again(question, response, trace.text[: cuts[place]])
        )

    def repeats_trace(place: int) -> bool:
        if sampled or trace.cut_off or question.sampling.temperature:
            return False
        given = prefix(place)
        return given == response[: len(given)]

    free = {place for place in range(len(cuts)) if len(ends) == 1 or repeats_trace(place)}

    def completion(place: int) -> Request | Record | None:
        if place in free:
            return trace
        sampling = _sampling(settings) if sampled else Sampling()
        request = question.request(
            prefix(place), sampling=sampling, seed=question.stream(cuts[place]), parent=job
        )
        return request if request.max_tokens > 0 else None

    # Cheapest first: late forks are short. The sequential test needs a random order instead.
    order = sorted(range(len(cuts)), key=lambda place: (place not in free, -place))
    if settings.vote_stop == "confident":
        random.Random(question.stream("order")).shuffle(order)
    poll = Poll(question, settings, order)
    yield from poll.gather(completion)
    return poll.result(trace, trace.tokens, cuts if len(ends) > 1 else [])


def consistency(question: Question, settings: Settings) -> Procedure:
    def completion(place: int) -> Request:
        sampling = question.sampling if question.sampling.temperature else _sampling(settings)
        return question.request(sampling=sampling, seed=question.stream("sample", place))

    if settings.samples:
        poll = Poll(question, settings, list(range(settings.samples)))
        yield from poll.gather(completion)
        return poll.result(poll.records[0], 0, [])

    matched = (yield from vote(question, settings)).vote
    assert matched
    records = yield from _spend(question, completion, matched.total_tokens, matched.first.tokens)
    every = settings.model_copy(update={"vote_stop": "all"})  # they are all paid for
    poll = Poll(question, every, list(range(len(records))))
    for place, record in enumerate(records):
        poll.tokens[place] = record.tokens
        poll.cast(place, record)
    return poll.result(records[0], 0, [])


def _spend(
    question: Question, completion: Callable[[int], Request], budget: int, usual: int
) -> Generator[list[Request], Job, list[Record]]:
    """Samples 0, 1, 2 and so on, up to the one that brings their tokens to `budget`."""
    records: list[Record] = []
    arrived: dict[int, Record] = {}
    places: dict[Request, int] = {}
    while (left := budget - sum(record.tokens for record in records)) > 0:
        started = len(records) + len(arrived) + len(places)
        length = fmean([usual, *(record.tokens for record in records)])
        wanted = len(records) + min(max(1, int(left / length)), IN_FLIGHT)
        requests = [completion(place) for place in range(started, wanted)]
        places |= {request: place for place, request in enumerate(requests, started)}
        job = yield requests if started else Instead(requests)  # of the vote's trace and spare forks
        arrived[places.pop(job.request)] = question.record(job)
        while left > 0 and len(records) in arrived:
            records.append(arrived.pop(len(records)))
            left -= records[-1].tokens
    return records


def _sampling(settings: Settings) -> Sampling:
    return Sampling(settings.vote_temperature, settings.vote_top_p)
