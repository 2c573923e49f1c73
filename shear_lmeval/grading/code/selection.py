"""Find the strongest sandbox that works on this machine."""

import os

from shear_lmeval.errors import ShearError
from shear_lmeval.grading.code.sandbox import Sandbox
from shear_lmeval.grading.code.verdicts import Case, Problem, judge

CANDIDATES = (
    Sandbox(bubblewrap=True, landlock=True),
    Sandbox(bubblewrap=True, landlock=False),
    Sandbox(bubblewrap=False, landlock=True),
)
UNCONFINED = Sandbox(bubblewrap=False, landlock=False)


def fault(sandbox: Sandbox) -> str | None:
    """Why a correct program does not pass in this sandbox, if it does not."""
    verdict = judge("print(int(input()) + 1)", Problem([Case("1\n", "2\n")]), sandbox)
    return None if verdict.passed else verdict.detail or verdict.outcome


def choose_sandbox(setting: object = "on") -> Sandbox:
    """`setting` is the user's `--metadata sandbox=`."""
    if setting not in ("on", "off"):
        raise ShearError(f"sandbox must be on or off, not {setting!r}.")
    if os.name != "posix":
        raise ShearError("Generated code cannot be run on Windows. Use WSL 2 or another Linux.")
    if setting == "off":
        if reason := fault(UNCONFINED):
            raise ShearError(f"Cannot run generated code, even with sandbox=off: {reason}.")
        return UNCONFINED
    faults = []
    for sandbox in CANDIDATES:
        if not (reason := fault(sandbox)):
            return sandbox
        faults.append(f"{sandbox}: {reason}")
    raise ShearError(
        f"No sandbox for generated code works here ({'; '.join(faults[1:])}). Install bubblewrap or use a "
        "Linux with Landlock. To run the code unconfined, with your own rights, pass --metadata sandbox=off."
    )
