"""SHEAR, and the paper's ablations of it."""

import shlex
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shear_lmeval.editing.artifact import Info, TokenFit
from shear_lmeval.editing.control import Fixed
from shear_lmeval.errors import ShearError
from shear_lmeval.pieces.registry import Edit, edit


@edit("shear_scaled", "direction", "control")
@edit("shear", "direction", "control", ignores=["strength"])
def unchanged(paper: Edit, info: Info, settings: Any) -> Edit:
    return paper


@edit("shear_random", "direction", reads=["direction_seed"])
def random_direction(paper: Edit, info: Info, settings: Any) -> Edit:
    draw = np.random.default_rng(settings.direction_seed).standard_normal(len(paper.direction))
    return replace(paper, direction=torch.from_numpy(draw / np.linalg.norm(draw)).float())


@edit("shear_reverse", "direction")
def reversed_direction(paper: Edit, info: Info, settings: Any) -> Edit:
    return replace(paper, direction=-paper.direction)


@edit("shear_mixed", "direction")
def mixed_direction(paper: Edit, info: Info, settings: Any) -> Edit:
    return replace(paper, direction=torch.tensor(_token_fit(info, "shear_mixed").direction))


@edit("shear_fixed", "control", ignores=["lam", "k", "sigma0", "gamma"])
def fixed_alpha(paper: Edit, info: Info, settings: Any) -> Edit:
    return replace(paper, control=Fixed(paper.control.beta), size=info.fixed_edit_size)


@edit("shear_token", "control")
def token_signal(paper: Edit, info: Info, settings: Any) -> Edit:
    fit = _token_fit(info, "shear_token")
    return replace(paper, signal="token", taus=(fit.tau_low, fit.tau_high), size=fit.edit_size)


def _token_fit(info: Info, name: str) -> TokenFit:
    if info.token is None:
        raise ShearError(
            f"{name} needs token confidence, which the artifact lacks. Build it again with: "
            f"shear build --model {shlex.quote(info.model)} --refresh, and the options that it was built with"
        )
    return info.token
