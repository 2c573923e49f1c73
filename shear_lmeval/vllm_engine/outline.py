"""What the rest of the project asks of a model, without loading it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoModelForCausalLM, GenerationConfig

from shear_lmeval.errors import ShearError, explain
from shear_lmeval.vllm_engine.arguments import check_model

PLAIN = (torch.float32, torch.float16, torch.bfloat16)


def outline(name: str, config: Any, revision: str | None, dtype: str | torch.dtype | None) -> Any:
    """The transformers model, which cannot run: it has only the weights that tell it from other models."""
    check_model(config)
    if dtype in (None, "auto"):
        dtype = config.dtype or torch.float32
    if (precision := getattr(torch, str(dtype).removeprefix("torch."), None)) not in PLAIN:
        raise ShearError(f"dtype={dtype}: choose auto, float32, bfloat16 or float16")
    try:
        patterns = ["model*.safetensors", "*.json"]
        folder = (
            name
            if Path(name).is_dir()
            else snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    except OSError as error:
        raise ShearError(f"cannot load {name}: {explain(error)}") from error
    if not (files := sorted(Path(folder).glob("model*.safetensors"))):
        raise ShearError(f"engine=vllm needs weights in safetensors files, and {name} has none")

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=precision).requires_grad_(False)
    with suppress(OSError):  # as in `from_pretrained`, the file is optional
        model.generation_config = GenerationConfig.from_pretrained(folder)
    wanted = ("model.embed_tokens.", f"model.layers.{config.num_hidden_layers // 2}.")
    for path in files:
        with safe_open(path, "pt") as file:  # mapped, not read
            tensors = {key: file.get_tensor(key) for key in file.keys() if key.startswith(wanted)}  # noqa: SIM118
        plain = {key: tensor.to(precision) for key, tensor in tensors.items() if tensor.dtype in PLAIN}
        model.load_state_dict(plain, strict=False, assign=True)
    if model.get_input_embeddings().weight.is_meta:
        raise ShearError(
            f"{name} has no model.embed_tokens.weight, so engine=vllm cannot tell which model it is"
        )
    return model
