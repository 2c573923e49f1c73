"""The YAML files: what they add to the harness, and what they leave alone."""

from pathlib import Path

import lm_eval.tasks
import pytest
from datasets import DatasetDict
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from shear_lmeval.data.hub import load_split
from shear_lmeval.data.problems import user_turn
from shear_lmeval.errors import ShearError
from shear_lmeval.paths import shipped
from tests.data.test_benchmarks import write_gpqa
from tests.tasks.scripted import ScriptedLM, box, run, scores

STOCK = Path(lm_eval.tasks.__file__).parent
MATHS = {f"shear_{name}" for name in ("aime24", "aime25", "amc23", "gsm8k", "math500", "olympiad")}


@pytest.fixture
def hub(shared_data, monkeypatch):
    monkeypatch.setenv("SHEAR_DATA_DIR", str(shared_data / "hub"))


def index(folder):
    return TaskManager(include_path=str(folder), include_defaults=False).task_index


def test_installing_us_replaces_only_the_two_aime_tasks():
    stock, ours, installed = index(STOCK), index(shipped("tasks")), TaskManager().task_index
    assert set(stock) & set(ours) == {"aime24", "aime25"}
    assert installed["math_word_problems"].tags == stock["math_word_problems"].tags
    for name in MATHS | {"aime24", "aime25", "shear_gpqa_diamond", "shear_custom", "shear_demo", "shear_all"}:
        assert installed[name].yaml_path == shipped("tasks") / f"{name}.yaml"
    for name in ("amc23", "math500", "olympiad", "gpqa_diamond"):
        assert installed[name].tags == {f"shear_{name}"}


@pytest.mark.parametrize("name", ["aime24", "aime25"])
def test_aime_override_has_the_installed_settings(name):
    stock = load_yaml(STOCK / "aime" / f"{name}.yaml", resolve_func=False)
    ours = load_yaml(shipped("tasks") / f"{name}.yaml", resolve_func=False)
    del stock["tag"], stock["process_results"], stock["metric_list"], ours["class"]
    assert ours == stock


@pytest.mark.parametrize(("name", "split"), [("aime24", "train"), ("aime25", "test")])
@pytest.mark.parametrize("options", [{}, {"gen_kwargs": "temperature=0.7,max_new_tokens=9"}])
def test_aime_override_gives_the_stock_requests_and_score(hub, monkeypatch, name, split, options):
    def script(request):
        gold = request.doc.get("Answer", request.doc.get("answer"))
        return [box(gold), box(f"{gold}.0"), box(-1)][request.doc_id % 3]

    ours = run(ScriptedLM(script), name, **options)
    rows = DatasetDict({split: load_split(ours["configs"][name]["dataset_path"], None, split)})
    monkeypatch.setattr("datasets.load_dataset", lambda **_: rows)  # the stock task knows only the Hub
    stock = run(ScriptedLM(script), name, folder=STOCK / "aime", **options)

    assert scores(stock, name).items() <= scores(ours, name).items()
    assert (scores(ours, name)["exact_match"], scores(ours, name)["math_equal"]) == pytest.approx(
        (1 / 3, 2 / 3)
    )
    for key in ("arguments", "doc_hash", "target_hash", "exact_match"):
        assert [row[key] for row in ours["samples"][name]] == [row[key] for row in stock["samples"][name]]


def test_maths_group_follows_the_protocol_and_weighs_each_benchmark_equally(hub):
    lm = ScriptedLM(
        lambda request: box(-7 if request.task_name == "shear_gsm8k" else request.doc["answer"].strip("$"))
    )
    results = run(lm, "shear_math", limit=35, num_fewshot=5)
    assert {task: scores(results, task)["math_equal"] for task in MATHS} == {
        task: task != "shear_gsm8k" for task in MATHS
    }
    assert scores(results, "shear_math")["math_equal"] == pytest.approx(5 / 6)
    settings = {"until": [], "do_sample": False, "temperature": 0, "max_gen_toks": 16000}
    assert all(request.args == (user_turn(request.doc["problem"]), settings) for request in lm.requests)


def test_maths_group_averages_the_columns_of_repeats(hub):
    def script(request):
        return box(-7 if request.task_name == "shear_gsm8k" else request.doc["answer"].strip("$"))

    results = run(
        ScriptedLM(script), "shear_math", limit=2, metadata={"repeats": 2}, gen_kwargs={"temperature": 0.7}
    )
    group = scores(results, "shear_math")
    assert [group[name] for name in ("math_equal", "maj@2", "pass@2")] == pytest.approx([5 / 6] * 3)
    assert "maj@2_stderr" in group and "timeouts" not in group


def test_all_group_has_the_eight_benchmarks():
    ours = index(shipped("tasks"))
    assert set(ours["shear_math"].cfg["task"]) == MATHS
    assert ours["shear_all"].cfg["task"] == ["shear_math", "shear_gpqa_diamond", "shear_livecodebench"]


def test_olympiad_is_graded_with_its_tolerance(hub):
    task = TaskManager(include_path=str(shipped("tasks")), include_defaults=False).load("shear_olympiad")
    task = task["tasks"]["shear_olympiad"]
    [doc] = [doc for doc in task.eval_docs if doc["tolerance"]]
    gold = float(doc["answer"].strip("$"))
    assert [task.process_results(doc, [box(gold + off)])["math_equal"] for off in (0.05, 0.5)] == [1, 0]


def test_gpqa_scores_the_letter(tmp_path, monkeypatch):
    write_gpqa(tmp_path, range(8))
    monkeypatch.setenv("SHEAR_DATA_DIR", str(tmp_path))
    for script, score in ((lambda _: box("A"), 0.25), (lambda r: box(rf"\text{{({r.doc['answer']})}}"), 1)):
        assert scores(run(ScriptedLM(script), "gpqa_diamond"), "shear_gpqa_diamond")["math_equal"] == score


def test_custom_task_scores_a_users_file(tmp_path):
    (tmp_path / "mine.csv").write_text("Question;Answer\nHalf of {{1}}?;0.5\nAnd of 4?;2\n")
    lm = ScriptedLM([box(r"\frac12"), box(3)])
    results = run(lm, "shear_custom", metadata={"data": str(tmp_path / "mine.csv")})
    assert scores(results, "shear_custom")["math_equal"] == 0.5
    assert lm.requests[0].args[0] == user_turn("Half of {{1}}?")


@pytest.mark.parametrize("gold", ["1234", "1234.0", '"1,234"', "1 234", "1.234E+03", "$1234$"])
def test_custom_task_scores_a_number_however_it_was_saved(tmp_path, gold):
    (tmp_path / "mine.csv").write_text(f"problem,answer\nQ,{gold}\nR,{gold}\n")
    results = run(ScriptedLM([box(1234), box(234)]), "shear_custom", metadata={"data": tmp_path / "mine.csv"})
    assert [row["math_equal"] for row in results["samples"]["shear_custom"]] == [1, 0]


def test_custom_task_says_how_to_name_the_file():
    with pytest.raises(ShearError, match="--metadata data=FILE"):
        run(ScriptedLM([]), "shear_custom")
