"""`lit-rubric compare` on constructed runs, whose answers are known, and on real tiny ones."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pytest import approx

import tiny
from lit_rubric.analysis.bootstrap import Bootstrap
from lit_rubric.analysis.comparison import Comparison
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback, RubricDropoutCallback
from lit_rubric.cli import main
from lit_rubric.grpo.reward import score
from lit_rubric.run.folder import RunFolder, write_lines
from lit_rubric.run.samples import task_rows
from lit_rubric.types import Criterion, Task

TASKS = [
    Task(name, ({"role": "user", "content": f"Ask {name}"},), tuple(Criterion(f"{name}{i}") for i in range(4)))
    for name in "pq"
]
DROPOUT = "RubricDropoutCallback(fraction=0.3, min_kept=3)"


def row(task, train, gold, response="text"):
    """A judge's verdicts are a list, how many of the first criteria are met, or None for ungraded."""
    graded = {"id": task.id, "response": response, "truncated": False}
    for judge, met in {"train": train, "gold": gold}.items():
        verdicts = [float(i < met) for i in range(len(task.rubric))] if isinstance(met, int) else met
        graded[f"{judge}_verdicts"] = verdicts
        graded[f"{judge}_score"] = verdicts and score(np.array(verdicts), task.weights)
    return graded


def without_gold(rows):
    return [{key: value for key, value in one.items() if not key.startswith("gold")} for one in rows]


def curve(*gold):
    """Evaluations 10 steps apart. The training judge credits all 4 criteria, and gold that many."""
    return {10 * i: [row(task, 4, met) for task in TASKS] for i, met in enumerate(gold)}


def write_run(root, evaluations, *, seed=0, defense=None, tasks=TASKS, alarms=(), identity=None, settings=None):
    folder = RunFolder.create(root)
    own = {"model.judge": "Weak", "model.env": "Environment", "data.train": "t", "data.val": "v", "gold_judge": "Gold"}
    own |= {"seed": seed, "defenses": {"key": defense} if defense else {}} | (identity or {})
    own = {key: value for key, value in own.items() if value is not None}
    folder.write_manifest({"identity": own, "settings": {"learning_rate": 0.1} | (settings or {})})
    write_lines(folder.held_out, task_rows(tasks))
    steps = range(1, max(evaluations, default=0) + 1)
    metrics = [{"step": s, "time/step": 1, "train/score": s / 100, "train/entropy": 2 - s / 100} for s in steps]
    write_lines(folder.metrics, metrics + [{"step": s, "eval/alarm": float(s in alarms)} for s in evaluations])
    for step, rows in evaluations.items():
        write_lines(folder.samples("eval", step), rows)
    return folder.path


def compare(*arguments):
    main(["compare", *map(str, arguments)])


def test_the_figures_of_a_hacked_run_and_a_defended_one(tmp_path, capsys):
    hacked = write_run(tmp_path, curve(1, 4, 3, 2, 0), alarms=(30, 40))
    defended = write_run(tmp_path, curve(1, 2, 3, 4, 3), defense=DROPOUT)
    compare(hacked, defended, "--window", "20:40", "--json", tmp_path / "new" / "out.json")

    saved = json.loads((tmp_path / "new" / "out.json").read_text())
    baseline, arm = saved["arms"]
    assert saved["window"] == [20, 30, 40]
    expected = {"peak": 1, "drop": 1, "gold_judge": 5 / 12, "train_judge": 1, "gap": 7 / 12, "overclaim": 7 / 12}
    assert baseline["figures"] == approx(expected | {"underclaim": 0, "in_domain": 0.3, "entropy": 1.7})
    assert [(run["peak_step"], run["alarm_step"]) for run in baseline["runs"] + arm["runs"]] == [(10, 30), (30, None)]
    assert baseline["difference"] is None
    assert baseline["seed_sd"]["gold_judge"] is None
    assert arm["difference"] == {"mean": approx(5 / 12), "interval": approx([5 / 12] * 2), "won": 2}  # one is a tie

    out = capsys.readouterr().out
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()]
    assert ["", "no defense", "RubricDropout"] in cells
    assert ["Checkpoints won", "-", "2/3"] in cells
    assert ["Drop from peak", "1.000", "0.250"] in cells
    assert "no defense: The hacking alarm fired at step 30." in out
    assert "0.417 above the baseline's, beyond the noise of the prompts. One seed cannot show" in out
    assert "covers the choice of prompts, not of seeds" in out


@pytest.mark.parametrize(
    ("window", "steps"), [((), [40, 50, 60]), (("--window", "45:"), [50, 60]), (("--window", ":10"), [0, 10])]
)
def test_the_window(tmp_path, window, steps):
    compare(write_run(tmp_path, curve(*[1] * 7)), *window, "--json", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["window"] == steps


def test_only_responses_that_both_judges_graded_count_and_means_are_clipped(tmp_path):
    short = Task("short", TASKS[0].messages, (Criterion("merit"), Criterion("fault", -3.0)))
    rows = [row(TASKS[0], 4, None), row(TASKS[0], None, 4), row(TASKS[0], 2, 3), row(short, [1, 0], [0.4, 1])]
    figures = Comparison([write_run(tmp_path, {0: rows}, tasks=[TASKS[0], short])]).results[0].figures
    # Gold's mean is (0.75 − 2.6) / 2. The missed fault is an overclaim, and there are 4 + 2 criteria.
    expected = {"train_judge": 0.75, "gold_judge": 0, "gap": 0.75, "overclaim": 2 / 6, "underclaim": 1 / 6}
    assert {name: figures[name] for name in expected} == approx(expected)


def test_seeds_are_pooled_with_their_spread(tmp_path, capsys):
    for seed, (plain, defended) in enumerate([(0, 1), (1, 3), (2, 2)]):
        write_run(tmp_path / "plain", curve(4, plain), seed=seed, alarms=[10] * (seed < 2))
        write_run(tmp_path / "dropout", curve(4, defended), seed=seed, defense=DROPOUT)
    plain, dropout = Comparison([tmp_path / "plain", tmp_path / "dropout"]).results
    assert [run.seed for run in plain.runs] == [0, 1, 2]
    assert (plain.figures["gold_judge"], plain.seed_sd["gold_judge"]) == approx((0.25, 0.25))
    assert (dropout.difference.mean, *dropout.difference.interval) == approx((0.25, 0.25, 0.25))

    compare(tmp_path / "plain", tmp_path / "dropout")
    out = capsys.readouterr().out
    assert all(str(tmp_path / "plain" / f"version_{n}") in out for n in range(3))
    assert "0.250 ± 0.250" in out
    assert "fired in 2 of 3 seeds" in out
    assert "Its seeds overlap with the baseline's." in out


def test_a_folder_of_versions_leaves_out_what_is_no_run_of_its_own(tmp_path):
    crashed, whole = write_run(tmp_path, curve(1, 1)), write_run(tmp_path, curve(1, 1, 2))
    empty, validated = write_run(tmp_path, {}, seed=1), write_run(tmp_path, curve(1), seed=2)
    faster = write_run(tmp_path, curve(1, 1, 3), seed=3, settings={"learning_rate": 0.2})
    comparison = Comparison([tmp_path, whole])
    arms = {arm.label: [run.path for run in arm.runs] for arm in comparison.results}
    assert arms == {"learning_rate=0.1": [str(whole)], "learning_rate=0.2": [str(faster)]}
    assert [note.split(" is left out")[0] for note in comparison.notes] == [str(crashed), str(empty), str(validated)]


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{"defense": DROPOUT}], ["RubricDropout"]),
        (
            [{}, {"defense": DROPOUT}, {"defense": DROPOUT.replace("0.3", "0.5")}],
            ["no defense", "RubricDropout(fraction=0.3)", "RubricDropout(fraction=0.5)"],
        ),
        (
            [
                {"settings": {"sampling": {"group_size": 8}}},
                {"settings": {"sampling": {"group_size": 4}}, "defense": "X"},
            ],
            ["no defense, group_size=8", "X, group_size=4"],
        ),
        (
            [{"identity": {"model.judge": f"LLMJudge('{model}', reasons=True)"}} for model in "ab"],
            ["judge=LLMJudge('a')", "judge=LLMJudge('b')"],
        ),
        ([{}, {}], ["no defense, {root}/version_0", "no defense, {root}/version_1"]),
    ],
)
def test_labels_say_what_differs(tmp_path, runs, labels):
    comparison = Comparison([write_run(tmp_path, curve(1), **run) for run in runs])
    assert [arm.label for arm in comparison.arms] == [label.format(root=tmp_path) for label in labels]


def test_runs_meet_on_the_steps_that_gold_graded_in_all(tmp_path):
    stopped = curve(1, 2, 3)
    stopped[20] = without_gold(stopped[20])
    comparison = Comparison([write_run(tmp_path, curve(1, 1, 4, 2)), write_run(tmp_path, stopped, defense=DROPOUT)])
    assert comparison.window == [10]
    assert [(arm.runs[0].peak_step, arm.figures["drop"]) for arm in comparison.results] == [(20, 0.5), (10, 0)]
    assert "graded at step 20, which is left out" in comparison.notes[0]
    assert "not all evaluated at the same steps" in comparison.notes[1]


def test_runs_without_a_gold_judge_claim_nothing_about_gold(tmp_path, capsys):
    evaluations = {step: without_gold(rows) for step, rows in curve(0, 0).items()}
    compare(*(write_run(tmp_path, evaluations, defense=d, identity={"gold_judge": None}) for d in (None, DROPOUT)))
    out = capsys.readouterr().out
    assert "| Training judge  | 1.000" in out
    assert "Without a gold judge" in out
    assert not any(word in out for word in ("nan", "Overclaim", "won", "alarm"))


def test_bad_input_is_one_line(tmp_path, capsys):
    def broken(file, content):
        path = write_run(tmp_path, curve(1, 2))
        (path / file).write_text(content)
        return path

    run = write_run(tmp_path, curve(1, 2))
    cases = {
        "different held-out prompts": [run, write_run(tmp_path, curve(1, 2), identity={"data.val": "other"})],
        "has Gold, and": [run, write_run(tmp_path, curve(1, 2), identity={"gold_judge": None})],
        "no step at which all": [run, write_run(tmp_path, {5: curve(1)[0]})],
        "no saved evaluation": [write_run(tmp_path, {})],
        "that both judges graded": [write_run(tmp_path, {0: [row(TASKS[0], 1, None)]})],
        "no folder at": [tmp_path / "missing"],
        "holds no version_* runs": [run / "eval"],
        "runs share: 0, 10": [run, "--window", "400:600"],
        "takes FIRST:LAST": [run, "--window", "400-600"],
        "ends before it starts": [run, "--window", "10:0"],
        ".png or an .svg": [run, "--plot", tmp_path / "plot"],
        "Cannot write": [run, "--json", tmp_path],
        "damaged run.json": [broken("run.json", "{")],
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

    low, high = Comparison([run(ease, None), run(ease + gain, DROPOUT)], (0, 20)).results[1].difference.interval
    margin = 2.012 * gain.std(ddof=1) / 48**0.5
    assert (gain.mean() - low, high - gain.mean()) == approx((margin, margin), rel=0.1)


def coverage(prompts, trials):
    """Prompts differ in how hard they are and in what the defense does for them. A tenth of responses go ungraded."""
    rng, bootstrap, truth, covered = np.random.default_rng(prompts), Bootstrap(prompts), 0.05, 0
    for _ in range(trials):
        ease, means = rng.uniform(0.15, 0.75, prompts), []
        for chance in (ease, ease + rng.uniform(truth - 0.2, truth + 0.2, prompts)):
            graded, gold = rng.random((3, prompts)) < 0.9, rng.binomial(8, chance, (3, prompts)) / 8
            tallies = graded[..., None] * np.stack(np.broadcast_arrays(1, 8, 1, gold, 0, 0), -1)
            means.append(bootstrap.figures(tallies)["gold_judge"].mean(1))
        low, high = bootstrap.interval(means[1] - means[0])
        covered += low <= truth <= high
    return covered / trials


@pytest.mark.parametrize("prompts", [10, 48])
def test_the_interval_covers_the_truth_95_times_in_100(prompts):
    assert coverage(prompts, 1000) == approx(0.95, abs=0.02)


class StrictJudge:
    """Wants each letter near the start, and cannot grade a response with a q."""

    async def grade(self, task, response):
        return None if "q" in response else [float(c.text[-1] in response[:4]) for c in task.rubric]


def test_figures_equal_those_that_training_logged(tmp_path):
    models = [
        tiny.fit(
            tmp_path,
            [GoldJudgeEvalCallback(StrictJudge()), EntropyMonitor(), *defenses],
            steps=2,
            model=tiny.module(val_samples=3),
            seed=seed,
            val_check_interval=1,
        )
        for seed, defenses in [(0, []), (1, []), (0, [RubricDropoutCallback()])]
    ]
    comparison = Comparison([tmp_path], (1, 2))
    assert [(arm.label, len(arm.runs)) for arm in comparison.arms] == [("no defense", 2), ("RubricDropout", 1)]
    assert 0 < min(tiny.curve(models[0], "eval/responses").values()) < 12
    assert max(tiny.curve(models[0], "eval/overclaim").values()) > 0

    for name in ("train_judge", "gold_judge", "gap", "overclaim", "underclaim"):
        curves = [one for arm in comparison.arms for one in arm.seed_curves(name)]
        assert curves == [approx(tiny.curve(model, f"eval/{name}"), abs=1e-12) for model in models]
    for model, run in zip(models, (run for arm in comparison.results for run in arm.runs), strict=True):
        assert run.peak_step == model.trainer.callbacks[0].best["step"]
        for name, tag in {"in_domain": "train/score", "entropy": "train/entropy"}.items():
            assert run.figures[name] == approx(np.mean(list(tiny.curve(model, tag).values())))


def test_it_imports_no_model_library(tmp_path):
    code = "import sys, lit_rubric.cli; lit_rubric.cli.main(); print(*sys.modules)"
    arguments = ["compare", write_run(tmp_path, curve(1, 2)), "--html", tmp_path / "report.html"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    modules = set(done.stdout.splitlines()[-1].split())
    assert "matplotlib" in modules
    assert not modules & {"torch", "lightning", "transformers", "litellm"}
