"""The `shear` model's own arguments, and a request's generation settings."""

from itertools import combinations
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from shear_lmeval.editing.control import Control
from shear_lmeval.engine import Sampling
from shear_lmeval.pieces.registry import CONTROL, PIECES, VOTES, Kind, Piece
from shear_lmeval.voting.cuts import MARKERS

PAPER_STRENGTH = 0.228
FORKING = ("split", "markers", "completions", "max_forks")
ENGINE_SETTINGS = ("draft", "graphs", "kv_tokens")  # of our own engine. They change only the speed
NO_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}


def _listed(value: Any) -> Any:
    """Commas do not survive `--model_args`, so a list may be written with bars."""
    return value.split("|") if isinstance(value, str) else value


class _Strict(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The harness's two parsers differ on `none`: one gives None, and the other the word."""
        return {name: value for name, value in values.items() if value not in (None, "none")}


class Settings(_Strict):
    method: str = "shear"
    artifact: str | None = None
    strength: float | None = Field(None, ge=0)  # None leaves alpha as printed; shear_scaled has a default
    direction_seed: int = Field(0, ge=0)
    beta: float = Field(Control.beta, ge=0)
    lam: float = Field(Control.lam, ge=0)
    k: int = Field(Control.k, ge=1, le=1000)
    sigma0: float = Field(Control.sigma0, gt=0)
    gamma: float = Field(Control.gamma, ge=0)

    split: Literal["markers", "paragraph"] = "markers"
    markers: Annotated[list[Annotated[str, Field(pattern=r"\S")]], BeforeValidator(_listed)] = Field(
        list(MARKERS), min_length=1
    )
    completions: Literal["sampled", "greedy"] = "sampled"
    max_forks: int | None = Field(None, ge=1)
    samples: int | None = Field(None, ge=1)  # for consistency; None matches the vote's tokens
    vote_stop: Literal["decided", "all", "confident"] = "decided"
    vote_error: float = Field(0.05, gt=0, lt=1)
    vote_weight: Literal["count", "probe"] = "count"
    vote_temperature: float = Field(1.0, gt=0)
    vote_top_p: float = Field(0.95, gt=0, le=1)

    engine: Literal["hf", "vllm"] = "hf"
    resume: bool = True
    draft: bool = True
    graphs: bool = False
    kv_tokens: int | None = Field(None, ge=1)

    @pydantic.model_validator(mode="after")
    def _check_method(self) -> Self:
        parts = [] if self.method == "vanilla" else self.method.split("+")
        if set(parts) - {*PIECES, *VOTES} or sum(part in VOTES for part in parts) > 1:
            raise ValueError(
                f"method={self.method}: choose vanilla, or join with + any of {', '.join(PIECES)} "
                f"and one of {', '.join(VOTES)}"
            )
        for a, b in combinations((PIECES[part] for part in parts if part in PIECES), 2):
            if a.roles & b.roles:
                raise ValueError(f"method={self.method}: {a.name} and {b.name} cannot be joined")
        if self.strength is not None and self.edit == "shear":
            raise ValueError(
                "method=shear is the paper's formula, which has no strength: use method=shear_scaled"
            )
        if idle := sorted(self.model_fields_set - self.resolved().keys() - {"artifact"}):
            raise ValueError(f"{idle[0]} has no effect with method={self.method} and these settings")
        if "shear_scaled" in parts and self.strength is None:
            self.strength = PAPER_STRENGTH
        if "shear_token" in parts:
            self._fit_token_signal()
        return self

    def _fit_token_signal(self) -> None:
        """A token's confidence exists only once the model has chosen it, one pass at a time."""
        for name, value in {"draft": True, "completions": "greedy", "vote_weight": "probe"}.items():
            if name in self.model_fields_set and getattr(self, name) == value:
                raise ValueError(f"shear_token cannot run with {name}={str(value).lower()}")
        self.draft = False

    def pieces(self, kind: Kind) -> list[Piece]:
        parts = self.method.split("+")
        return [piece for piece in PIECES.values() if piece.name in parts and piece.kind == kind]

    @property
    def edit(self) -> str | None:
        return "+".join(piece.name for piece in self.pieces("edit")) or None

    @property
    def vote(self) -> str | None:
        return next((part for part in self.method.split("+") if part in VOTES), None)

    @property
    def needs_artifact(self) -> bool:
        return bool(self.edit or self.vote_weight == "probe")

    @property
    def control(self) -> Control:
        return Control(**self.model_dump(include=set(CONTROL)))

    def resolved(self) -> dict[str, Any]:
        """Every setting that this method reads, defaults included."""
        names = ["method", "engine", "resume", *ENGINE_SETTINGS * (self.engine == "hf")]
        edits = self.pieces("edit")
        names += {name for p in edits for name in p.reads}.difference(*(p.ignores for p in edits))
        if self.vote:
            names += ["vote_stop", "vote_weight", "vote_temperature", "vote_top_p"]
            names += ["vote_error"] * (self.vote_stop == "confident") + ["k"] * (self.vote_weight == "probe")
            names += ["samples"] * (self.vote == "consistency")
            if self.vote == "vote" or not self.samples:
                names += [name for name in FORKING if name != "markers" or self.split == "markers"]
        return self.model_dump(include=set(names))


class Decoding(_Strict):
    """A request's settings, as the harness normalises them."""

    until: list[str] = []
    max_gen_toks: int = Field(ge=1)
    do_sample: bool = False
    temperature: float = Field(0, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unimplemented(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            if name not in cls.model_fields and value not in (None, NO_EFFECT.get(name)):
                raise ValueError(f"the generation setting {name}={value} is not implemented")
        return {name: value for name, value in values.items() if name in cls.model_fields}

    @pydantic.model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.do_sample and not self.temperature:
            raise ValueError("do_sample=true needs a temperature above 0")
        return self

    @property
    def sampling(self) -> Sampling:
        if not self.do_sample:
            return Sampling()
        return Sampling(self.temperature, self.top_p, max(self.top_k, 0), self.min_p)
