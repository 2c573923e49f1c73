"""What the engine, a replica and its workers tell each other. A job is known by its key."""

from dataclasses import dataclass, field

from shear_lmeval.engine import Request


@dataclass
class Start:
    """A new job, one that goes on without its ban, or a finished one to feed again for its forks."""

    key: int
    request: Request  # without its callbacks and parent, which stay with the engine
    generated: list[int]
    confidences: list[float]  # of the generated tokens
    inherited: list[float]  # and of the given ones
    banned: tuple[int, ...]
    parent: int | None  # a job whose notes cover whatever the prefix cache may skip
    salt: str | None  # only requests with the same salt share KV blocks

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.request.given, *self.generated]

    @property
    def name(self) -> str:
        """Its id in vLLM. New for each start, or an aborted request's late tokens could pass for its own."""
        return f"{self.key}-{len(self.generated)}"


def key_of(name: str) -> int:
    return int(name.partition("-")[0])


@dataclass
class Mail:
    starts: list[Start] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)  # each job's final length: vLLM may have gone on
    drops: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.starts or self.ends or self.drops)


@dataclass(slots=True)
class News:
    key: int
    tokens: list[int]
    best: list[float]  # the highest log-probability at each place, if asked for
    given: list[float]  # when scoring
    last: bool
