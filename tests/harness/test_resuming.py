"""Saved sequences. Each run that reuses some is held to one that generated afresh."""

import json
import math
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from sqlitedict import SqliteDict

from shear_lmeval.editing.artifact import built_folder
from shear_lmeval.generation.resuming import ENDING, Ending
from shear_lmeval.harness import cache
from shear_lmeval.harness.model import ShearLM
from shear_lmeval.paths import cache_dir
from tests import tiny
from tests.tiny import asks

SAMPLED = {"do_sample": True, "temperature": 2.0}


def rounded(records):
    """Batching changes the last digits of a probe's score."""
    return json.loads(json.dumps(records), parse_float=lambda text: pytest.approx(float(text), abs=2e-3))


@pytest.fixture
def run(shear, talker_folder):
    """Returns the records, and the totals in the results. One model serves, as in `shear compare`."""
    token = {"tau_low": 0.7, "tau_high": 0.9, "direction": [1] * tiny.WIDTH}
    tiny.artifact(talker_folder, edit_size=0.5, token=token).save(built_folder(talker_folder))
    lm = shear(method="vanilla")

    def run(method="vanilla", requests=None, seed=0, **settings):
        lm.use(type(lm.settings)(method=method, **settings))
        lm._totals.clear()
        torch.manual_seed(seed)
        records = [asdict(response.record) for response in lm.generate_until(requests or asks())]
        return records, lm._totals.copy()

    run.lm = lm
    return run


def logs():
    return sorted(cache_dir().glob("sequences/*/*.log"))


@pytest.mark.parametrize("method", ["shear", "shear+vote", "shear_random+consistency", "shear_token+vote"])
def test_a_run_that_stopped_anywhere_ends_as_an_unbroken_one(run, method):
    options = {"requests": asks(repeats=2, max_gen_toks=24, until=["777"], **SAMPLED), "beta": 20}
    whole, first = run(method, **options)
    assert len({record["text"] for record in whole}) == 6
    [path] = logs()
    saved = path.read_bytes()
    for share in (0.2, 0.6, 1):
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        path.write_bytes(saved[: int(share * len(saved))])
        records, totals = run(method, **options)
        assert records == rounded(whole)
        assert totals["reused"] > 0
        assert totals["computed"] < first["computed"]
    assert (totals["computed"], totals["cached"], first["cached"]) == (0, 6, 0)


def test_a_vote_feeds_a_saved_trace_once_for_all_its_forks(run):
    options = {"beta": 20, "draft": False}
    fresh, _ = run("shear+vote", vote_stop="all", resume=False, **options)
    run("shear", **options)
    fed = run.lm.engine.counts.fed
    records, totals = run("shear+vote", vote_stop="all", **options)
    assert records == rounded(fresh)
    forks = [n for record in records for n in record["vote"]["tokens"]]
    assert len(forks) > 6
    assert (totals["reused"], totals["computed"]) == (3, sum(forks))
    traces = sum(len(run.lm.tok_encode(text)) + 40 for text in tiny.TEXT_PROMPTS)
    assert run.lm.engine.counts.fed - fed <= traces + sum(forks)


def test_saved_traces_are_not_all_held_in_memory_at_once(shear):
    requests = asks([f"Problem {i}." for i in range(12)])
    shear(method="vanilla", resume=True).generate_until(requests)
    voters = [shear(method="vote", resume=resume, max_batch_size=2) for resume in (False, True)]
    assert voters[0].generate_until(requests) == voters[1].generate_until(requests)
    assert voters[1].engine.counts.peak_blocks <= 2 * voters[0].engine.counts.peak_blocks < 24


def test_votes_share_their_sequences(run):
    run("vote", vote_stop="all", vote_weight="probe")
    for method, settings in [("vanilla", {}), ("vote", {}), ("vote", {"vote_weight": "probe", "k": 2})]:
        records, totals = run(method, **settings)
        assert records == rounded(run(method, resume=False, **settings)[0])
        assert (totals["cached"], totals["computed"]) == (3, 0)
    records, totals = run("consistency")
    assert records == run("consistency", resume=False)[0]
    assert totals["computed"] == sum(record["vote"]["total_tokens"] for record in records)


def test_the_probe_reads_saved_sequences_without_generating_them_again(run):
    options = {"vote_stop": "all", "vote_weight": "probe"}
    fresh, _ = run("vote", resume=False, **options)
    run("vote", vote_stop="all")
    records, totals = run("vote", **options)
    assert records == rounded(fresh)
    assert totals["cached"] == 3
    assert totals["computed"] == totals["reused"]  # one token each, which is thrown away
    assert run("vote", **options)[1]["computed"] == 0


def test_nothing_is_reused_that_could_differ(run, talker_folder, monkeypatch):
    short = {"texts": ["Hello"], "max_gen_toks": 4}

    def reused(method="shear", decoding=SAMPLED, **options):
        return run(method, asks(**short | decoding), **options)[1]["reused"]

    assert [reused(), reused(), reused(draft=False, kv_tokens=999), reused(resume=False)] == [0, 1, 1, 0]
    assert reused(decoding=SAMPLED | {"repeats": 3}) == 1
    assert [reused(decoding={}), reused(decoding={}, seed=1)] == [0, 1]
    for options in ({"seed": 1}, {"beta": 4}, {"method": "vanilla"}, {"method": "shear_scaled"}):
        assert reused(**options) == 0
    for change in ({"temperature": 1.0}, {"top_p": 0.9}, {"until": ["7"]}, {"max_gen_toks": 5}):
        assert reused(decoding=SAMPLED | change) == 0
    tiny.artifact(talker_folder, layer=2).save(built_folder(talker_folder))
    assert reused() == 0
    weight = run.lm.model.model.layers[0].mlp.up_proj.weight.data
    weight[[1, 2]] = weight[[2, 1]]  # which no sum would show
    assert reused() == 0
    run.lm.model.generation_config.eos_token_id = [2, 3]
    assert reused() == 0
    run.lm.model.config.rms_norm_eps *= 2
    assert reused() == 0
    monkeypatch.setattr(cache, "version", lambda _: "99")
    assert [reused(), reused()] == [0, 1]


def test_a_checkpoint_is_told_by_its_weights_not_its_path(talker_folder, tmp_path):
    def reused(folder, **arguments):
        lm = ShearLM(str(folder), method="vanilla", **arguments)
        lm.generate_until(asks(max_gen_toks=3))
        return lm._totals["cached"]

    copy = shutil.copytree(talker_folder, tmp_path / "copy")
    assert [reused(talker_folder), reused(copy, dtype="float32"), reused(copy, dtype="bfloat16")] == [0, 3, 0]
    tiny.model(vocabulary=49152, seed=7).save_pretrained(copy)
    assert reused(copy) == 0


def test_a_model_with_the_callers_own_hook_reuses_and_saves_nothing(run, caplog):
    plain, _ = run()
    with run.lm.model.model.layers[1].mlp.register_forward_hook(lambda *call: call[2] * -5):
        assert run()[0] != plain
    assert "no sequence is saved or reused" in caplog.text
    assert len(logs()) == 1
    assert run()[1]["cached"] == 3


def test_scores_are_saved(shear):
    requests = [
        Instance("loglikelihood", {}, ("Hello\n\nthere.", end), 0) for end in (" So 7.\n\nWait", " is")
    ]
    first, second = (shear(resume=True, beta=20) for _ in range(2))
    assert first.loglikelihood(requests) == second.loglikelihood(requests)
    assert (second.engine.counts.passes, second._totals["steps"]) == (0, first._totals["steps"])
    impossible = Ending([], "length", -math.inf, False, [0.1], None)
    assert ENDING.validate_json(ENDING.dump_json(impossible)) == impossible


def test_the_run_goes_on_when_it_cannot_save(run, caplog):
    (cache_dir() / "sequences").touch()
    records, _ = run()
    assert run.lm.get_model_info()["shear"]["sequences_not_saved"] == 3
    assert caplog.text.count("could not be saved") == 1
    assert records == run(resume=False)[0]


def test_a_use_cache_file_of_version_0_1_0_opens_and_keeps_its_entries(shear, tmp_path):
    """Its keys have the version in them, so they serve that version alone."""
    path, record = tmp_path / "cache.db", b'{"text":"old","tokens":1,"finish":"eos","steps":[],"vote":null}'
    with SqliteDict(str(path), "shear", autocommit=True, encode=bytes) as table:
        table["0" * 128] = record
    for expected in (0, 3):
        lm = shear()
        assert CachingLM(lm, str(path)).generate_until(asks()) == shear().generate_until(asks())
        assert lm._totals["cached"] == expected
    with closing(sqlite3.connect(path)) as file:
        assert file.execute("SELECT value FROM shear WHERE key = ?", ["0" * 128]).fetchall() == [(record,)]
    assert not logs()
