"""Splits the traces among a team's processes, and brings them all to the first one's disk."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from filelock import FileLock

from shear_lmeval.build.team import Team
from shear_lmeval.build.traces import TraceStore
from shear_lmeval.editing.identity import same_weights
from shear_lmeval.errors import ShearError


def fill_store(
    team: Team,
    store: TraceStore,
    prompts: Sequence[Sequence[int]],
    generate: Callable[[list[int]], None],
    refresh: bool,
) -> None:
    """`generate` is given this process's share of the prompts that no process has a trace for."""

    def saved() -> set[int]:
        return {i for i, prompt in enumerate(prompts) if store.has(prompt, confidences=refresh)}

    def lock() -> None:
        """Against other builds. Of the processes that share this folder, the first holds it for all."""
        holder = store.folder / "holder"
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            if not holder.exists() or holder.read_text() != team.name:
                locks.enter_context(FileLock(store.folder / "lock"))
                holder.write_text(team.name)
        except OSError as error:
            raise ShearError(f"cannot save traces in {store.folder}: {error.strerror}") from error

    with ExitStack() as locks:
        team.in_turn(lock)
        missing = sorted(set(range(len(prompts))).difference(*team.each(saved)))
        share = missing[team.rank :: team.size]
        team.each(lambda: generate(share) if share else None)
        source = _common_source(team.each(store.source))
        team.first(lambda: store.save_source(source))
        held = team.each(saved)
        for i, prompt in enumerate(prompts):
            holder = next(rank for rank, theirs in enumerate(held) if i in theirs)
            if holder and team.rank == holder:
                team.send((store.trace(prompt), store.raw_states(prompt)))
            elif holder and team.rank == 0:
                trace, states = team.receive(holder)
                store.write_states(prompt, 0, states)
                store.save(prompt, trace)


def _common_source(sources: list[dict[str, Any] | None]) -> dict[str, Any]:
    first, *others = filter(None, sources)
    for other in others:
        if other["dtype"] != first["dtype"] or not same_weights(
            first["weight_sample"], other["weight_sample"]
        ):
            raise ShearError("the machines have different weights for this model")
    return first
