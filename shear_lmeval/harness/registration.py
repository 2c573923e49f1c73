"""Adds our model and tasks to lm-eval. `_autoload` calls each function once its module has loaded."""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from shear_lmeval.errors import ShearError
from shear_lmeval.paths import shipped


def register_model(_: ModuleType) -> None:
    from lm_eval.api.registry import model_registry

    if "shear" not in model_registry:
        model_registry.register("shear", target="shear_lmeval.harness.model:ShearLM")
    _shorten_errors()


def _shorten_errors() -> None:
    """A `ShearError` that nobody catches prints its one line, without a traceback."""
    previous = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, ShearError):
            print(f"error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = show


def register_tasks(manager: ModuleType) -> None:
    """Later paths win, so precedence is stock, then ours, then the user's."""
    stock_init = manager.TaskManager.__init__

    @functools.wraps(stock_init)
    def init(
        self: Any,
        verbosity: str | None = None,
        include_path: Any = None,
        include_defaults: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if include_defaults:
            theirs = [include_path] if isinstance(include_path, str | os.PathLike) else include_path or []
            include_path = [str(shipped("tasks")), *theirs]
        stock_init(self, verbosity, include_path, include_defaults, *args, **kwargs)

    manager.TaskManager.__init__ = init
