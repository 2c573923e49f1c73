import os
from importlib.util import find_spec

import pytest
from llvmlite.binding import ffi

LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process starts three times as fast
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


@pytest.fixture(scope="package", autouse=True)
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        for name in LOOPBACK.keys() - os.environ.keys():
            patch.setenv(name, LOOPBACK[name])
        # vLLM's CPU build calls `vars` on every module's globals, and one of numba's answers to any name.
        patch.setitem(ffi.lib._fntab, "__dict__", {})
        if find_spec("vllm"):  # it would import everything again to inspect each architecture
            patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call())
        yield
