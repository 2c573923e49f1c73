"""The artifact folder: a model's probe and direction."""

import hashlib
import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pydantic
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor, nn

from shear_lmeval.editing.control import make_probe
from shear_lmeval.editing.identity import WeightSample, canonical_name, same_weights, weight_sample
from shear_lmeval.editing.steps import THINK_END, Anchor
from shear_lmeval.errors import ShearError, explain
from shear_lmeval.paths import cache_dir, shipped

FORMAT = 1
INFO, WEIGHTS, PAGE = "artifact.json", "weights.safetensors", "artifact.html"


class TokenFit(pydantic.BaseModel, allow_inf_nan=False):
    """What the ablations take from token confidence. It is in the JSON, as the tensors' names are fixed."""

    tau_low: float = Field(ge=0, le=1)
    tau_high: float = Field(ge=0, le=1)
    edit_size: float | None = Field(None, gt=0)
    direction: list[float]  # confidence-mixed


class Info(pydantic.BaseModel, extra="allow", allow_inf_nan=False):
    """`artifact.json`. Other tools need to write only the fields without a default."""

    format: int = Field(ge=1)
    model: str
    layer: int = Field(ge=0)
    anchor: Anchor
    tau_low: float = Field(ge=0, le=1)
    tau_high: float = Field(ge=0, le=1)
    think_end: str = Field(THINK_END, min_length=1)
    edit_size: float | None = Field(None, gt=0)  # mean |alpha| / |h| over training steps below tau_low
    fixed_edit_size: float | None = Field(None, gt=0)  # mean beta / |h| over all training steps
    weights_sha256: str | None = None
    build: dict[str, Any] = {}
    figures: dict[str, Any] = {}
    weight_sample: WeightSample = {}
    token: TokenFit | None = None


@dataclass
class Artifact:
    info: Info
    direction: Tensor
    probe: nn.Module
    sha256: str = ""  # of both files, once loaded

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            raw, weights = json.loads((folder / INFO).read_bytes()), (folder / WEIGHTS).read_bytes()
            if isinstance(raw, dict) and isinstance(raw.get("format"), int) and raw["format"] > FORMAT:
                raise ShearError(
                    f"the artifact in {folder} has format {raw['format']}, and this version reads up to "
                    f"{FORMAT}: upgrade shear-lmeval"
                )
            info = Info.model_validate(raw)
            if info.weights_sha256 not in (None, hashlib.sha256(weights).hexdigest()):
                raise ValueError(f"{WEIGHTS} does not match its checksum")
            tensors = {name: tensor.float() for name, tensor in safetensors.torch.load(weights).items()}
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("a weight is not finite")
            direction = tensors.pop("direction", torch.empty(()))
            if direction.ndim != 1 or info.tau_low > info.tau_high:
                raise ValueError("it needs a direction vector, and tau_low at most tau_high")
            if info.token and len(info.token.direction) != len(direction):
                raise ValueError("its two directions differ in length")
            with torch.device("meta"):
                probe = make_probe(len(direction))
            nn.ModuleDict({"probe": probe}).load_state_dict(tensors, assign=True)
        except ShearError:
            raise
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise ShearError(f"the artifact in {folder} is damaged: {explain(error)}") from error
        digest = hashlib.sha256(json.dumps(raw, sort_keys=True).encode() + weights).hexdigest()
        return cls(info, direction, probe.requires_grad_(False), digest)

    def save(self, folder: Path, page: str | None = None) -> None:
        tensors = {"direction": self.direction} | nn.ModuleDict({"probe": self.probe}).state_dict()
        weights = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        self.info.weights_sha256 = hashlib.sha256(weights).hexdigest()
        files = {WEIGHTS: weights, INFO: (self.info.model_dump_json(indent=1) + "\n").encode()}
        write_folder(folder, files | ({PAGE: page.encode()} if page else {}))

    def check_config(self, name: str, config: Any) -> None:
        """What can be checked before the weights load. A copy under another name is told by its weights."""
        text = config.get_text_config()
        fits = len(self.direction) == text.hidden_size and self.info.layer < text.num_hidden_layers
        if not fits or not (
            self.info.weight_sample or canonical_name(name) == canonical_name(self.info.model)
        ):
            raise ShearError(f"the artifact was built for {self.info.model} and does not fit {name}")

    def check_weights(self, name: str, model: Any) -> None:
        if not same_weights(self.info.weight_sample, weight_sample(model)):
            raise ShearError(
                f"the artifact was built for {self.info.model}, and {name} has other weights: "
                "run `shear build` for it"
            )


def write_folder(folder: Path, files: dict[str, bytes]) -> None:
    """Readers see the old artifact or the whole new one, never a mixture."""
    check_writable(folder)
    folder = folder.resolve()
    staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
    (new := staging / "new").mkdir()
    try:
        for name, content in files.items():
            (new / name).write_bytes(content)
    except OSError as error:
        shutil.rmtree(staging)
        raise ShearError(f"cannot write an artifact to {folder}: {error.strerror}") from error
    if folder.exists():
        folder.rename(staging / "old")
    new.rename(folder)
    shutil.rmtree(staging)


def read_folder(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in (INFO, WEIGHTS, PAGE) if (folder / name).exists()}


def built_folder(model: str) -> Path:
    """Where `shear build` puts a model's artifact unless told otherwise."""
    name = canonical_name(model)
    label = re.sub(r"[^\w.-]+", "_", Path(name).name)
    return cache_dir() / "artifacts" / f"{label}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def find(model: str) -> Path | None:
    """The model's own artifact. One built here wins over a shipped one."""
    if (built_folder(model) / INFO).exists():
        return built_folder(model)
    for path in shipped("artifacts").glob(f"*/{INFO}"):
        if json.loads(path.read_bytes())["model"].lower() == canonical_name(model):
            return path.parent
    return None


def check_writable(folder: Path) -> None:
    try:
        ours = {INFO, WEIGHTS, PAGE} if (folder / INFO).exists() else {WEIGHTS}
        if folder.exists() and {path.name for path in folder.iterdir()} - ours:
            raise ShearError(f"{folder} holds other files, and an artifact needs a folder of its own")
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.resolve().parent).close()
    except OSError as error:
        raise ShearError(f"cannot write an artifact to {folder}: {error.strerror}") from error
