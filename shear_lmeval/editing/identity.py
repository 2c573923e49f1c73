"""Tells models apart: by name, by the files they load from, and by their weights."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.file_download import repo_folder_name

from shear_lmeval.engine.architectures import decoder_layers

WeightSample = dict[str, list[float]]
CHECKPOINT_FILES = (".safetensors", ".bin", ".gguf", ".json")
WEIGHT_FILES = ("*.safetensors", "*_model*.bin", "*.gguf")


def canonical_name(model: str) -> str:
    """A folder's full path, or a Hub id, which is not case-sensitive."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model.lower()


def checkpoint_version(model: str, revision: str | None = None, subfolder: str | None = None) -> str:
    """Changes when the checkpoint does: a Hub commit, or the sizes and times of a folder's files."""
    if not Path(model).is_dir():
        reference = Path(
            HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"), "refs", revision or "main"
        )
        return reference.read_text() if reference.is_file() else revision or "main"
    files = sorted(path for path in Path(model, subfolder or "").iterdir() if path.suffix in CHECKPOINT_FILES)
    listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def files_checksum(folders: Iterable[Path]) -> str | None:
    """Of the weights saved in these folders, wherever and whenever they were copied."""
    import xxhash  # a bare GPU machine need not have it

    checksum: Any = xxhash.xxh3_128()
    paths = [path for folder in folders for kind in WEIGHT_FILES for path in sorted(folder.glob(kind))]
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: checksum)
    return checksum.hexdigest() if paths else None


def weight_sample(model: Any) -> WeightSample:
    """A few numbers from the embedding and the middle layer. Quantised and offloaded weights are left out."""
    layers = decoder_layers(model)
    named = [("embedding", model.get_input_embeddings().weight), *layers[len(layers) // 2].named_parameters()]
    return {
        name: weight[min(100, len(weight) - 1), :8].tolist()
        for name, weight in named
        if weight.ndim == 2
        and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not weight.is_meta
    }


def tensors_checksum(tensors: Iterable[tuple[str, Any]]) -> tuple[str, bool]:
    """Of named tensors as they are now, and whether it has them all: offloaded ones cannot be read."""
    import xxhash  # a bare GPU machine need not have it

    checksum, whole = xxhash.xxh3_128(), True
    for name, tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            whole = False
            continue
        checksum.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        checksum.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data)
    return checksum.hexdigest(), whole


def runs_other_code(model: Any, trusted: Collection[type]) -> bool:
    """Whether it has a hook, a replaced `forward`, or a layer of an unknown class that is not `trusted`."""
    for module in model.modules():
        code = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if "forward" in vars(module) and not hasattr(module, "_hf_hook"):  # accelerate's only moves tensors
            return True
        if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in code):
            return True
        if type(module) not in trusted and not type(module).__module__.startswith(
            ("torch.", "transformers.")
        ):
            return True
    return False


def same_weights(ours: WeightSample, theirs: WeightSample) -> bool:
    """Equal up to the rounding of a load in another precision."""
    return all(
        len(ours[name]) == len(theirs[name])
        and torch.allclose(torch.tensor(ours[name]), torch.tensor(theirs[name]), rtol=2**-7, atol=1e-7)
        for name in ours.keys() & theirs.keys()
    )
