"""The pieces that `method=` joins with `+`. Importing this package registers ours."""

from shear_lmeval.pieces import ablations, baselines  # noqa: F401
from shear_lmeval.pieces.baselines import instruct
from shear_lmeval.pieces.registry import Edit, edit, rewrite

__all__ = ["Edit", "edit", "instruct", "rewrite"]
