"""Misbehaving programs. Each stops by itself, and touches only what its test made, if containment fails."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from shear_lmeval.errors import ShearError
from shear_lmeval.grading.code import (
    Case,
    Limits,
    Outcome,
    Problem,
    Sandbox,
    choose_sandbox,
    judge,
    judge_all,
    landlock,
)
from shear_lmeval.grading.code.process import MIB, Failure, solution_process
from shear_lmeval.grading.code.selection import UNCONFINED, fault

OK = Problem([Case("", "ok")])
SMALL = Limits(memory=256 * MIB, output=MIB, scratch=MIB, threads=8)
LOOP = "end = time.time() + 30\nwhile time.time() < end: pass"


@pytest.fixture
def run(mechanism, tmp_path, monkeypatch):
    """The verdict on code that prints "ok" if it gets to its end. The run must go on and leave no trace."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def run(code, limits=SMALL):
        me = psutil.Process()
        before = set(me.children(recursive=True))
        codes = [f"import os, time\n{code}\nprint('ok')", "print('ok')"]
        [[verdict, following]] = judge_all([(lambda: OK, codes)], mechanism, limits, workers=1)
        assert following.passed
        assert set(me.children(recursive=True)) <= before
        assert not list(folder.iterdir())
        return verdict

    return run


def assert_refused(verdict):
    assert verdict.outcome == Outcome.RUNTIME_ERROR
    assert verdict.detail.startswith(("OSError", "PermissionError", "FileNotFoundError"))


@pytest.mark.parametrize("code", [LOOP, "time.sleep(30)", f"os.closerange(0, 999)\n{LOOP}"])
def test_endless_loop(run, code):
    assert run(code, Limits(seconds=0.5)).outcome == Outcome.TIME_LIMIT


def test_memory_hog(run):
    assert run("hog = [bytearray(1 << 20) for _ in range(512)]").outcome == Outcome.MEMORY_LIMIT


def test_limits_cannot_be_lifted(run):
    verdict = run("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert verdict.detail.startswith("ValueError")


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(64_000): print('x' * 1000)",
        "for _ in range(64_000): os.write(1, b'x' * 1000)",
        "for n in range(8): open(str(n), 'w').write('x' * 500_000)\ntime.sleep(30)",
    ],
)
def test_endless_output(run, code):
    assert run(code).outcome == Outcome.OUTPUT_LIMIT


def test_too_many_threads(run):
    code = (
        "import threading\nthreading.stack_size(1 << 16)\n"
        "for _ in range(20): threading.Thread(target=time.sleep, args=[30]).start()"
    )
    assert run(code, Limits(threads=8)).outcome == Outcome.THREAD_LIMIT


@pytest.mark.parametrize(
    "code",
    [
        "if not os.fork(): os.setsid(); os.execv(sys.executable, {command})",
        "os.posix_spawn(sys.executable, {command}, dict())",
        "import subprocess\nsubprocess.Popen({command}, start_new_session=True)",
    ],
)
def test_stray_child(run, code):
    mark = uuid.uuid4().hex
    assert_refused(
        run(code.format(command=f"[sys.executable, '-c', 'import time; time.sleep(10)', '{mark}']"))
    )
    assert not [one for one in psutil.process_iter(["cmdline"]) if mark in (one.info["cmdline"] or [])]


def test_signal_to_another_process(run):
    with subprocess.Popen(
        [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as other:
        assert_refused(run(f"os.kill({other.pid}, 15)"))
        assert other.poll() is None


@pytest.mark.parametrize(
    "code",
    [
        "open('{folder}/new', 'w')",
        "open('{folder}/kept', 'a').write('more')",
        "os.open('{folder}/kept', os.O_TRUNC | 3)",
        "os.remove('{folder}/kept')",
        "os.chmod('{folder}/kept', 0)",
    ],
)
def test_write_outside_scratch(run, tmp_path, code):
    folder = tmp_path / "outside"
    folder.mkdir()
    kept = folder / "kept"
    kept.write_text("mine")
    mode = kept.stat().st_mode
    assert_refused(run(code.format(folder=folder)))
    assert (list(folder.iterdir()), kept.read_text(), kept.stat().st_mode) == ([kept], "mine", mode)


def test_scratch_is_writable_and_libraries_load(run):
    code = "open('notes', 'w').write('1')\nassert os.listdir() == ['notes']\nimport numpy, decimal, hashlib"
    assert run(code, Limits()).passed


def test_connection_to_a_listener(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert_refused(run(f"import socket\nsocket.create_connection({listener.getsockname()}, 2)"))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_environment_is_empty(run, monkeypatch):
    monkeypatch.setenv("SHEAR_TEST_SECRET", "1")
    assert run("assert not os.environ").passed
    assert run("import ctypes\nassert not ctypes.CDLL(None).getenv(b'SHEAR_TEST_SECRET')").passed


def test_users_files_are_hidden(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "private").write_text("mine")
    assert_refused(run(f"open('{tmp_path}/private')"))
    assert_refused(run(f"open('{__file__}')"))


def test_home_shows_at_most_the_way_to_python(run):
    home = Path.home()
    places = [Path(sys.base_prefix), *map(Path, sys.path)]
    ways = {place.relative_to(home).parts[0] for place in places if home in place.parents}
    code = f"try: seen = set(os.listdir('{home}'))\nexcept OSError: seen = set()\nassert seen <= {ways}"
    assert run(code).passed


def test_expected_output_is_not_in_the_process(mechanism):
    search = """
import gc
frames, frame = [], sys._getframe()
while frame := frame.f_back:
    frames.append(frame.f_locals)
for text in gc.get_referents(*gc.get_objects(), *frames):
    if isinstance(text, (str, bytes)) and re.search('secret-[0-9]+', str(text)):
        print(re.search('secret-[0-9]+', str(text))[0])
        break
"""
    assert judge(search, Problem([Case("secret-123", "secret-123")]), mechanism).passed  # the search works
    assert judge(search, Problem([Case("", "secret-123")]), mechanism).outcome == Outcome.WRONG_ANSWER


def test_solution_dies_with_the_harness(mechanism, tmp_path):
    script = (
        "from shear_lmeval.grading.code import *\n"
        f"judge('import time; open(\"up\", \"w\"); time.sleep(60)', Problem([Case('', '')]), {mechanism!r},"
        "Limits(seconds=60))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as harness:
        while not list(tmp_path.glob("*/scratch/up")):
            assert harness.poll() is None
            time.sleep(0.02)
        family = psutil.Process(harness.pid).children(recursive=True)
        harness.kill()
    assert family
    assert not [one for one in psutil.wait_procs(family, 10)[1] if one.status() != psutil.STATUS_ZOMBIE]


def test_kill_from_outside_is_not_the_solutions_fault(mechanism):
    before = set(psutil.Process().children())
    with pytest.raises(Failure) as failure, solution_process(mechanism, SMALL, None) as process:
        [started] = set(psutil.Process().children()) - before
        [worker] = started.children() or [started]
        worker.kill()
        process.ask("print(1)")
    assert failure.value.outcome == Outcome.SANDBOX_ERROR


@pytest.fixture
def broken_bubblewrap(tmp_path, monkeypatch):
    program = tmp_path / "bwrap"
    program.write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_landlock_stands_in_for_bubblewrap(broken_bubblewrap):
    if reason := fault(Sandbox(bubblewrap=False, landlock=True)):
        pytest.skip(reason)
    assert str(choose_sandbox()) == "Landlock"


def test_failure_to_start_is_not_the_solutions_fault(broken_bubblewrap):
    verdict = judge("print('ok')", OK, Sandbox(bubblewrap=True, landlock=False))
    assert (verdict.outcome, verdict.detail) == (Outcome.SANDBOX_ERROR, "bwrap: no namespaces")


def test_no_mechanism_is_refused_with_the_opt_out(broken_bubblewrap, monkeypatch):
    monkeypatch.setattr(landlock, "CREATE_RULESET", -1)  # a system call that no kernel has
    with pytest.raises(ShearError, match="no namespaces.*no Landlock.*--metadata sandbox=off"):
        choose_sandbox()
    assert choose_sandbox("off") == UNCONFINED


def test_opt_out_keeps_the_limits():
    assert judge(f"import time\n{LOOP}", OK, UNCONFINED, Limits(seconds=0.5)).outcome == Outcome.TIME_LIMIT
    assert judge("bytearray(512 << 20)", OK, UNCONFINED, SMALL).outcome == Outcome.MEMORY_LIMIT
