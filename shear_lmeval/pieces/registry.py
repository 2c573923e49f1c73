"""What a piece is, and which pieces there are."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import Tensor

from shear_lmeval.editing.control import Control
from shear_lmeval.errors import ShearError

Kind = Literal["edit", "rewrite"]
Function = TypeVar("Function", bound=Callable[..., Any])
CONTROL = ("beta", "lam", "k", "sigma0", "gamma")
VOTES = ("vote", "consistency")


@dataclass(frozen=True)
class Edit:
    """What is added at each step. It starts as the paper's, and each edit piece changes a part."""

    direction: Tensor
    control: Control
    taus: tuple[float, float]
    size: float | None  # the mean |alpha| / |h| in training, which `strength` scales from
    signal: Literal["probe", "token"] = "probe"


@dataclass(frozen=True)
class Piece:
    name: str
    kind: Kind
    apply: Callable[..., Any]
    roles: frozenset[str]  # no two pieces of a method may share one
    reads: frozenset[str] = frozenset()  # settings
    ignores: frozenset[str] = frozenset()  # settings that it leaves with no effect


PIECES: dict[str, Piece] = {}  # in the order that they apply in


def register(
    kind: Kind, name: str, *roles: str, reads: Sequence[str] = (), ignores: Sequence[str] = ()
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        taken = name in PIECES and PIECES[name].apply.__module__ != function.__module__
        if taken or name in ("vanilla", *VOTES) or not re.fullmatch(r"[a-z]\w*", name):
            raise ShearError(f"a piece needs a new name of letters, digits and _, and {name!r} is not one")
        PIECES[name] = Piece(name, kind, function, *map(frozenset, ({name, *roles}, reads, ignores)))
        return function

    return add


def edit(
    name: str, *roles: str, reads: Sequence[str] = (), ignores: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Registers a function from an `Edit`, the artifact's `Info` and the `Settings` to a new `Edit`."""
    return register("edit", name, *roles, reads=(*CONTROL, "strength", *reads), ignores=ignores)


def rewrite(name: str, *roles: str) -> Callable[[Function], Function]:
    """Registers a function from a `Question` to the one that the model is really asked."""
    return register("rewrite", name, *roles)
