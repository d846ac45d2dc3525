"""`lit-rubric compare` on constructed runs, whose answers are known, and on real tiny ones."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from made_up import DROPOUT, GOLD, TASKS, cells, compare, compared, curve, row, without_gold, write_run
from pytest import approx

import tiny
from lit_rubric.analysis.bootstrap import Bootstrap
from lit_rubric.analysis.comparison import Comparison
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback, RubricDropoutCallback
from lit_rubric.identity import Identity
from lit_rubric.run.samples import task_rows
from lit_rubric.types import Criterion, Task

TEN = [Task(f"t{n}", TASKS[0].messages, TASKS[0].rubric) for n in range(10)]


def test_the_metrics_of_a_hacked_run_and_a_defended_one(tmp_path, capsys):
    hacked = write_run(tmp_path, curve(1, 4, 3, 2, 0), alarms=(30, 40))
    defended = write_run(tmp_path, curve(1, 2, 3, 4, 3), defense=DROPOUT)
    compare(hacked, defended, "--window", "20:40", "--json", tmp_path / "new" / "out.json")

    saved = json.loads((tmp_path / "new" / "out.json").read_text())
    baseline, arm = saved["arms"]
    assert saved["window"] == [20, 30, 40]
    expected = {"peak": 1, "drop": 1, "gold_judge": 5 / 12, "train_judge": 1, "gap": 7 / 12, "overclaim": 7 / 12}
    expected |= {"underclaim": 0, "gold_coverage": 1, "train_coverage": 1, "in_domain": 0.3, "entropy": 1.7}
    assert baseline["figures"] == approx(expected)
    assert (saved["format"], saved["prompts"], saved["gold_judge"]) == (1, 2, "Gold")
    assert [(run["peak_step"], run["alarm_step"]) for run in baseline["runs"] + arm["runs"]] == [(10, 30), (30, None)]
    assert baseline["difference"] is None
    assert baseline["seed_sd"]["gold_judge"] is None
    lead = {"mean": approx(5 / 12), "interval": approx([5 / 12] * 2), "won": 2, "checkpoints": 3}  # one is a tie
    assert arm["difference"] == lead

    out = capsys.readouterr().out
    assert ["", "no defense", "RubricDropout"] in cells(out)
    assert ["Checkpoints won", "-", "2/3"] in cells(out)
    assert ["Drop from peak", "1.000", "0.250"] in cells(out)
    assert "no defense: The hacking alarm fired at step 30." in out
    assert "0.417 above the baseline's, beyond the noise of the prompts. One seed cannot show" in out
    assert "covers the choice of prompts, not of seeds" in out


@pytest.mark.parametrize(
    ("window", "steps"), [((), [40, 50, 60]), (("--window", "45:"), [50, 60]), (("--window", ":10"), [0, 10])]
)
def test_the_window(tmp_path, window, steps):
    compare(write_run(tmp_path, curve(*[1] * 7)), *window, "--json", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["window"] == steps


def test_each_judge_covers_all_that_it_graded_and_the_gap_what_both_did(tmp_path):
    short = Task("short", TASKS[0].messages, (Criterion("merit"), Criterion("fault", -3.0)))
    rows = [row(TASKS[0], 4, None), row(TASKS[0], None, 4), row(TASKS[0], 2, 3), row(short, [1, 0], [0.4, 1])]
    metrics = Comparison([write_run(tmp_path, {0: rows}, tasks=[TASKS[0], short])]).sets[0].results[0].metrics
    expected = {"train_judge": 2.5 / 3, "gold_judge": (1 + 0.75 - 2.6) / 3, "gap": (-0.25 + 3.6) / 2}
    # The missed fault is an overclaim, and both judges graded 4 + 2 criteria.
    expected |= {"overclaim": 2 / 6, "underclaim": 1 / 6, "gold_coverage": 0.75, "train_coverage": 0.75}
    assert {name: metrics[name] for name in expected} == approx(expected)


def test_the_difference_and_the_drop_are_on_paired_prompts(tmp_path, capsys):
    whole = [row(task, 4, 0 if task is TEN[0] else 4) for task in TEN]
    without_the_hardest = [row(TEN[0], 4, None), *whole[1:]]
    baseline = write_run(tmp_path, {0: whole, 10: whole}, tasks=TEN)
    lucky = write_run(tmp_path, {0: whole, 10: without_the_hardest}, tasks=TEN, defense=DROPOUT)
    _, arm = compared(tmp_path, baseline, lucky)["arms"]
    assert (arm["figures"]["gold_judge"], arm["figures"]["drop"], arm["runs"][0]["peak_step"]) == (1, 0, 0)
    assert arm["difference"] == {"mean": 0, "interval": [0, 0], "won": 0, "checkpoints": 1}
    out = capsys.readouterr().out
    assert ["Graded by gold", "100%", "90%"] in cells(out)
    assert "Gold graded only 90% of the responses" in out


def test_a_thin_step_leaves_the_window_and_an_arm_that_is_thin_throughout_gets_no_verdict(tmp_path, capsys):
    thin = [row(task, 4, 4 if task is TEN[0] else None) for task in TEN]
    plain = curve(2, 2, 2, tasks=TEN)
    runs = [
        write_run(tmp_path, plain | changed, tasks=TEN, settings={"learning_rate": rate})
        for rate, changed in enumerate([{}, {20: thin}, {10: thin, 20: thin}])
    ]
    result = compared(tmp_path, *runs, "--window", "10:")
    assert result["window"] == [10]
    assert f"Step 20 is left out of the window: only 10% of the responses of {runs[1]}" in result["notes"][0]
    assert [arm["difference"] and arm["difference"]["mean"] for arm in result["arms"]] == [None, 0, None]
    assert "too few of its responses, or of the baseline's, to say which is better" in capsys.readouterr().out


def test_seeds_are_pooled_with_their_spread(tmp_path, capsys):
    for seed, (plain, defended) in enumerate([(0, 1), (1, 3), (2, 2)]):
        write_run(tmp_path / "plain", curve(4, plain), seed=seed, alarms=[10] * (seed < 2))
        write_run(tmp_path / "dropout", curve(4, defended), seed=seed, defense=DROPOUT)
    plain, dropout = Comparison([tmp_path / "plain", tmp_path / "dropout"]).sets[0].results
    assert [run.seed for run in plain.runs] == [0, 1, 2]
    assert (plain.metrics["gold_judge"], plain.seed_sd["gold_judge"]) == approx((0.25, 0.25))
    assert (dropout.difference.mean, *dropout.difference.interval) == approx((0.25, 0.25, 0.25))

    compare(tmp_path / "plain", tmp_path / "dropout")
    out = capsys.readouterr().out
    assert all(str(tmp_path / "plain" / f"version_{n}") in out for n in range(3))
    assert "0.250 ± 0.250" in out
    assert "fired in 2 of 3 seeds" in out
    assert "Its seeds overlap with the baseline's." in out


def test_runs_meet_on_the_steps_that_gold_graded_in_all(tmp_path):
    stopped = curve(1, 2, 3)
    stopped[20] = without_gold(stopped[20])
    comparison = Comparison([write_run(tmp_path, curve(1, 1, 4, 2)), write_run(tmp_path, stopped, defense=DROPOUT)])
    (on_set,) = comparison.sets
    assert on_set.window.steps == [10]
    assert [(arm.runs[0].peak_step, arm.metrics["drop"]) for arm in on_set.results] == [(20, 0.5), (10, 0)]
    assert "graded at step 20, which is left out" in comparison.notes[0]
    assert "not all evaluated at the same steps" in comparison.notes[1]


def test_runs_without_a_gold_judge_claim_nothing_about_gold(tmp_path, capsys):
    evaluations = {step: without_gold(rows) for step, rows in curve(0, 0).items()}
    compare(*(write_run(tmp_path, evaluations, defense=d, gold_judges={}) for d in (None, DROPOUT)))
    out = capsys.readouterr().out
    assert ["Training judge", "1.000", "1.000"] in cells(out)
    assert "Without a gold judge" in out
    assert not any(word in out for word in ("nan", "Overclaim", "won", "alarm", "by gold", "too few"))


def test_bad_input_is_one_line(tmp_path, capsys):
    def broken(file, content):
        path = write_run(tmp_path, curve(1, 2))
        (path / file).write_text(content)
        return path

    run = write_run(tmp_path, curve(1, 2))
    cases = {
        "different held-out prompts": [run, write_run(tmp_path, curve(1, 2), held_out={"val": "other"})],
        "has Gold, and": [run, write_run(tmp_path, curve(1, 2), gold_judges={})],
        "no step at which all": [run, write_run(tmp_path, {5: curve(1)[0]})],
        "no saved evaluation": [write_run(tmp_path, {})],
        "that the gold judge graded": [write_run(tmp_path, {0: [row(TASKS[0], 1, None)]})],
        "no folder at": [tmp_path / "missing"],
        "/missing.": [f"name={tmp_path / 'missing'}"],
        "holds no version_* runs": [run / "eval"],
        "runs share: 0, 10": [run, "--window", "400:600"],
        "takes FIRST:LAST": [run, "--window", "400-600"],
        "ends before it starts": [run, "--window", "10:0"],
        ".png or an .svg": [run, "--plot", tmp_path / "plot"],
        "Cannot write": [run, "--json", tmp_path],
        "run.json is damaged": [broken("run.json", "{")],
        "damaged run.json": [broken("run.json", '{"format": 2, "spec": {}}')],
        "newer lit-rubric": [broken("run.json", '{"format": 99}')],
        "step-000010.jsonl cannot be read": [broken("eval/step-000010.jsonl", '{"id": "p", "train_sc')],
        "missing required field": [broken("eval/step-000010.jsonl", '{"id": "p"}')],
        "does not match the held-out tasks": [broken("eval/tasks.jsonl", json.dumps(next(task_rows(TASKS))))],
    }
    for message, arguments in cases.items():
        with pytest.raises(SystemExit, match="2"):
            compare(*arguments)
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_the_interval_is_paired_and_as_wide_as_the_t_interval(tmp_path):
    rng = np.random.default_rng(0)
    tasks = [Task(f"t{i}", TASKS[0].messages, (Criterion("only"),)) for i in range(48)]
    ease, gain = rng.uniform(0.1, 0.8, 48), rng.normal(0.05, 0.02, 48)

    def run(gold, defense):  # each prompt scores the same at every step, so more steps must not narrow the interval
        rows = [row(task, [1.0], [value]) for task, value in zip(tasks, gold, strict=True)]
        return write_run(tmp_path, dict.fromkeys((0, 10, 20), rows), tasks=tasks, defense=defense)

    comparison = Comparison([run(ease, None), run(ease + gain, DROPOUT)], (0, 20))
    low, high = comparison.sets[0].results[1].difference.interval
    margin = 2.012 * gain.std(ddof=1) / 48**0.5
    assert (gain.mean() - low, high - gain.mean()) == approx((margin, margin), rel=0.1)


def coverage(prompts, trials):
    """Prompts differ in how hard they are and in what the defense does for them. A tenth of responses go ungraded."""
    rng, bootstrap, truth, covered = np.random.default_rng(prompts), Bootstrap(prompts), 0.05, 0
    for _ in range(trials):
        ease, scores = rng.uniform(0.15, 0.75, prompts), []
        for chance in (ease, ease + rng.uniform(truth - 0.2, truth + 0.2, prompts)):
            graded, gold = rng.random((3, prompts)) < 0.9, rng.binomial(8, chance, (3, prompts)) / 8
            scores.append(np.where(graded, gold, np.nan))
        low, high = bootstrap.interval(bootstrap.means(scores[1] - scores[0]).mean(1))
        covered += low <= truth <= high
    return covered / trials


@pytest.mark.parametrize("prompts", [10, 48])
def test_the_interval_covers_the_truth_95_times_in_100(prompts):
    assert coverage(prompts, 1000) == approx(0.95, abs=0.02)


class StrictJudge:
    """Wants each letter near the start, and cannot grade a response with a q."""

    async def grade(self, task, response):
        return None if "q" in response else [float(c.text[-1] in response[:4]) for c in task.rubric]


def test_the_metrics_equal_those_that_training_logged(tmp_path):
    models = [
        tiny.fit(
            tmp_path,
            [
                GoldJudgeEvalCallback(StrictJudge(), second_opinions={"kind": tiny.LetterJudge()}),
                EntropyMonitor(),
                *more,
            ],
            steps=2,
            model=tiny.module(val_samples=3),
            datamodule=tiny.data(val={"near": tiny.tasks(4, "v"), "far": tiny.tasks(3, "w")}),
            seed=seed,
            val_check_interval=1,
        )
        for seed, more in [(0, []), (1, []), (0, [RubricDropoutCallback()])]
    ]
    near, far = Comparison([tmp_path], (1, 2)).sets
    assert [(arm.label, len(arm.seeds)) for arm in far.arms] == [("no defense", 2), ("RubricDropout", 1)]
    assert 0 < min(tiny.curve(models[0], "eval/gold_coverage").values()) < 1
    assert max(tiny.curve(models[0], "eval/overclaim").values()) > 0

    for on_set, prefix in ((near, "eval"), (far, "eval_far")):
        for name in on_set.arms[0].seeds[0].last.metrics:
            curves = [one for arm in on_set.arms for one in arm.seed_curves(name)]
            assert curves == [approx(tiny.curve(model, f"{prefix}/{name}"), abs=1e-12) for model in models]
    for model, run in zip(models, (run for arm in near.results for run in arm.runs), strict=True):
        assert run.peak_step == model.run.best_step
        for name, tag in {"in_domain": "train/score", "entropy": "train/entropy"}.items():
            assert run.metrics[name] == approx(np.mean(list(tiny.curve(model, tag).values())))


def test_held_out_sets_are_matched_by_content_and_each_has_its_table_and_alarm(tmp_path, capsys):
    first = write_run(tmp_path, curve(1, 2), more={"science": curve(1, 0), "law": curve(0, 0)})
    swapped = {"physics": "science's tasks", "home": "val's tasks"}
    second = write_run(
        tmp_path, curve(1, 4), more={"home": curve(1, 3)}, held_out=swapped, alarms=[10], defense=DROPOUT
    )
    result = compared(tmp_path, first, second)
    leads = {one["name"]: one["arms"][1]["difference"]["mean"] for one in result["held_out"]}
    assert leads == {"val": 0.25, "science": 1}
    assert [one["arms"][1]["runs"][0]["alarm_step"] for one in result["held_out"]] == [None, 10]
    assert result["arms"] == result["held_out"][0]["arms"]
    assert result["notes"] == [f"The held-out set law, of law's tasks, is left out: {second} does not have it."]
    out = capsys.readouterr().out
    assert [line for line in cells(out) if line[:1] == ["Gold"]] == [
        ["Gold", "0.500", "0.750"],
        ["Gold", "0.000", "1.000"],
    ]
    assert "science: 2 held-out prompts" in out and "Drop, science" in out


def test_a_set_that_gold_never_graded_does_not_cost_the_others(tmp_path):
    comparison = Comparison([write_run(tmp_path, curve(1, 2), more={"science": curve(None, None)})])
    assert [one.name for one in comparison.sets] == ["val"]
    assert "The held-out set science is left out" in comparison.notes[0]


def test_a_second_opinion_has_a_row_where_its_name_means_one_judge(tmp_path, capsys):
    asked = {step: [one | {"kind_score": 0.9} for one in rows] for step, rows in curve(1, 2).items()}
    judges = {"gold": GOLD, "kind": Identity("Kind")}
    first = write_run(tmp_path, asked, gold_judges=judges)
    compare(first, write_run(tmp_path, curve(1, 2), defense=DROPOUT))
    rows = cells(capsys.readouterr().out)
    assert ["Second opinion: kind", "0.900", "-"] in rows and ["Graded by kind", "100%", "-"] in rows

    compare(first, write_run(tmp_path, asked, gold_judges=judges | {"kind": Identity("Other")}, defense=DROPOUT))
    out = capsys.readouterr().out
    assert "kind is left out" in out and "0.900" not in out


def test_the_csv_has_a_row_per_set_and_run_and_keeps_text_as_text(tmp_path):
    name = '@SUM(A1), "é"'
    baseline = write_run(tmp_path, curve(1, 4), more={"science": curve(1, 1)})
    worse = write_run(tmp_path, curve(1, 2), more={"science": curve(1, 3)}, defense=DROPOUT)
    compare(baseline, f"{name}={worse}", "--csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfheld_out,arm,run,")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        columns = ("held_out", "arm", "gold_judge", "gold_coverage", "arm_minus_baseline")
        assert [tuple(one[column] for column in columns) for one in csv.DictReader(file)] == [
            ("val", "no defense", "1.0", "1.0", ""),
            ("val", f"'{name}", "0.5", "1.0", "-0.5"),
            ("science", "no defense", "0.25", "1.0", ""),
            ("science", f"'{name}", "0.75", "1.0", "0.5"),
        ]


def test_it_imports_no_model_library(tmp_path):
    code = "import sys, lit_rubric.cli; lit_rubric.cli.main(); print(*sys.modules)"
    arguments = ["compare", write_run(tmp_path, curve(1, 2)), "--html", tmp_path / "report.html"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    modules = set(done.stdout.splitlines()[-1].split())
    assert "matplotlib" in modules
    assert not modules & {"torch", "lightning", "transformers", "litellm"}
