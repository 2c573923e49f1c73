"""What the `shear` model returns for one sample."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

Finish = Literal["eos", "stop", "length", "context"]


@dataclass
class Record:
    """How a sample was made. Logged beside it."""

    text: str  # the whole response, thinking included
    tokens: int  # generated for this sample
    finish: Finish  # end token, stop string, token budget, or a budget shrunk to fit the context
    steps: list[dict[str, Any]] = field(default_factory=list)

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
