"""The system calls that a solution may make, as a seccomp filter.

The list is what computing in one process takes. It has no way to start a process, open a socket, send a
signal, change a file's owner or mode, or hold memory outside the address space. A filter also binds root,
which RLIMIT_NPROC does not.
"""

import platform
import struct
from functools import cache

# machine: (column in the tables below, the kernel's AUDIT_ARCH value)
MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# fmt: off
ALLOWED: dict[str, tuple[int, int | None]] = {
    # files
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "pread64": (17, 67),
    "pwrite64": (18, 68), "lseek": (8, 62), "close": (3, 57), "dup": (32, 23), "dup2": (33, None),
    "dup3": (292, 24), "ftruncate": (77, 46), "unlink": (87, None), "unlinkat": (263, 35),
    "stat": (4, None), "lstat": (6, None), "fstat": (5, 80), "newfstatat": (262, 79), "statx": (332, 291),
    "access": (21, None), "faccessat": (269, 48), "readlink": (89, None), "readlinkat": (267, 78),
    "getdents64": (217, 61), "getcwd": (79, 17),
    # memory
    "mmap": (9, 222), "munmap": (11, 215), "mremap": (25, 216), "mprotect": (10, 226), "madvise": (28, 233),
    "brk": (12, 214), "mbind": (237, 235),
    # threads
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "exit": (60, 93), "exit_group": (231, 94),
    # receiving signals
    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132), "restart_syscall": (219, 128), "alarm": (37, None), "setitimer": (38, 103),
    # time
    "clock_gettime": (228, 113), "clock_getres": (229, 114), "clock_nanosleep": (230, 115),
    "nanosleep": (35, 101), "gettimeofday": (96, 169), "times": (100, 153), "select": (23, None),
    "pselect6": (270, 72), "poll": (7, None), "ppoll": (271, 73),
    # facts
    "getpid": (39, 172), "gettid": (186, 178), "getuid": (102, 174), "geteuid": (107, 175),
    "getgid": (104, 176), "getegid": (108, 177), "getrusage": (98, 165), "getrandom": (318, 278),
    "uname": (63, 160), "sysinfo": (99, 179),
}
# fmt: on

ALL_BITS = 0xFFFFFFFF
CLONE_THREAD = 0x10000
O_TRUNC = 0x200
# O_TRUNC only together with write access: before Linux 6.2, Landlock would let a reader empty a file.
OPEN_MODES = (O_TRUNC | 3, (0, 1, 2, O_TRUNC | 1, O_TRUNC | 2))

# name: (numbers, argument, mask, the values that the masked argument may have)
CONDITIONAL: dict[str, tuple[tuple[int, int | None], int, int, tuple[int, ...]]] = {
    "open": ((2, None), 1, *OPEN_MODES),
    "openat": ((257, 56), 2, *OPEN_MODES),
    "clone": ((56, 220), 0, CLONE_THREAD, (CLONE_THREAD,)),
    "fcntl": ((72, 25), 1, ALL_BITS, (0, 1, 2, 3, 4, 1030)),  # duplicate, get and set flags
    "ioctl": ((16, 29), 1, ALL_BITS, (0x5450, 0x5451)),  # close-on-exec
    "prlimit64": ((302, 261), 0, ALL_BITS, (0,)),  # its own limits
}

LOAD, AND, JUMP_IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
NUMBER_AT, ARCH_AT, ARGUMENTS_AT = 0, 4, 16  # offsets in struct seccomp_data


def _instruction(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)


ALLOW = _instruction(RETURN, 0x7FFF0000)
REFUSE = _instruction(RETURN, 0x00050000 | 38)  # ENOSYS, on which libc falls back to older calls


def _when(value: int, body: list[bytes]) -> list[bytes]:
    return [_instruction(JUMP_IF_EQUAL, value, skip_if_false=len(body)), *body]


@cache
def program() -> bytes:
    """The filter for this machine, in classic BPF."""
    if platform.system() != "Linux" or platform.machine() not in MACHINES:
        raise OSError(f"needs Linux on {' or '.join(MACHINES)}")
    column, arch = MACHINES[platform.machine()]
    code = [_instruction(LOAD, ARCH_AT), _instruction(JUMP_IF_EQUAL, arch, skip_if_true=1), REFUSE]
    code.append(_instruction(LOAD, NUMBER_AT))
    for numbers in ALLOWED.values():
        if (number := numbers[column]) is not None:
            code += _when(number, [ALLOW])
    for numbers, argument, mask, values in CONDITIONAL.values():
        if (number := numbers[column]) is not None:
            body = [_instruction(LOAD, ARGUMENTS_AT + 8 * argument), _instruction(AND, mask)]
            for value in values:
                body += _when(value, [ALLOW])
            code += _when(number, [*body, REFUSE])
    return b"".join([*code, REFUSE])
