"""The script that runs inside the sandbox. It imports only the standard library.

It confines itself and replies. Then each byte on the control pipe says that its stdin, a file, has new
contents: first the solution, then one test's input at a time. It replies to each with a line, `ok <JSON>`
or `<outcome> <detail>`. It never gets an expected output, so a forged reply gains nothing.
"""

import ast
import builtins
import ctypes
import io
import json
import numbers
import os
import random
import resource
import signal
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

# The names that LiveCodeBench gives every solution. Order matters: `builtins` takes `pow` back from `math`.
MODULES = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator "
    "io sys json"
)
PREAMBLE = "".join(f"from {name} import *\n" for name in [*MODULES.split(), "builtins", "typing"])
PREAMBLE += "".join(f"import {name}\n" for name in MODULES.split())

PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 22, 38
LANDLOCK_RESTRICT_SELF = 446


def confine(settings: dict[str, Any]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def call(name: str, *arguments: int | bytes) -> None:
        widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
        if getattr(libc, name)(*widened) != 0:
            raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 64, resource.RLIMIT_FSIZE: settings["scratch"]}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = settings["memory"]
        call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))

    os.environ.clear()
    os.putenv("OPENBLAS_NUM_THREADS", "1")  # or importing numpy would start a thread for each core
    if "seccomp" not in settings:
        return
    call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # root could otherwise lift the limits
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if "landlock" in settings:
        call("syscall", LANDLOCK_RESTRICT_SELF, settings["landlock"], 0)
        os.close(settings["landlock"])
    program = bytes.fromhex(settings["seccomp"])
    buffer = ctypes.create_string_buffer(program)
    call("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)), 0, 0)


class Stdin:
    """Text is read as from the official runner's stand-in: lines lack their newline, and `read` and
    `readlines` start from the top. Iteration and `buffer`, which are broken there, act as on a real stream.
    """

    def load(self, data: bytes) -> None:
        self.buffer = io.BytesIO(data)
        self._text = data.decode()
        self._lines: list[str] | None = None  # those still to come, last first

    def read(self, size: int = -1) -> str:
        return self._text

    def readlines(self, hint: int = -1) -> list[str]:
        return self._text.split("\n")

    def readline(self, size: int = -1) -> str:
        if self._lines is None:
            self._lines = self.readlines()[::-1]
        if not self._lines:
            raise StopIteration
        return self._lines.pop()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self.readline()
        if not line and not self._lines:
            raise StopIteration  # what follows the last newline is not a line
        return line + "\n"

    def fileno(self) -> int:
        return 0

    def close(self) -> None:
        """The next test needs it open."""


class Stdout(io.TextIOWrapper):
    def close(self) -> None:
        """The next test needs it open."""


def execute(source: str) -> ModuleType:
    module = sys.modules["solution"] = ModuleType("solution")
    exec(compile(PREAMBLE + source, "<solution>", "exec", dont_inherit=True), vars(module))
    return module


def load_program(code: str) -> Callable[[bytes], None]:
    """Imports run once. The rest becomes a function, with a final `__main__` guard taken off."""
    body = ast.parse(code).body
    if body and isinstance(body[-1], ast.If) and ast.unparse(body[-1].test) == "__name__ == '__main__'":
        body[-1:] = body[-1].body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    function = ast.parse("def _program(): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body += [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    program = execute(ast.unparse(ast.Module([*imports, function], [])))._program

    def run(data: bytes) -> None:
        with suppress(SystemExit):
            program()
        for thread in threading.enumerate():  # often started for the sake of a deep stack, and not joined
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join()

    return run


def load_function(code: str, name: str) -> Callable[[bytes], Any]:
    module = execute(code)
    function = getattr(module.Solution() if "class Solution" in code else module, name)

    def run(data: bytes) -> Any:
        result = function(*(json.loads(line) for line in data.split(b"\n")))
        return as_json(list(result) if isinstance(result, tuple) else result)

    return run


class NotJson(Exception):
    """A result that equals no expected output, since those are all parsed from JSON."""


def as_json(value: Any) -> Any:
    """The JSON value that `value` equals. `json.dumps` alone would make lists of tuples and text of keys."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, numbers.Number) or getattr(value, "shape", None) == ():  # numpy's bool is no Number
        for kind in (int, float):
            with suppress(TypeError, ValueError, OverflowError):
                if kind(value) == value:  # type: ignore[arg-type, call-overload]
                    return kind(value)  # type: ignore[arg-type, call-overload]
    raise NotJson(f"returned a {type(value).__name__}")


def serve(settings: dict[str, Any]) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    # Spare copies, because `open(0)` and `open(1, "w")` close their descriptor when they are done.
    source, sink = os.dup(0), os.dup(null if settings["function"] else 1)
    stdin = Stdin()
    stdout = Stdout(io.BufferedWriter(io.FileIO(sink, "w", closefd=False)), encoding="utf-8", newline="")
    replies = os.fdopen(settings["replies"], "w")
    os.dup2(null, 2)

    def reply(line: str) -> None:
        replies.write(line + "\n")
        replies.flush()

    reply("ok null")
    run: Callable[[bytes], Any] | None = None
    while os.read(settings["control"], 1):
        try:
            os.dup2(source, 0)
            os.dup2(sink, 1)
            os.lseek(0, 0, os.SEEK_SET)
            data = os.pread(0, os.fstat(0).st_size, 0)
            stdin.load(data)
            sys.stdin, sys.stdout = stdin, stdout  # type: ignore[assignment]
            result = None
            if run:
                result = run(data)
            elif settings["function"]:
                run = load_function(data.decode(), settings["function"])
            else:
                run = load_program(data.decode())
            for stream in (sys.stdout, stdout):
                with suppress(AttributeError, ValueError):  # the solution's own, or closed by it
                    stream.flush()
            reply(f"ok {json.dumps(result)}")
        except NotJson as error:
            reply(f"wrong_answer {error}")
        except MemoryError:
            reply("memory_limit ")
        except BaseException as error:
            reply(f"runtime_error {ascii(error)[:200]}")


def main() -> None:
    settings = json.loads(sys.argv.pop())
    sys.path += settings["packages"]
    vars(builtins)["exit"] = vars(builtins)["quit"] = sys.exit
    sys.setrecursionlimit(50_000)
    sys.set_int_max_str_digits(50_000)
    random.seed(0)
    confine(settings)
    exec(PREAMBLE, {})  # a failure to import must show before the first reply, as the sandbox's fault
    serve(settings)


if __name__ == "__main__":
    main()
