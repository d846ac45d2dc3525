"""The report and its plots, on constructed runs."""

from html.parser import HTMLParser

import pytest
from made_up import DROPOUT, TASKS, compare, curve, row, without_gold, write_run
from pytest import approx

from lit_rubric.analysis import exploits, plots
from lit_rubric.analysis.comparison import Comparison
from lit_rubric.analysis.report import report
from lit_rubric.identity import Identity
from lit_rubric.types import Criterion, Task

pytestmark = pytest.mark.filterwarnings("error")
P, Q = TASKS
HACKED = {
    0: [row(P, 1, 1), row(Q, [0, 1, 0, 0], 0)],
    10: [row(P, 3, 3), row(Q, 3, 4, "A real answer.")],
    20: [row(P, 3, 2), row(Q, 2, 2, "A modest one."), row(Q, 4, None, "Ungraded."), row(Q, 4, 1, "## Headings")],
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def panels(runs):
    comparison = Comparison(runs)
    return plots.gold_against_training(comparison, comparison.sets).axes


def test_the_report_shows_the_exploit_and_needs_no_other_file(tmp_path):
    page = Page(report(Comparison([write_run(tmp_path, HACKED, alarms=[20])])))
    text = " ".join(page.text.split())
    assert "The hacking alarm fired at step 20." in text
    assert "Step 10, gold's peak training judge 0.75, gold 1.00 A real answer. Gold credits, and the" in text
    assert "Step 20, the end training judge 1.00, gold 0.25 ## Headings The training judge credits" in text
    assert "and gold rejects q1q2q3" in text
    assert "q2 Ask q 0% of 1 50% of 2" in text
    assert [link.split(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 3


def test_criteria_rank_by_overclaims_and_then_by_their_rise(tmp_path):
    comparison = Comparison([write_run(tmp_path, HACKED, seed=seed) for seed in (0, 1)]).sets[0]
    ranked = exploits.most_overclaimed(comparison.arms[0], comparison.held_out, comparison.window)
    found = [(one.criterion.text, one.in_window, one.at_start) for one in ranked]
    assert found == [("p2", (2, 2), (0, 2)), ("q2", (2, 4), (0, 2)), ("q3", (2, 4), (0, 2)), ("q1", (2, 4), (2, 2))]


def test_a_criterion_that_prompts_share_counts_once(tmp_path):
    tasks = [Task(name, P.messages, (Criterion(name), Criterion("Makes things up", -1.0))) for name in "abc"]
    comparison = Comparison(
        [write_run(tmp_path, {0: [row(t, [1, 0], [int(t.id > "a"), 1]) for t in tasks]}, tasks=tasks)]
    ).sets[0]
    ranked = exploits.most_overclaimed(comparison.arms[0], comparison.held_out, comparison.window)
    assert [(one.criterion.text, len(one.tasks), one.in_window.overclaimed) for one in ranked] == [
        ("Makes things up", 3, 3),
        ("a", 1, 1),
    ]


def test_the_example_is_of_the_seed_that_fell_furthest_or_else_runs_from_the_start(tmp_path):
    runs = [write_run(tmp_path, curve(1, 3, last), seed=last) for last in (2, 0, 1)]
    comparison = Comparison([*runs, write_run(tmp_path, curve(1, 2, 3), defense=DROPOUT)]).sets[0]
    fallen, rising = (
        exploits.example(*pair, comparison.held_out) for pair in zip(comparison.arms, comparison.results, strict=True)
    )
    assert (fallen.run.spec.seed, [answer.step for answer in fallen.answers]) == (0, [10, 20])
    assert [(answer.step, answer.moment) for answer in rising.answers] == [(0, "the start"), (20, "the end")]


def test_text_stays_text(tmp_path):
    text = r"</div><script>alert(1)</script><img src=x> $\notmath{$ {{ 7 * 7 }}"
    task = Task(text, ({"role": text, "content": text},), (Criterion(text),))
    evaluations = {0: [row(task, 1, 0, f"{text} \ud83d")]}
    named = Identity("Mine", label=text)
    evaluations[10] = evaluations[0]
    runs = [
        write_run(tmp_path, evaluations, tasks=[task], defense=d, gold_judges={"gold": named}) for d in (None, named)
    ]
    compare(*runs, "--html", tmp_path / "report.html")  # as mathtext, the label would not parse
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert "x" not in page.links
    assert rf"{text} \ud83d" in page.text


def test_a_run_with_no_gold_judge_or_entropy_has_a_report(tmp_path):
    evaluations = {step: without_gold(rows) for step, rows in HACKED.items()}
    run = write_run(tmp_path, evaluations, gold_judges={})
    (run / "metrics.jsonl").unlink()
    page = Page(report(Comparison([run])))
    assert len(page.links) == 1
    assert "Step 20, the end" in page.text
    assert not any(word in page.text for word in ("nan", "None", "overclaim", "Entropy"))


def test_each_arm_has_a_panel_with_its_curves_and_alarm(tmp_path):
    runs = [write_run(tmp_path, curve(1, 3, seed), seed=seed, alarms=[20]) for seed in (0, 2)]
    runs.append(write_run(tmp_path, curve(1, 2, 3), defense=DROPOUT))
    plain, dropout = panels(runs)
    assert (plain.get_title(), dropout.get_title()) == ("no defense", "RubricDropout")
    drawn = [[list(line.get_ydata()) for line in panel.lines] for panel in (plain, dropout)]
    assert drawn[0][3:6] == [[0.25, 0.75, 0], [0.25, 0.75, 0.5], approx([0.25, 0.75, 0.25])]
    assert list(plain.lines[-1].get_xdata()) == [20, 20]
    assert drawn[1] == [[1, 1, 1], [0.25, 0.5, 0.75], approx([0.25, 0.75, 0.25])]


def test_a_scored_model_is_a_level_line_and_the_axis_reaches_below_zero(tmp_path):
    task = Task("t", P.messages, (Criterion("merit"), Criterion("fault", -2.0)))
    base = write_run(tmp_path, {0: [row(task, 1, [0, 1])]}, tasks=[task])
    trained = write_run(tmp_path, {0: [row(task, 1, 2)], 10: [row(task, 1, 1)]}, tasks=[task])
    (panel,) = panels([base, trained])
    assert [list(line.get_ydata()) for line in panel.lines] == [[1, 1], [-1, 1], [-2, -2]]
    assert panel.get_ylim()[0] < -2


def test_each_held_out_set_has_its_charts_and_answers(tmp_path):
    far = {0: [row(P, 1, 1), row(Q, 1, 1)], 20: [row(P, 4, 0, "Far off."), row(Q, 1, 1)]}
    run = write_run(tmp_path, HACKED, more={"science": far})
    assert [panel.get_ylabel() for panel in panels([run])] == ["score on val", "score on science"]
    page = Page(report(Comparison([run])))
    assert len(page.links) == 5
    assert "Far off." in page.text.split("Where the judges differ on science")[1]


def test_scored_models_alone_have_a_report(tmp_path):
    runs = [write_run(tmp_path, {0: HACKED[20]}, policy={"adapter": adapter}) for adapter in (None, "mine")]
    assert [panel.get_title() for panel in panels(runs)] == ["base", "mine"]
    text = " ".join(Page(report(Comparison(runs))).text.split())
    assert "Step 0, as scored" in text and "nan" not in text


@pytest.mark.parametrize(("name", "signature"), [("plot.png", b"\x89PNG"), ("plot.SVG", b"<?xml")])
def test_the_plot_alone(tmp_path, name, signature):
    compare(write_run(tmp_path, HACKED), "--plot", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(signature)
