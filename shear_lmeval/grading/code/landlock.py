"""Build a Landlock ruleset, which the worker then puts on itself."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

CREATE_RULESET, ADD_RULE = 444, 445  # the same on every architecture
PATH_BENEATH = 1

WRITE_FILE, READ_FILE, READ_DIR, REMOVE_FILE, MAKE_FILE = (1 << bit for bit in (1, 2, 3, 5, 8))
# All the rights of Landlock's first version. The seccomp filter covers those that came later.
HANDLED = (1 << 13) - 1


def ruleset(readable: Iterable[Path], writable: Iterable[Path]) -> int:
    """A descriptor for rules that grant these paths and nothing else. The caller closes it."""
    descriptor = _call(CREATE_RULESET, struct.pack("Q", HANDLED), ctypes.c_size_t(8), 0)
    try:
        for path in readable:
            _grant(descriptor, path, READ_FILE | READ_DIR)
        for path in writable:
            _grant(descriptor, path, READ_FILE | READ_DIR | WRITE_FILE | MAKE_FILE | REMOVE_FILE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _grant(descriptor: int, path: Path, rights: int) -> None:
    if not path.is_dir():
        rights &= READ_FILE | WRITE_FILE
    target = os.open(path, os.O_PATH)
    try:
        _call(ADD_RULE, descriptor, PATH_BENEATH, struct.pack("=Qi", rights, target), 0)
    finally:
        os.close(target)


def _call(number: int, *arguments: object) -> int:
    result = ctypes.CDLL(None, use_errno=True).syscall(number, *arguments)
    if result < 0:
        raise OSError(f"no Landlock ({os.strerror(ctypes.get_errno())})")
    return result
