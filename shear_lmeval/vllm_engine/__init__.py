"""The engine interface on an unmodified vLLM. Only `replica` and `worker` import vLLM when they load."""

from shear_lmeval.vllm_engine.engine import VllmEngine

__all__ = ["VllmEngine"]
