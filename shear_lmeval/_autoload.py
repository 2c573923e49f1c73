"""Makes lm-eval find our model and tasks with no flag.

lm-eval 0.4.13 reads no entry points, so `shear_lmeval.pth` imports this module at every interpreter
start. It imports only `sys`, and does nothing until one of the two watched modules loads.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_HOOKS = {"lm_eval.models": "register_model", "lm_eval.tasks.manager": "register_tasks"}


class _Finder:
    def find_spec(self, name: str, path: "list[str] | None", target: object = None) -> "ModuleSpec | None":
        if name not in _HOOKS:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: "ModuleType") -> None:
            execute(module)
            from shear_lmeval.harness import registration

            getattr(registration, _HOOKS[name])(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
