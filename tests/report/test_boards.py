"""What is ranked with what, and the numbers in each row."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import stdev

import pytest
from lm_eval._cli.harness import HarnessCLI
from scipy import stats
from transformers import AutoTokenizer
from typer.testing import CliRunner

from shear_lmeval.cli import app
from shear_lmeval.errors import ShearError
from shear_lmeval.harness.model import ShearLM
from tests import tiny
from tests.report.conftest import PROBLEMS, Scripted
from tests.tasks.scripted import box

SAMPLED = {"gen_kwargs": {"temperature": 0.7}}


def numbers(row, *names):
    return pytest.approx([float(row[name]) for name in names])


def tables(rows):
    return [
        [row["method"] for row in rows if row["table"] == n] for n in dict.fromkeys(r["table"] for r in rows)
    ]


def test_rows_are_ranked_paired_and_corrected(scripted, report):
    scripted("hf", {0, 1})
    scripted("good", range(11))
    scripted("mixed", {1, 2, 3})
    text, (good, mixed, vanilla) = report()
    assert numbers(good, "score", "difference", "fixed", "broken") == [11 / 12, 9 / 12, 9, 0]
    assert numbers(good, "p", "p_holm") == [2 / 2**9, 4 / 2**9]
    assert numbers(mixed, "fixed", "broken", "p_holm") == [2, 1, 1]
    assert (vanilla["method"], vanilla["p"], good["test"]) == ("vanilla (hf)", "", "mcnemar")
    assert "+75.0*" in text and "report's 2 comparisons" in text


def test_two_checkpoints_saved_at_one_path_are_two_models(evaluate, report, tmp_path):
    tokenizer, path = AutoTokenizer.from_pretrained(tiny.SMOL), str(tmp_path / "latest")
    tokenizer.save_pretrained(path)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    offloaded = {"device_map": places | {"model.layers": "disk"}, "offload_folder": str(tmp_path)}
    offloaded |= {"parallelize": True, "max_cpu_memory": "1GiB"}
    options = {"limit": 2, "gen_kwargs": {"max_gen_toks": 4}}
    for seed, method, extra in [(1, "vanilla", {}), (1, "cod", offloaded), (2, "vote", offloaded)]:
        tiny.talker(tokenizer, tiny.WORDS, seed=seed).save_pretrained(path)
        evaluate(
            tmp_path / "runs", "shear", arguments={"pretrained": path, "method": method} | extra, **options
        )
    text, rows = report()
    assert sorted(map(sorted, tables(rows))) == [["cod", "vanilla"], ["vote"]]
    assert "other weight files" in text

    lm = ShearLM(path, method="vanilla")
    evaluate(tmp_path / "trained", lm, **options)
    lm.model.lm_head.weight.data += 1
    evaluate(tmp_path / "trained", lm, **options)
    assert "other loaded weights" in report(tmp_path / "trained")[0]


def test_our_methods_and_hf_share_a_table_under_distinct_names(model_runs, report):
    _, rows = report(model_runs)
    ours = {row["method"]: row for row in rows if row["task"] == "shear_custom"}
    assert ours.keys() == {
        *("vanilla", "vanilla (hf)", "shear_scaled (strength=0.5)", "shear_scaled (strength=2)"),
        *("vote (vote_weight=count)", "vote (vote_weight=probe)"),
    }
    assert {(row["table"], row["baseline"]) for row in ours.values()} == {("1", "vanilla")}
    assert numbers(ours["vanilla"], "tokens", "cut_off") == [40, 1]
    assert float(ours["vote (vote_weight=count)"]["tokens"]) > 80 and ours["vanilla (hf)"]["tokens"] == ""
    # A correlation is not a mean over problems, so it cannot be paired.
    assert [(row["metric"], row["p"]) for row in rows[6:]] == [
        ("acc", ""),
        ("acc", "1.0"),
        ("mcc", ""),
        ("mcc", ""),
    ]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"limit": 6}, "problems 12 against 6"),
        ({"gen_kwargs": {"max_gen_toks": 99}}, "token budget 16000 against 99"),
        (SAMPLED, "sampling greedy against temperature=0.7"),
        (
            {"gen_kwargs": {"repetition_penalty": 1.1}},
            "sampling greedy against greedy, repetition_penalty=1.1",
        ),
        ({"gen_kwargs": {"until": ["."]}}, "stop strings [] against ['.']"),
        ({"apply_chat_template": True}, "chat template none against"),
        ({"system_instruction": "Be brief."}, "other system message"),
        ({"arguments": {"pretrained": "org/big"}}, "model org/model against org/big"),
        ({"arguments": {"load_in_4bit": True}}, "model arguments none against load_in_4bit=True"),
        ({"limit": 6, "log": False}, "problems 12 against 6"),
    ],
)
def test_other_conditions_are_never_ranked_together(scripted, report, change, said):
    scripted("hf", {0})
    scripted("other", {0, 1}, **change)
    text, rows = report()
    assert tables(rows) == [["vanilla (hf)"], ["other"]]
    assert f"Not ranked with table 2: {said}" in text and "Not ranked with table 1" in text


def test_other_problems_of_the_same_number_are_told_apart(scripted, report):
    scripted("hf", {0}, samples={"shear_custom": [0, 1, 2]})
    scripted("other", {0}, samples={"shear_custom": [0, 1, 5]})
    text, rows = report()
    assert "Not ranked with table 2: other problem set." in text
    assert """--samples '{"shear_custom": [0, 1, 5]}'""" in rows[1]["command"]


def test_what_changes_only_speed_or_place_does_not_part_runs(scripted, report, task_folder, tmp_path):
    shutil.copy(task_folder / "all.jsonl", tmp_path / "moved.jsonl")
    scripted("hf", {0}, batch_size=4)
    speed = {"gpu_memory_utilization": 0.8, "dtype": "auto"}
    scripted("vllm", {0}, arguments=speed, metadata={"data": str(tmp_path / "moved.jsonl")}, limit=500)
    assert tables(report()[1]) == [["vanilla (hf)", "vanilla (vllm)"]]


def test_a_context_matters_only_if_it_may_shorten_the_budget(scripted, report):
    for name, budget, context in [("a", 99, 900), ("b", 99, 5000), ("c", 2000, 900), ("d", 2000, 5000)]:
        path = scripted(name, {0}, gen_kwargs={"max_gen_toks": budget})
        path.write_text(json.dumps(json.loads(path.read_text()) | {"max_length": context}))
    assert tables(report()[1]) == [["a", "b"], ["c"], ["d"]]


def test_seeds_and_repeats_give_a_spread_and_welchs_test(scripted, report):
    right = {"hf": [2, 3, 5, 4], "other": [6, 9, 7, 7]}
    for name, counts in right.items():
        for seed in (0, 1):
            scripted(name, [range(n) for n in counts[2 * seed : 2 * seed + 2]], torch_random_seed=seed)
    _, (other, _) = report()
    assert numbers(other, "score", "runs", "sd") == [29 / 48, 4, stdev(right["other"]) / PROBLEMS]
    assert numbers(other, "welch_p") == [stats.ttest_ind(*right.values(), equal_var=False).pvalue]
    assert other["test"] == "permutation" and float(other["p"]) == pytest.approx(2 / 2**7, abs=0.002)
    assert other["command"].count("lm_eval") == 2


def test_a_run_evaluated_twice_counts_once(scripted, report, tmp_path):
    scripted("hf", {0}, torch_random_seed=1)
    scripted("hf", {0, 1}, torch_random_seed=2)  # greedy, so the seed means nothing
    scripted("hf", {0}, **SAMPLED)
    scripted("hf", {0, 1, 2}, **SAMPLED)
    scripted("hf", {0}, log=False, **SAMPLED)
    text, rows = report(tmp_path / "runs", tmp_path / "runs/org__model")
    assert [numbers(row, "runs", "score") for row in rows] == [[1, 2 / 12], [1, 3 / 12]]
    assert text.count("is not counted") == 3


def test_without_vanilla_the_earliest_run_is_the_baseline(scripted, report):
    scripted("first", {0, 1})
    scripted("second", {0})
    text, rows = report()
    assert "no vanilla run here, so differences are from first" in text
    assert numbers(rows[1], "difference") == [-1 / 12]
    assert numbers(report(baseline="second")[1][0], "difference") == [1 / 12]
    with pytest.raises(ShearError, match="no row is named third: choose from first; second"):
        report(baseline="third")


def test_each_filter_has_its_own_table(scripted, report):
    scripted("hf", range(3), "filtered", say=str)
    scripted("wordy", range(9), "filtered")
    found = {(row["metric"], row["method"]): row for row in report()[1]}
    assert numbers(found["exact_match, strict", "wordy"], "score", "fixed", "broken") == [0, 0, 3]
    assert numbers(found["exact_match, loose", "wordy"], "score", "fixed", "broken") == [0.75, 6, 0]


def test_another_metric_can_be_ranked_even_if_lower_is_better(scripted, report):
    scripted("hf", range(3), say=lambda n: "Hmm" if n == 99 else f"\\boxed{{{n}}}")
    scripted("other", range(1))
    text, (best, _) = report(metric="no_answer")
    assert best["method"] == "other" and numbers(best, "difference", "fixed") == [-0.75, 9]
    assert "lower is better" in text


@pytest.mark.parametrize(("group", "gain"), [("even", (4 / 12 + 2 / 4) / 2), ("sized", 6 / 16)])
def test_a_group_is_paired_with_its_own_weights(scripted, report, group, gain):
    scripted("hf", range(2), group, say=str)
    scripted("other", range(6), group, say=str)
    text, rows = report()
    assert [row["task"] for row in rows[::2]] == [group, "plain", "short"]
    assert numbers(rows[0], "difference", "fixed", "problems") == [gain, 6, 16]
    assert float(rows[0]["p"]) == pytest.approx(2 / 2**6, abs=0.002)
    assert f"Method plain short {group} (mean)" in text


def test_the_maths_group_counts_each_set_once(evaluate, report, shared_data, monkeypatch, tmp_path):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(shared_data / "hub"))
    for name, solved in {"hf": "shear_aime24", "other": "shear_gsm8k"}.items():
        model = Scripted(
            lambda r, s=solved: box(r.doc["answer"] if r.task_name == s else "?"), {"model": name}
        )
        evaluate(tmp_path / "runs", model, "shear_math", {"pretrained": "org/model"}, limit=0.02)
    _, (first, second, *tasks) = report()
    assert (first["task"], len(tasks)) == ("shear_math", 12)
    assert numbers(second, "score", "difference", "fixed", "broken") == [1 / 6, 0, 27, 1]


def test_results_without_samples_keep_their_score_and_interval(scripted, report):
    scripted("hf", range(4))
    scripted("other", range(4), log=False)
    text, (logged, bare) = report()
    assert numbers(bare, "score_low", "score_high") == [
        float(logged["score_low"]),
        float(logged["score_high"]),
    ]
    assert (bare["difference"], bare["p"]) == ("0.0", "") and "No samples for other" in text


@pytest.mark.parametrize("tear", [lambda data: data[:-40], lambda data: data[: data.index(b"\n") + 1]])
def test_torn_files_are_named_and_cost_only_themselves(scripted, report, tear):
    scripted("hf", range(4))
    results, other = scripted("torn", range(5)), scripted("other", range(6))
    samples = other.with_name(other.stem.replace("results", "samples_shear_custom") + ".jsonl")
    for path in (results, samples):
        path.write_bytes(tear(path.read_bytes()))
    text, rows = report()
    assert [(row["method"], row["p"]) for row in rows] == [("other", ""), ("vanilla (hf)", "")]
    assert numbers(rows[0], "score") == [0.5]
    assert f"{results.name}, which is damaged" in text and f"{samples.name}, which is damaged" in text


def test_a_run_with_no_score_is_named(scripted, report):
    scripted("hf", {0})
    unscored = scripted("other", {0}, "plain", predict_only=True)
    text, rows = report()
    assert len(rows) == 1 and f"Left out plain in runs/org__model/{unscored.name}" in text


def test_files_saved_on_windows_and_in_another_order_read_the_same(scripted, report, tmp_path):
    scripted("hf", range(4))
    scripted("other", range(2, 9))
    before = report()
    for path in [*tmp_path.glob("runs/*/results_*"), min(tmp_path.glob("runs/*/samples_*"))]:
        lines = path.read_text().splitlines()[:: -1 if path.suffix == ".jsonl" else 1]
        path.write_text("\n".join(lines) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert report() == before


def test_the_harness_reads_a_command_back(scripted, report, monkeypatch):
    arguments = {"pretrained": "my model's, v2", "revision": "007", "add_bos_token": True}
    options = {"system_instruction": "Be 'brief'.\n$(date)", "limit": 0.5, "torch_random_seed": 7}
    gen_kwargs = {"temperature": 0.7, "until": ["\n\n"]}
    scripted(
        "hf", [{0}, {1}], arguments=arguments, gen_kwargs=gen_kwargs, apply_chat_template=True, **options
    )
    monkeypatch.setattr(sys, "argv", shlex.split(report()[1][0]["command"]))
    asked = HarnessCLI().parse_args()
    assert (asked.model, asked.model_args, asked.gen_kwargs) == ("hf", arguments, gen_kwargs)
    assert (asked.system_instruction, asked.limit, asked.seed[2]) == tuple(options.values())
    assert asked.apply_chat_template and asked.metadata.keys() == {"data", "repeats"}


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_results_of_earlier_versions_open(report, version):
    _, rows = report(Path(__file__).with_name(version))
    assert {(row["method"], row["test"]) for row in rows} == {("vanilla", ""), ("shear+vote", "mcnemar")}


def old_vote(folder, change):
    """A saved vote, with its results changed."""
    for path in shutil.copytree(Path(__file__).with_name("0.1.0"), folder).glob("*/results_*"):
        results = json.loads(path.read_text())
        if results["config"]["shear"]["settings"]["method"] == "vanilla":
            path.unlink()
        else:
            change(results)
            path.write_text(json.dumps(results))
    return folder


def test_rows_have_distinct_names_when_one_model_has_two(report, tmp_path):
    def under(name, beta):
        def change(results):
            results["config"]["model_sha"] = "abc"
            results["config"]["model_args"]["pretrained"] = name
            results["config"]["shear"]["settings"]["beta"] = beta

        return old_vote(tmp_path / str(beta), change)

    _, rows = report(under("org/model", 1), under("Org/Model", 2))
    assert tables(rows) == [["shear+vote (beta=1)", "shear+vote (beta=2)"]]


@pytest.mark.parametrize(("completions", "noted"), [(1.1, True), (40, False)])
def test_a_vote_with_nowhere_to_cut_is_noted(report, tmp_path, completions, noted):
    def change(results):
        results["config"]["shear"]["settings"] |= {"split": "markers", "max_forks": None}
        results["results"]["shear_demo"]["completions,none"] = completions

    assert ("too few markers" in report(old_vote(tmp_path / "runs", change))[0]) == noted


def test_the_command_loads_neither_torch_nor_the_harness(scripted, tmp_path):
    scripted("hf", {0})
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("shear"), "report", "runs"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "vanilla (hf)" in done.stdout
    assert {path.suffix for path in tmp_path.glob("runs/*.*")} == {".md", ".csv", ".tex", ".html"}
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "lm_eval", "transformers"}


def test_bad_input_gets_one_line_and_overwrites_nothing(scripted, tmp_path):
    runs = scripted("hf", {0}).parent
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    for arguments, said in [
        ([tmp_path / "none"], "does not exist"),
        ([tmp_path / "site", "--output", tmp_path / "out"], "no scored lm-eval results"),
        ([runs, "--metric", "bleu"], "no results with the metric bleu"),
        ([runs, "--output", tmp_path / "site"], "choose another --output"),
        ([runs, "--output", tmp_path / "site/index.html"], "cannot write the report"),
    ]:
        done = CliRunner().invoke(app, ["report", *map(str, arguments)])
        assert done.exit_code == 1 and said in done.stderr and done.stderr.count("\n") == 1
    assert (tmp_path / "site/index.html").read_text() == "mine"
