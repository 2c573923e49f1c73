"""What keeps a run from being wrong or unedited. Nothing here starts vLLM."""

import sys
from importlib.util import find_spec

import pytest
import torch

from shear_lmeval.engine import Engine, Request
from shear_lmeval.errors import ShearError
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.vllm_engine.follower import Follower
from shear_lmeval.vllm_engine.messages import Mail, Start
from shear_lmeval.vllm_engine.proof import prove
from tests import tiny

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see .ci/vllm")


def test_without_vllm_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ShearError, match=r"pip install '\.\[vllm\]'"):
        ShearLM(tiny.SMOL, engine="vllm")


def test_the_proof_stops_an_engine_that_loses_the_tap():
    engine = Engine(tiny.model(), draft=False)
    prove(engine.complete, range(tiny.LAYERS), 1)
    with pytest.raises(ShearError, match="layer 1 does not change"):
        prove(lambda requests, tap: engine.complete(requests), [1], 1)


@pytest.fixture
def follower():
    """Has one job, whose response is four steps of two tokens."""
    follower = Follower(tiny.editor(tiny.artifact()))
    request = Request([3], 9, given=[4, tiny.TEXTS.index("\n\n")] * 4)
    follower.read(Mail([Start(0, request, [], [], [], (), None, None)]))
    return follower


def test_a_pass_that_misses_the_tap_is_an_error(follower):
    follower.prepare([(0, 0, 1)])
    with pytest.raises(RuntimeError, match="without the tap at layer 1"):
        follower.collect([])


def test_a_job_that_ends_while_it_is_fed_again_keeps_all_its_steps(follower):
    for count in (9, 2):
        follower.prepare([(0, 0, count)])
        follower(1, torch.ones(16, tiny.WIDTH))  # with padding
        follower.collect([(0, 5, 0.0)] * (count == 9))
    steps = follower.read(Mail(ends={0: 10}))[0].steps
    assert [step.token for step in steps] == [0, 2, 4, 6]
    assert all(step.c for step in steps)


@needs_vllm
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speculative_config": {"method": "ngram"}}, "speculative_config is not supported"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is not supported"),
        ({"kv_offloading_size": 4}, "kv_offloading_size is not supported"),
        ({"scheduling_policy": "priority"}, "scheduling_policy is not supported"),
        ({"load_format": "dummy"}, "load_format=dummy is not supported"),
        ({"max_model_len": 100, "max_length": 200}, "give only one"),
        ({"tensor_paralel_size": 2}, "did you mean tensor_parallel_size"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size=0"),
        ({"peft": "adapter"}, "peft is an argument of engine=hf"),
        ({"kv_tokens": 100}, "kv_tokens has no effect"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"dtype": "int8"}, "dtype=int8"),
    ],
)
def test_arguments_are_refused_by_name(talker_folder, arguments, cause):
    with pytest.raises(ShearError, match=cause):
        ShearLM(talker_folder, engine="vllm", method="vanilla", **arguments)


@needs_vllm
def test_a_start_that_fails_gives_its_cause(talker_folder, monkeypatch):
    def fail(*_, **__):
        raise ValueError("too little KV cache")

    monkeypatch.setattr("vllm.LLMEngine.from_vllm_config", fail)
    lm = ShearLM(talker_folder, engine="vllm", method="vanilla", watermark=0.1)
    with pytest.raises(ShearError, match="vLLM did not start: too little KV cache"):
        lm.engine.complete([Request([5], 1)])


@needs_vllm
def test_other_versions_architectures_and_weights_are_refused(talker_folder, tmp_path, monkeypatch):
    tiny.config("gpt2").save_pretrained(tmp_path / "gpt2")
    with pytest.raises(ShearError, match="does not support the gpt2 architecture"):
        ShearLM(str(tmp_path / "gpt2"), tokenizer=talker_folder, engine="vllm", method="vanilla")
    sample = {"mlp.up_proj.weight": [1.0] * 8}
    tiny.artifact(talker_folder, weight_sample=sample).save(tmp_path / "artifact")
    with pytest.raises(ShearError, match="has other weights"):
        ShearLM(talker_folder, engine="vllm", artifact=tmp_path / "artifact")
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    with pytest.raises(ShearError, match="not 0.37.0"):
        ShearLM(talker_folder, engine="vllm")


@needs_vllm
def test_the_compile_cache_tells_tapped_graphs_apart(talker_folder):
    from shear_lmeval.vllm_engine.replica import configure

    keys = [configure({"model": talker_folder}, layers).compute_hash() for layers in ([], [1], [2], [1])]
    assert len(set(keys)) == 3
    with pytest.raises(ShearError, match="cache_dir"):
        configure({"model": talker_folder, "compilation_config": {"cache_dir": talker_folder}}, [1])


@needs_vllm
def test_graphs_that_would_skip_the_tap_are_refused():
    from vllm.config import CompilationConfig

    from shear_lmeval.vllm_engine.replica import check_graphs

    check_graphs(CompilationConfig(mode=3, cudagraph_mode="PIECEWISE"))
    with pytest.raises(ShearError, match="cudagraph_mode=FULL_AND_PIECEWISE"):
        check_graphs(CompilationConfig(mode=3, cudagraph_mode="FULL_AND_PIECEWISE"))
