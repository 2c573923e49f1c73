"""Ask math-verify, in a process of its own, since nothing else can stop sympy on every OS and thread.

The worker is a plain subprocess: a fork would copy a process that holds torch's threads, and
multiprocessing's spawn would run the caller's script again.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from typing import Any

from ..errors import ShearError
from .limits import Runaway


class _Worker:
    """Started on first use, and again when it has ended itself over a runaway."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        self.ready = False

    def restart(self) -> None:
        self.stop()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            start_new_session=True,  # Ctrl-C is for the caller
        )

    def stop(self) -> None:
        process, self.process, self.ready = self.process, None, False
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()

    def ask(self, *request: str | float) -> Any:
        """The worker's reply, or None if it ended before it gave one."""
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                self.restart()
            try:
                reply = self.exchange(json.dumps(request))
            except BaseException:  # the next caller must not get this one's reply
                self.stop()
                raise
            if reply is None:
                self.restart()  # it loads while the caller goes on
            return reply

    def exchange(self, request: str) -> Any:
        assert self.process and self.process.stdin and self.process.stdout
        if not self.ready and (status := self.process.stdout.readline().decode().strip()) != "ready":
            raise ShearError(f"The grader could not start math-verify: {status or 'its process ended'}")
        self.ready = True
        with contextlib.suppress(OSError):
            self.process.stdin.write(request.encode() + b"\n")
            self.process.stdin.flush()
        return json.loads(self.process.stdout.readline() or "null")

    def disown(self) -> None:
        """In a forked child: let go of the parent's worker, which would wait for our copy of its pipe."""
        if self.process and self.process.stdin:
            self.process.stdin.close()
        self.lock, self.process, self.ready = threading.Lock(), None, False


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.disown)


def verify(prediction: str, gold: str, seconds: float) -> tuple[bool, float]:
    """math-verify's verdict on two normalised formulas, and the seconds that it took."""
    reply = _worker.ask(prediction, gold, seconds)
    if not isinstance(reply, list):
        raise Runaway(reply or "out of time")
    return reply[0], reply[1]
