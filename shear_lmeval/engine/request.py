"""What goes into the engine, and the state that it keeps for each request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0


@dataclass(frozen=True, eq=False)
class Ban:
    """Tokens that may not be generated, until a check like `Request.stop` first holds."""

    tokens: tuple[int, ...]
    until: Callable[[list[int]], bool]


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_tokens: int = 0  # 0 scores `given` instead of generating
    given: Sequence[int] = ()  # the start of the response, treated as if it had been generated
    sampling: Sampling = Sampling()
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    stop: Callable[[list[int]], bool] | None = None  # sees prompt and response after each new token
    ban: Ban | None = None
    confidences: bool = False  # whether to fill `Job.confidences`
    parent: "Job | None" = None  # a finished, kept job that `prompt + given` begins like
    keep: bool = False  # hold the KV cache for forks until `Engine.release`
    spare: bool = False  # may turn out not to be needed, so worth starting only in an idle row


@dataclass(eq=False)
class Job:
    request: Request
    tokens: list[int]  # prompt, given, then generated
    finish: Literal["eos", "stop", "length"] | None = None
    logprob: float = 0.0  # of the given tokens, when scoring
    is_greedy: bool = True  # whether greedy decoding would have written them
    scored: int = 0
    ban: Ban | None = None  # the request's, until it is lifted
    # For each generated token, the model's highest probability at its place, before bans and temperature.
    confidences: list[float] = field(default_factory=list)
    notes: Any = None  # the tap's own
    computed: int = 0  # leading tokens whose keys and values are stored
    blocks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    stream: np.ndarray | None = None  # one random key for each generated token
    spelled: str = ""  # `tokens` as characters, for the drafter's search

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt) - len(self.request.given)

    @property
    def scoring(self) -> bool:
        return self.request.max_tokens == 0

    @property
    def tokens_left(self) -> int:
        """To generate or score, at most."""
        return (
            len(self.request.given) - self.scored
            if self.scoring
            else self.request.max_tokens - self.generated
        )

    @property
    def to_feed(self) -> int:
        """How many leading tokens the model must see. Nothing follows the last token of a fixed text."""
        return len(self.tokens) - bool(self.scoring or self.finish)

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens) - 1 if self.request.max_tokens else len(self.request.prompt) - 1 + self.scored

    def keys(self, count: int) -> list[int]:
        """The random numbers that decide the next `count` tokens."""
        if self.stream is None:
            self.stream = np.random.default_rng(self.request.seed).integers(
                2**63, size=self.request.max_tokens
            )
        start = self.generated
        return self.stream[start : start + count].tolist()


@dataclass(slots=True)
class Span:
    """One job's consecutive tokens in one forward pass."""

    job: Job
    start: int
    tokens: list[int]  # drafted tokens come last
    end: int = field(init=False)
    logits: int = field(init=False)  # how many of its last positions need them

    def __post_init__(self) -> None:
        self.end = end = self.start + len(self.tokens)
        self.logits = max(0, end - max(self.start, self.job.first_logit))


class Tap(Protocol):
    """Reads or changes the input of some layers, as a causal function of a job's tokens.

    A position may be fed again, after a rejected draft or an eviction; the later pass replaces the earlier.
    """

    @property
    def layers(self) -> Sequence[int]: ...

    def prepare(self, spans: list[Span]) -> None:
        """Before a pass, whose tokens are the spans' laid end to end."""

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        """During the pass. `hidden` is [tokens, width], and may end in rows of padding."""

    def collect(self) -> None:
        """After the pass."""

    def finish(self, job: Job) -> None:
        """Once the job's tokens are final."""
