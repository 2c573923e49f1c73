"""What a solution may see, and how to start the worker so that it sees nothing else."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from shear_lmeval.grading.code import landlock, seccomp

WORKER = Path(__file__).with_name("worker.py")
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()  # not a virtual environment's link
PYTHON_LIBRARIES = Path(sys.base_prefix, "lib").resolve()
SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
DEVICES = (Path("/dev/null"), Path("/dev/urandom"))


@cache
def package_folders() -> list[Path]:
    """Solutions import numpy and the like, as they can under the official runner."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return [Path(folder).resolve() for folder in sys.path if folder in folders]


@cache
def readable_paths() -> list[Path]:
    """The interpreter and its libraries. Never its whole prefix, which may be the home folder."""
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    paths = [*map(Path, SYSTEM_LIBRARIES), PYTHON, PYTHON_LIBRARIES, standard, *package_folders()]
    return [path for path in dict.fromkeys(paths) if path.exists()]


@dataclass(frozen=True)
class Sandbox:
    """The mechanisms that hide the file system. Either is enough, and brings the seccomp filter with it."""

    bubblewrap: bool
    landlock: bool

    def __str__(self) -> str:
        names = [
            name for name, used in (("bubblewrap", self.bubblewrap), ("Landlock", self.landlock)) if used
        ]
        return " and ".join(names) or "no sandbox"

    def start(
        self, folder: Path, settings: dict[str, Any], stdin: IO[bytes], descriptors: list[int]
    ) -> subprocess.Popen[bytes]:
        """Start a worker that may write in `folder / "scratch"`. Its stdout also gets start-up errors."""
        scratch = folder / "scratch"
        scratch.mkdir()
        settings = settings | {"packages": [str(path) for path in package_folders()]}
        descriptors = list(descriptors)
        command = [str(PYTHON), "-S", "-P", "-B", "-X", "utf8", str(WORKER)]
        with ExitStack() as stack:
            if self.bubblewrap or self.landlock:
                settings["seccomp"] = seccomp.program().hex()
            if self.landlock:
                settings["landlock"] = landlock.ruleset(readable_paths(), [scratch, *DEVICES])
                stack.callback(os.close, settings["landlock"])
                descriptors.append(settings["landlock"])
            if self.bubblewrap:
                info = stack.enter_context((folder / "info").open("wb")).fileno()
                descriptors.append(info)
                command = [*_bubblewrap(scratch, info), *command[:-1], "/worker.py"]
            return subprocess.Popen(
                [*command, json.dumps(settings)],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                cwd=scratch,
                env={"PYTHONHASHSEED": "0", "LD_LIBRARY_PATH": str(PYTHON_LIBRARIES)},  # the worker clears it
                start_new_session=True,
            )

    def worker_pid(self, folder: Path, started: subprocess.Popen[bytes]) -> int:
        """Known once the worker has answered."""
        return json.loads((folder / "info").read_text())["child-pid"] if self.bubblewrap else started.pid


def _bubblewrap(scratch: Path, info: int) -> list[str]:
    program = shutil.which("bwrap")
    if not program:
        raise OSError("bwrap is not installed")
    command = [program, "--unshare-all", "--die-with-parent", "--as-pid-1", "--info-fd", str(info)]
    for path in readable_paths():
        command += ["--ro-bind", str(path), str(path)]
    for path in DEVICES:
        command += ["--dev-bind", str(path), str(path)]
    command += ["--ro-bind", str(WORKER), "/worker.py", "--bind", str(scratch), "/scratch"]
    return [*command, "--remount-ro", "/", "--chdir", "/scratch"]
