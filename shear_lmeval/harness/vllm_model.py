"""`--model shear` with `engine=vllm`. It tokenises as ever, and leaves the weights to vLLM."""

from functools import cached_property
from typing import Any

from shear_lmeval.engine.architectures import exact_context
from shear_lmeval.errors import ShearError
from shear_lmeval.harness import arguments
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.settings import Settings
from shear_lmeval.vllm_engine import VllmEngine
from shear_lmeval.vllm_engine.arguments import (
    check_arguments,
    check_device,
    known_arguments,
    shaping,
    vllm_version,
)
from shear_lmeval.vllm_engine.outline import outline

# Those of `--model hf`'s arguments that keep their meaning.
SHARED = {
    *("add_bos_token", "batch_size", "chat_template_args", "dtype", "enable_thinking", "max_batch_size"),
    *("max_length", "prefix_token_id", "revision", "think_end_token", "tokenizer", "trust_remote_code"),
    "use_fast_tokenizer",
}


class VllmLM(ShearLM):
    ENGINE = "vllm"

    def __init__(self, pretrained: Any = None, device: str | None = None, **kwargs: Any) -> None:
        known = known_arguments()
        if not isinstance(pretrained, str | None):
            raise ShearError("engine=vllm loads the model itself: give pretrained as a Hub id or a folder")
        check_device(device)
        if "max_model_len" in kwargs:
            length = kwargs.pop("max_model_len")
            if kwargs.setdefault("max_length", length) != length:
                raise ShearError("max_model_len is vLLM's name for max_length: give only one")
        ours = {name: kwargs.pop(name) for name in kwargs.keys() & {*SHARED, *Settings.model_fields}}
        if refused := (kwargs.keys() - known) & {*arguments.HF_ARGUMENTS, *arguments.LOADING_ARGUMENTS}:
            raise ShearError(f"{min(refused)} is an argument of engine=hf, not of engine=vllm")
        check_arguments(kwargs)
        self.vllm_arguments = kwargs
        # With `parallelize`, the harness leaves the model where it is.
        super().__init__(pretrained, **ours, device="cpu", parallelize=True)

    def _create_model(self, pretrained: str, revision: str, dtype: Any, **_: Any) -> None:
        self._model = outline(pretrained, self.config, revision, dtype)

    @property
    def engine(self) -> VllmEngine:  # type: ignore[override]
        return self._vllm  # no setting calls for a new one

    @cached_property
    def _vllm(self) -> VllmEngine:
        # Scoring a full context takes vLLM two more positions.
        context = max(self.max_length, min(self.max_length + 2, exact_context(self.config)))
        return VllmEngine(self.model, self.vllm_arguments, context, self.max_batch_size, self.revision)

    def _make_method(self) -> None:
        super()._make_method()
        if self.method.tap:  # so that one start of vLLM serves all the methods that are known by then
            self.engine.layers.update(self.method.tap.layers)

    def _identity(self) -> list[Any]:
        return [*super()._identity(), shaping(self.vllm_arguments), vllm_version()]

    def get_model_info(self) -> dict[str, Any]:
        info = super().get_model_info()
        info["shear"]["vllm_version"] = vllm_version()
        return info
