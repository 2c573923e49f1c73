import pytest

from shear_lmeval.grading.code import Sandbox, choose_sandbox
from shear_lmeval.grading.code.selection import fault


@pytest.fixture(scope="session")
def sandbox():
    """The one that a run would use. A machine with none fails these tests."""
    return choose_sandbox()


@pytest.fixture(scope="session", params=[Sandbox(True, False), Sandbox(False, True)], ids=str)
def mechanism(request):
    """Each mechanism on its own."""
    if reason := fault(request.param):
        pytest.skip(reason)
    return request.param
