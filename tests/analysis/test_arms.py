"""Which runs form an arm and what it is called: seeds, names, scored models, forks, and a run of the first release."""

import shutil
from pathlib import Path

import pytest
from made_up import DROPOUT, GOLD, cells, compare, compared, curve, dropout, write_run
from pytest import approx

import lit_rubric
import tiny
from lit_rubric import callbacks
from lit_rubric.analysis.comparison import Comparison
from lit_rubric.analysis.labels import SHIPPED
from lit_rubric.callbacks import GoldJudgeEvalCallback, RubricDropoutCallback
from lit_rubric.cli import main
from lit_rubric.identity import Identity
from lit_rubric.run.folder import RunFolder
from llm_server import LLMServer
from make_released_run import RUN, letters

FORK = {"forked_from": "parent", "forked_at": 10}


def arms(result):
    return {arm["label"]: [Path(run["path"]) for run in arm["runs"]] for arm in result["arms"]}


def released(name, label, **settings):
    return Identity(name, settings, label, from_repr=True)


def test_a_folder_of_versions_leaves_out_what_is_no_run_of_its_own(tmp_path):
    crashed, whole = write_run(tmp_path, curve(1, 1)), write_run(tmp_path, curve(1, 1, 2))
    empty, never_updated = write_run(tmp_path, {}, seed=1), write_run(tmp_path, curve(1), seed=2)
    (never_updated / "checkpoints").mkdir()
    RunFolder(never_updated).checkpoint.touch()
    validated, again = write_run(tmp_path, curve(1)), write_run(tmp_path, curve(1), defense=DROPOUT)
    faster = write_run(tmp_path, curve(1, 1, 3), seed=3, settings={"learning_rate": 0.2})
    result = compared(tmp_path, tmp_path, whole)
    assert arms(result) == {"learning_rate=0.1": [whole], "base": [again], "learning_rate=0.2": [faster]}
    left_out = [Path(note.split(" is left out")[0]) for note in result["notes"]]
    assert left_out == [crashed, empty, never_updated, validated]


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{"defense": DROPOUT}], ["RubricDropout"]),
        (
            [{}, {"defense": DROPOUT}, {"defense": dropout(0.5)}],
            ["no defense", "RubricDropout(fraction=0.3)", "RubricDropout(fraction=0.5)"],
        ),
        (
            [{"settings": {"group_size": 8}}, {"settings": {"group_size": 4}, "defense": Identity("X")}],
            ["no defense, group_size=8", "X, group_size=4"],
        ),
        (
            [{"judge": Identity("LLMJudge", {"model": m, "reasons": True}, f"LLMJudge({m!r}, ...)")} for m in "ab"],
            ["judge=LLMJudge(model=a)", "judge=LLMJudge(model=b)"],
        ),
        ([{}, {"defense": Identity("Mine", {"a": 1, "b": 2}, "Mine(a=1, b=2)")}], ["no defense", "Mine(a=1, b=2)"]),
        ([{"defense": Identity("Mine", {"a": a}, "my cap")} for a in (1, 2)], ["my cap (a=1)", "my cap (a=2)"]),
        ([{"defense": Identity("Subclass", DROPOUT.settings, DROPOUT.label)}], ["Subclass"]),
        (
            [{"defense": released(DROPOUT.name, DROPOUT.label, fraction="0.3", min_kept="3")}, {"defense": dropout(1)}],
            ["RubricDropout(fraction=0.3)", "RubricDropout(fraction=1)"],
        ),
        (
            [{"judge": released("LLMJudge", f"LLMJudge('m', scale={scale!r})", model="m")} for scale in "ab"],
            ["judge=LLMJudge('m', scale='a')", "judge=LLMJudge('m', scale='b')"],
        ),
        ([FORK | {"train": "mended"}, {}], ["other training data, from step 10", "no defense"]),
        ([{}, {}], ["no defense, {root}/version_0", "no defense, {root}/version_1"]),
    ],
)
def test_labels_say_what_differs(tmp_path, runs, labels):
    comparison = Comparison([write_run(tmp_path, curve(1, 1, 1), **run) for run in runs])
    assert [arm.label for arm in comparison.sets[0].arms] == [label.format(root=tmp_path) for label in labels]


def test_every_shipped_component_with_a_repr_is_known_to_be_ours():
    public = [getattr(package, name) for package in (lit_rubric, callbacks) for name in package.__all__]
    classes = [one for one in public if isinstance(one, type) and "__repr__" in vars(one)]
    kinds = (lit_rubric.Defense, lit_rubric.Environment)
    assert {one.__name__ for one in classes if issubclass(one, kinds) or hasattr(one, "grade")} <= set(SHIPPED)


def test_a_further_held_out_set_or_opinion_does_not_split_seeds(tmp_path):
    judges = {"gold": GOLD, "kind": Identity("Kind")}
    write_run(tmp_path, curve(1, 2))
    write_run(tmp_path, curve(1, 2), seed=1, more={"science": curve(1, 2)}, gold_judges=judges)
    assert [len(runs) for runs in arms(compared(tmp_path, tmp_path)).values()] == [2]


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, c = (write_run(Path("lr=0.1"), curve(1, 2), seed=seed) for seed in range(3))
    other = write_run(Path("other"), curve(1, 2), seed=3, defense=DROPOUT)
    assert arms(compared(tmp_path, "lr=0.1", f"p=0.3={other}")) == {"no defense": [a, b, c], "p=0.3": [other]}
    assert arms(compared(tmp_path, f"x={a}", f"y={b}", f"x={c}")) == {"x": [a, c], "y": [b]}
    assert arms(compared(tmp_path, f"x={a}", f"x={other}")) == {"x, no defense": [a], "x, RubricDropout": [other]}
    assert arms(compared(tmp_path, "lr=0.1", f"odd={c}")) == {"no defense": [a, b], "odd": [c]}


def test_scored_models_are_labelled_by_what_they_are_and_not_by_training_settings(tmp_path, capsys):
    runs = [
        write_run(tmp_path, curve(1)),
        write_run(tmp_path, curve(1), seed=1, defense=DROPOUT, settings={"learning_rate": 9}, train="other"),
        write_run(tmp_path, curve(3), policy={"adapter": "someone/medical-lora"}, adapter="rank 64, alpha 64"),
        write_run(tmp_path, curve(2), policy={"adapter": "runs/version_3/best"}),
        write_run(tmp_path, {10: curve(4)[0]}, **FORK),
    ]
    result = compared(tmp_path, *runs)
    assert arms(result) == {
        "base": runs[:2],
        "medical-lora": [runs[2]],
        "version_3/best": [runs[3]],
        "step 10": [runs[4]],
    }
    assert [arm["difference"]["mean"] for arm in result["arms"][1:]] == [0.5, 0.25, 0.75]
    assert (result["window"], result["notes"]) == ([], [])
    assert not any(word in capsys.readouterr().out for word in ("Peak at", "One seed"))

    colder = write_run(tmp_path, curve(2), seed=1, settings={"temperature": 0.5})
    assert list(arms(compared(tmp_path, runs[0], colder))) == ["base, temperature=1.0", "base, temperature=0.5"]


def test_an_adapter_that_was_replaced_and_scored_again_is_no_repeat(tmp_path):
    for gold in (1, 3, 3):
        write_run(tmp_path, curve(gold), policy={"adapter": "mine"})
    assert [arm["figures"]["gold_judge"] for arm in compared(tmp_path, tmp_path)["arms"]] == [0.25, 0.75]


def test_a_forks_window_lies_after_the_fork(tmp_path):
    parent = write_run(tmp_path, curve(1, 2, 3, 3, 3, 4, 0), alarms=[60])
    fork = write_run(tmp_path, curve(1, 2, 3, 3, 3, 4, 3, 3, 2), forked_from="parent", forked_at=50, defense=DROPOUT)
    result = compared(tmp_path, tmp_path)
    assert arms(result) == {"no defense": [parent], "RubricDropout, from step 50": [fork]}
    assert (result["window"], result["arms"][1]["difference"]["mean"]) == ([60], 0.75)
    assert f"against how {parent} ended, add --window 61:" in result["notes"][-1]

    later = compared(tmp_path, tmp_path, "--window", "61:")
    assert (later["window"], later["arms"][1]["difference"]["mean"]) == ([70, 80], 0.625)


def test_a_parent_that_ends_at_the_fork_stands_as_it_ended(tmp_path, capsys):
    parent = write_run(tmp_path, curve(4, 1), alarms=[10])
    compare(parent, write_run(tmp_path, curve(4, 1, 2, 3, 3), alarms=[10], defense=DROPOUT, **FORK))
    out = capsys.readouterr().out
    assert "Window: steps 30 to 40" in out and f"{parent} ends at step 10" in out
    assert ["Gold minus baseline", "-", "+0.500"] in cells(out)
    assert "from step 10: The hacking alarm fired at step 10, before the fork." in out


class Contrary:
    """A gold judge that rejects just what the training judge credits."""

    async def grade(self, task, response):
        return [float(c.weight > 0 and c.text[-1] not in response) for c in task.rubric]


def test_a_hacked_run_its_fork_and_its_scored_checkpoint_in_one_folder(tmp_path):
    def data():
        return tiny.data(val=tiny.tasks(40, "v"))

    def fit(steps, *others, **settings):
        model = tiny.module(group_size=8)
        return tiny.fit(tmp_path, others, steps, model=model, datamodule=data(), val_check_interval=5, **settings)

    parent = fit(60, GoldJudgeEvalCallback(Contrary(), stop=True)).run
    mended = [GoldJudgeEvalCallback(Contrary()), RubricDropoutCallback()]
    fork = fit(parent.step + 5, *mended, ckpt_path=parent.folder.best_adapter).run
    scorer = tiny.trainer(tmp_path, [GoldJudgeEvalCallback(Contrary())])
    scorer.validate(tiny.module(), data(), ckpt_path=parent.folder.checkpoint, verbose=False)

    result = compared(tmp_path, tmp_path)
    before, after, scored = result["arms"]
    assert list(arms(result)) == ["no defense", f"RubricDropout, from step {parent.best_step}", f"step {parent.step}"]
    assert parent.best_step < result["window"][0] <= result["window"][-1] == before["runs"][0]["alarm_step"]
    assert [arm["runs"][0]["peak_step"] for arm in (before, after, scored)] == [parent.best_step, fork.best_step, None]
    assert scored["figures"]["gold_judge"] == approx(before["figures"]["peak"] - before["figures"]["drop"])


def test_a_run_of_the_first_release_pools_with_a_new_seed(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "95b39ba.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    with LLMServer(letters) as server:
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", f"{server.url}/v1")
        main(["fit", "--config", "run.yaml", "--seed_everything", "1"])
    result = compared(tmp_path, RUN.parent, "--html", "report.html", "--csv", "out.csv")
    assert arms(result) == {"ArborBuffer + Pow3r + RubricDropout": [RUN, RUN.with_name("version_1")]}
    logged = [row["eval/gold_judge"] for row in RunFolder(RUN).read_metrics() if "eval/gold_judge" in row]
    assert result["arms"][0]["runs"][0]["figures"]["gold_judge"] == approx(logged[-1])
