import json

import pytest
import safetensors.torch
import torch

from shear_lmeval.editing.artifact import Artifact, built_folder, find
from shear_lmeval.editing.identity import weight_sample
from shear_lmeval.errors import ShearError
from tests import tiny


@pytest.fixture
def folder(tmp_path):
    tiny.artifact().save(tmp_path / "artifact")
    return tmp_path / "artifact"


def edit_info(folder, **changes):
    info = json.loads((folder / "artifact.json").read_text()) | changes
    (folder / "artifact.json").write_text(json.dumps({k: v for k, v in info.items() if v is not None}))


def test_format_1_has_the_published_names(folder):
    names = {f"probe.{i}.{kind}" for i in (0, 2, 3, 5) for kind in ("weight", "bias")}
    assert safetensors.torch.load_file(folder / "weights.safetensors").keys() == {"direction", *names}
    info = json.loads((folder / "artifact.json").read_text())
    assert list(info)[:6] == ["format", "model", "layer", "anchor", "tau_low", "tau_high"]


def test_reads_the_least_that_another_tool_may_write(folder):
    info = {"format": 1, "model": "m", "layer": 1, "anchor": "first_token", "tau_low": 0, "tau_high": 1}
    (folder / "artifact.json").write_text(
        json.dumps(info | {"made_by": "them"}, indent=2), encoding="utf-8-sig"
    )
    loaded, states = Artifact.load(folder), torch.randn(3, tiny.WIDTH)
    assert torch.equal(loaded.probe(states), tiny.artifact().probe(states))
    assert torch.equal(loaded.direction, tiny.artifact().direction)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_info(f, format=2, layer=None), "format 2.*upgrade"),
        (lambda f: edit_info(f, layer=None), "layer is missing"),
        (lambda f: edit_info(f, tau_low=0.9), "tau_low at most tau_high"),
        (lambda f: edit_info(f, token={"tau_low": 0, "tau_high": 1, "direction": [1]}), "differ in length"),
        (lambda f: edit_info(f, anchor="middle"), "anchor='middle'"),
        (lambda f: (f / "artifact.json").write_text("{"), "damaged"),
        (lambda f: (f / "artifact.json").write_text("[]"), "damaged"),
        (lambda f: (f / "weights.safetensors").unlink(), "weights.safetensors"),
        (lambda f: (f / "weights.safetensors").write_bytes(b"x" * 99), "checksum"),
        (
            lambda f: (edit_info(f, weights_sha256=None), (f / "weights.safetensors").write_bytes(b"x")),
            "damaged",
        ),
    ],
)
def test_damage_is_a_one_line_error(folder, damage, message):
    damage(folder)
    with pytest.raises(ShearError, match=message) as error:
        Artifact.load(folder)
    assert "\n" not in str(error.value)


def test_saving_replaces_an_artifact_but_no_other_file(folder):
    before = Artifact.load(folder).sha256
    tiny.artifact(layer=2).save(folder)
    assert Artifact.load(folder).sha256 != before
    assert [path.name for path in folder.parent.iterdir()] == ["artifact"]
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ShearError, match="holds other files"):
        tiny.artifact().save(folder)
    assert Artifact.load(folder).info.layer == 2


def test_knows_its_model_by_the_weights_in_any_precision():
    artifact = tiny.artifact(weight_sample=weight_sample(tiny.model()))
    artifact.check_config("a/copy", tiny.config("llama"))
    for dtype in (torch.bfloat16, torch.float16):
        artifact.check_weights("a/copy", tiny.model().to(dtype))
    with pytest.raises(ShearError, match="other weights"):
        artifact.check_weights("tiny", tiny.model(seed=1))
    with pytest.raises(ShearError, match="does not fit"):
        artifact.check_config("tiny", tiny.config("llama", hidden_size=64))
    with pytest.raises(ShearError, match="does not fit"):
        tiny.artifact().check_config("another", tiny.config("llama"))


@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_a_shipped_artifact_is_found_until_one_is_built(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    info = Artifact.load(find(name)).info
    assert info.model == name
    assert info.figures["auc_by_signal"]["mlp"]["auc"] == round(info.figures["held_out_auc"], 4)
    assert name in (find(name) / "artifact.html").read_text(encoding="utf-8")
    assert info.build["command"].startswith(f"shear build --model {name}")
    tiny.artifact(name).save(built_folder(name))
    assert find(name.lower()) == built_folder(name)
