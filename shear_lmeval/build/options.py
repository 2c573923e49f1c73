"""What a build is asked for. Imports no torch, so that the command line can check it at once."""

import shlex
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import Field


class BuildOptions(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    model: str
    revision: str | None = None
    problems: int = Field(500, ge=1)
    data: Path | None = None
    max_tokens: int = Field(16000, ge=1)
    layer: int | None = Field(None, ge=0)
    theta: float = Field(0.5, gt=0, le=1)
    anchor: Literal["first_token", "delimiter"] = "first_token"
    think_end: str = Field("</think>", min_length=1)
    seed: int = Field(0, ge=0)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    engine: Literal["hf", "vllm"] = "hf"
    engine_args: dict[str, Any] = {}  # vLLM's own
    refresh: bool = Field(False, exclude=True)  # a build from nothing needs none, so `command` leaves it out

    @pydantic.model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine_args and self.engine != "vllm":
            raise ValueError("--engine-args are vLLM's, and need --engine vllm")
        return self

    @pydantic.field_serializer("engine_args")
    def _as_pairs(self, arguments: dict[str, Any]) -> str:
        return ",".join(f"{name}={value}" for name, value in arguments.items())

    @property
    def command(self) -> str:
        given = self.model_dump(exclude_defaults=True, exclude=set() if self.engine_args else {"engine_args"})
        flags = (
            word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", str(value))
        )
        return shlex.join(["shear", "build", *flags])
