"""What the `shear` model returns for one sample."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

Finish = Literal["eos", "stop", "length", "context"]


@dataclass
class Vote:
    """How a sample was chosen. The lists are in the order of the cuts, or of the independent samples."""

    first: "Record"  # the trace, or the first independent sample
    total_tokens: int  # of the trace and of every completion that was counted
    cuts: list[int]  # where each completion leaves the trace's text
    answers: list[str | None]  # None where a completion had no answer, or was not needed
    weights: list[float | None]  # None where it was not needed
    tokens: list[int]  # generated for each; 0 where it was free or not needed
    entropy: float | None  # in bits, when every completion ran


@dataclass
class Record:
    """How a sample was made. Logged beside it."""

    text: str  # the whole response, thinking included
    tokens: int  # generated for this sample
    finish: Finish  # end token, stop string, token budget, or a budget shrunk to fit the context
    steps: list[dict[str, Any]] = field(default_factory=list)
    vote: Vote | None = None

    @property
    def cut_off(self) -> bool:
        return self.finish in ("length", "context")


class Response(str):
    """A string that carries its `Record`, since the harness has no other channel for one."""

    record: Record

    @classmethod
    def of(cls, text: str, record: Record) -> Self:
        response = cls(text)
        response.record = record
        return response
