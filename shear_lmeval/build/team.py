"""The processes of one `accelerate launch`, or one process alone. They may or may not share a disk."""

import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import Accelerator

from shear_lmeval.errors import ShearError

T = TypeVar("T")
PATIENCE = timedelta(days=30)  # one process may wait hours for another. One that dies is noticed at once


class Team:
    """Every process must make the same calls in the same order, `send` and `receive` aside."""

    def __init__(self) -> None:
        state = Accelerator()
        self.rank, self.size, self.device = state.process_index, state.num_processes, str(state.device)
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None
        self.name = self.first(lambda: uuid.uuid4().hex)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's result, once all have one. A ShearError in any is raised in all."""
        if self.size == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except ShearError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, self._group)
        for outcome in outcomes:
            if isinstance(outcome, ShearError):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], T], rank: int = 0) -> T:
        """The work is done by one process, and all get its result."""
        results: list[Any] = self.each(lambda: work() if self.rank == rank else None)
        return results[rank]

    def in_turn(self, work: Callable[[], None]) -> None:
        """So that each process sees what those before it wrote, if they share its disk."""
        for rank in range(self.size):
            self.first(work, rank)

    def send(self, value: Any) -> None:
        """To the first process."""
        dist.send_object_list([value], 0, self._group)

    def receive(self, rank: int) -> Any:
        values = [None]
        dist.recv_object_list(values, rank, self._group)
        return values[0]
