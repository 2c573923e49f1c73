"""Which models the engine runs exactly, and where their layers are."""

from typing import Any

from torch import nn

from shear_lmeval.errors import ShearError

# Each is tested against `generate`. In all of them, tokens meet only inside the attention function.
SUPPORTED = (
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "llama",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)


def check_architecture(config: Any, context: int = 0) -> None:
    """Refuses a model that would not give its own `generate`'s tokens within `context` positions."""
    name, text = config.model_type, config.get_text_config()
    if name not in SUPPORTED:
        raise ShearError(f"the {name} architecture is not supported; these are: {', '.join(SUPPORTED)}")
    if getattr(text, "use_bidirectional_attention", False):
        raise ShearError(f"{name} with bidirectional attention is not supported")
    kind, limit = _positions(config), exact_context(config)
    if kind in ("learned", "dynamic", "longrope") and context > limit:
        raise ShearError(
            f"{name} with {kind} positions is exact only to {limit} tokens: set max_length={limit}"
        )


def exact_context(config: Any) -> int:
    """Past this, dynamic and longrope frequencies would depend on the longest sequence in the batch."""
    text = config.get_text_config()
    if _positions(config) == "longrope":
        return text.rope_parameters["original_max_position_embeddings"]
    return text.max_position_embeddings


def is_static(model: Any) -> bool:
    """Whether a pass launches the same kernels whatever its tokens, and runs none of a user's Python."""
    text = model.config.get_text_config()
    if _positions(model.config) in ("dynamic", "longrope") or hasattr(text, "num_experts"):
        return False
    decoder = model.get_decoder()
    return len({weight.device for weight in model.parameters()}) == 1 and not (
        getattr(model, "is_quantized", False)
        or any(
            "forward" in vars(module)
            or not type(module).__module__.startswith(("torch.nn.", "transformers."))
            or any(
                not getattr(hook, "__module__", "").startswith("transformers.")
                for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            )
            for module in decoder.modules()
        )
    )


def decoder_layers(model: Any) -> nn.ModuleList:
    decoder = model.get_decoder()
    return decoder.h if model.config.model_type == "gpt2" else decoder.layers


def _positions(config: Any) -> str:
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    return rope.get("rope_type", "default") if rope else "learned"
