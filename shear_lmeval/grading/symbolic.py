"""Ask math-verify, in a process of its own, since nothing else can stop sympy on every OS and thread.

The worker is a plain subprocess: a fork would copy a process that holds torch's threads, and
multiprocessing's spawn would run the caller's script again.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from typing import Any

from ..errors import ShearError
from .limits import Runaway


class _Worker:
    """Started on first use, and again after it has ended itself over a runaway."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            start_new_session=True,  # Ctrl-C is for the caller
        )
        if (status := self.receive()) != "ready":
            self.stop()
            raise ShearError(f"The grader could not start math-verify: {status or 'its process ended'}")

    def stop(self) -> None:
        if self.process is not None:
            with self.process:
                self.process.kill()
            self.process = None

    def receive(self) -> Any:
        assert self.process and self.process.stdout
        return json.loads(self.process.stdout.readline() or "null")

    def ask(self, *request: str | float) -> Any:
        with self.lock:
            reply = None
            try:
                if self.process is None or self.process.poll() is not None:
                    self.stop()
                    self.start()
                assert self.process and self.process.stdin
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                reply = self.receive()
            finally:
                if reply is None:  # it ended, or we were interrupted and would read its reply next time
                    self.stop()
            return reply

    def disown(self) -> None:
        """In a forked child: let go of the parent's worker, which would wait for our copy of its pipe."""
        if self.process and self.process.stdin:
            self.process.stdin.close()
        self.lock, self.process = threading.Lock(), None


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.disown)


def verify(prediction: str, gold: str, seconds: float) -> tuple[bool, float]:
    """math-verify's verdict on two normalised formulas, and how many of the `seconds` are left."""
    reply = _worker.ask(prediction, gold, seconds) if seconds > 0 else None
    if not isinstance(reply, list):
        raise Runaway(reply or "out of time")
    return reply[0], seconds - reply[1]
