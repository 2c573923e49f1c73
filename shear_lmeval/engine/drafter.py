"""Guesses a job's next tokens from its own earlier text. A pass checks them, so they change only speed."""

from shear_lmeval.engine.request import Job

MATCHES = (24, 12, 6, 3, 2)  # lengths of earlier text to look for
LONGEST = 16


class Drafter:
    """Counts how often a guess holds after a match of each length, and drafts while that repays its cost."""

    def __init__(self) -> None:
        lengths = range(MATCHES[0] + LONGEST + 1)
        # By whether the job samples, then by match length. Long matches start out as the better bet.
        self._tried = [[8.0 for _ in lengths] for _ in range(2)]
        self._held = [[8.0 * n / (n + 2) for n in lengths] for _ in range(2)]
        self._pending: dict[Job, tuple[int, list[int]]] = {}

    def propose(self, job: Job, limit: int, break_even: float) -> list[int]:
        """Up to `limit` tokens, each with at least a `break_even` chance of being kept."""
        job.spelled += "".join(map(chr, job.tokens[len(job.spelled) :]))
        text, matched, source = job.spelled, 0, 0
        for length in reversed(MATCHES):
            found = text.rfind(text[-length:], 0, source or len(text) - 1)
            if found < 0:
                break
            matched, source = length, found + length
        if not matched:
            return []
        tried, held = self._counts(job)
        chance, count = 1.0, 0
        while count < min(limit, LONGEST):
            chance *= held[matched + count] / tried[matched + count]
            if chance < break_even:
                break
            count += 1
        period = len(text) - source
        # One guess more than is fed: the token after the last drafted one tests it for free.
        guesses = [job.tokens[source + i % period] for i in range(count + 1)]
        self._pending[job] = (matched, guesses)
        return guesses[:-1]

    def learn(self, job: Job, tokens: list[int]) -> None:
        """`tokens` are what the job really went on with."""
        matched, guesses = self._pending.pop(job, (0, []))
        tried, held = self._counts(job)
        for length, (guess, token) in enumerate(zip(guesses, tokens, strict=False), matched):
            tried[length] += 1
            held[length] += guess == token

    def _counts(self, job: Job) -> tuple[list[float], list[float]]:
        sampled = job.request.sampling.temperature > 0
        return self._tried[sampled], self._held[sampled]
