"""Starts the replicas: one in this process, or several on a Ray cluster."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from shear_lmeval.errors import ShearError
from shear_lmeval.vllm_engine.messages import Mail


class Link:
    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self.clear()

    def clear(self) -> None:
        self.mail = Mail()  # for the next exchange
        self.exchange: Future[Any] | None = None  # the one under way
        self.load = 0  # jobs that have not been handed back

    def call(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(getattr(self._replica, method)(*args))
        return future


class RayLink(Link):
    def call(self, method: str, *args: Any) -> Future[Any]:
        return getattr(self._replica, method).remote(*args).future()


def connect(arguments: dict[str, Any], layers: Sequence[int]) -> list[Link]:
    from shear_lmeval.vllm_engine.replica import Replica

    arguments = dict(arguments)
    if (count := arguments.pop("data_parallel_size", 1)) == 1:
        return [Link(Replica(arguments, layers))]

    import ray

    try:  # never a cluster of our own: Ray listens on every interface, and that is the user's to decide
        ray.init("auto", ignore_reinit_error=True)
    except ConnectionError:
        raise ShearError("data_parallel_size needs a running Ray cluster: `ray start --head`") from None
    there = int(ray.cluster_resources().get("GPU", 0))
    each = arguments.get("tensor_parallel_size", 1) if there else 0
    if count * each > there:
        raise ShearError(f"data_parallel_size={count} needs {count * each} GPUs, and Ray has {there}")
    actor = ray.remote(num_gpus=each)(Replica)
    return [RayLink(actor.remote(arguments, layers)) for _ in range(count)]
