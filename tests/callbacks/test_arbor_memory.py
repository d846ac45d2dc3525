"""ARBOR's arithmetic and its memory, with no LLM."""

import json
import math
from collections import Counter

import numpy as np
import pytest

from groups import INVALID, group
from lit_rubric.callbacks.arbor import Memory, MemoryRules, storage
from lit_rubric.callbacks.arbor.memory import Retirement, Rubric
from lit_rubric.callbacks.arbor.scoring import Evidence, Trial, contrasts, edges, process_reward, ranking, win_rates
from lit_rubric.errors import InputError

RULES = MemoryRules()
NAN = math.nan


def trial(scores, outcome=(1, 1, 0, 0), rubric="a"):
    return Trial(rubric, np.array(scores, dtype=float), np.array(outcome, dtype=float))


def pool(*texts):
    return Memory(common=tuple(Rubric(text) for text in texts))


def used(memory, *steps):
    for trials in steps:
        memory = memory.record(trials, RULES).retire(RULES)
    return memory


@pytest.mark.parametrize("size", range(1, 18))
def test_edges_are_few_distinct_and_reach_every_episode(size):
    pairs = edges(group(np.arange(size)[::-1] / size), "a")
    assert len({frozenset(pair) for pair in pairs}) == len(pairs) <= math.ceil(3 * size / 2)
    degrees = Counter(episode for pair in pairs for episode in pair)
    assert all(degrees[episode] >= min(3, size - 1) for episode in range(size))
    assert {abs(a - b) for a, b in pairs} <= {1, size // 2, size - 1}


def test_ranking_leaves_out_what_cannot_be_judged_and_breaks_ties_at_random():
    orders = {
        tuple(ranking(group([0, 1, 0, NAN, 0, 0], ["a", "b", "c", "d", INVALID, " "], step=step))) for step in range(20)
    }
    assert orders == {(1, 0, 2), (1, 2, 0)}


def test_contrasts_are_the_worst_and_the_hard_negative():
    ((best, worst), (same, hard)) = contrasts(group([0.2, 1, 0.7, 1, 0]))
    assert best == same in (1, 3) and (worst, hard) == (4, 2)
    assert [worse for _, worse in contrasts(group([1, 1, 0]))] == [2]
    assert contrasts(group([0.3, 0.1 + 0.2])) == []
    assert contrasts(group([0.5, 0.5, 0], ["a", "b", INVALID])) == []
    assert contrasts(group([0, 0], [INVALID, INVALID])) == []


def test_win_rates_count_a_tie_as_half_and_a_failure_as_no_game():
    rates = win_rates(4, [(0, 1), (2, 1), (2, 3), (3, 0)], [1, 0.5, None, None])
    np.testing.assert_array_equal(rates, [1, 0.25, 0.5, NAN])


def test_correlation_is_pearson_on_values_centred_in_their_groups():
    scores, outcomes = np.random.default_rng(0).random((2, 5, 8))
    shifted = [trial(s + i, o - i) for i, (s, o) in enumerate(zip(scores, outcomes, strict=True))]
    centred = [(values - values.mean(1, keepdims=True)).ravel() for values in (scores, outcomes)]
    assert sum((t.evidence for t in shifted), Evidence()).correlation == pytest.approx(np.corrcoef(centred)[0, 1])


def test_groups_with_equal_outcomes_do_not_dilute_a_perfect_rubric():
    step = [trial([1, 1, 0, 0])] + [trial([1, 0, 1, 0], outcome=[0] * 4)] * 99
    (rubric,) = used(pool("a"), *[step] * 10).common
    assert (rubric.uses, rubric.evidence.groups, rubric.evidence.correlation) == (10, 10, 1)


def test_process_reward_is_the_mean_of_the_centred_scores():
    four = group([1, 1, 0, 0])
    trials = [trial([1, 0.5, 0.5, 0]), trial([1, 0, NAN, 0.5]), trial([NAN] * 4)]
    np.testing.assert_allclose(process_reward(four, trials, None), [0.5, -0.25, 0, -0.25])
    np.testing.assert_allclose(process_reward(four, trials, min_outcome=1), [0.375, -0.375, 0, 0])
    assert not process_reward(group([0] * 3), [trial([0.1] * 3)], None).any()


def test_silence_cannot_win_the_bonus_and_an_invalid_episode_has_none():
    reward = process_reward(group([0] * 4, ["a", "b", "", INVALID]), [trial([1, 0, NAN, NAN])], None)
    np.testing.assert_allclose(reward, [2 / 3, -1 / 3, -1 / 3, 0])


@pytest.mark.parametrize(
    ("scores", "admitted", "refused"),
    [
        ([1, 0.5, 0.5, 0], 1, 0),
        ([0, 0.5, 0.5, 1], 0, 1),
        ([1, 0, 1, 0], 0, 1),
        ([0.55, 0.55, 0.45, 0.45], 0, 1),
        ([NAN] * 4, 0, 0),
    ],
    ids=["useful", "anti-correlated", "uncorrelated", "too little variance", "never judged"],
)
def test_admission(scores, admitted, refused):
    assert Memory().admit([trial(scores)], RULES) == Memory(("a",) * admitted, admitted=admitted, refused=refused)


def test_selection_keeps_the_best_and_rotates_the_rest():
    memory, picks = used(pool("a", "b", "c", "d"), [trial([1, 1, 0, 0], rubric="c")]), []
    for _ in range(6):
        picks.append(memory.select())
        memory = used(memory, [trial([1, 0, 1, 0], [0] * 4, text) for text in picks[-1]])
    assert picks == [("c", other) for other in "abdabd"]
    newcomer = memory.consolidate(["e"], dict(zip("abcde", np.eye(5), strict=True)), RULES)
    assert newcomer.select() == ("c", "e")
    assert (Memory().select(), pool("a").select()) == ((), ("a",))


def test_retirement_needs_more_than_patience_low_variance_uses_in_a_row():
    ties, varied, unanswered = [trial([0.5] * 4)], [trial([1, 1, 0, 0])], [trial([NAN] * 4)]
    memory = used(pool("a"), *[ties] * 5, varied, *[ties] * 5, *[unanswered] * 9)
    assert memory.texts == ("a",)
    assert [(r.rubric.uses, r.reason) for r in used(memory, ties).retired] == [(12, "low_variance")]


def test_retirement_by_correlation_waits_for_evidence():
    backwards = trial([0, 0, 1, 1])
    memory = used(pool("a"), [backwards] * 7)
    assert memory.texts == ("a",)
    assert [r.reason for r in used(memory, [backwards]).retired] == ["low_correlation"]


def test_consolidation_merges_duplicates_and_respects_the_capacity():
    angles = {"old": 0, "like old": 0.5, "new": 0.6, "like new": 0.7, "other": 2, "surplus": 3}  # cos 0.555 = 0.85
    vectors = {text: np.array([np.cos(angle), np.sin(angle)]) for text, angle in angles.items()}
    rules = MemoryRules(capacity=3)
    memory = Memory(("draft",) * 8, (Rubric("old", uses=4),)).consolidate(list(angles)[1:], vectors, rules)
    assert memory == Memory((), (Rubric("old", uses=4), Rubric("new"), Rubric("other")), promoted=2, merged=2)
    assert not memory.has_room(rules)


def test_a_failed_consolidation_keeps_the_newest_drafts():
    memory = Memory(tuple("abcdefghij")).consolidate([], {}, RULES)
    assert memory.drafts == tuple("cdefghij") and memory.is_ripe(RULES)


def test_the_file_holds_the_memory_exactly(tmp_path):
    rubric = Rubric("근거를 확인한다", 3, 1, Evidence(2, 0.1 + 0.2, 1 / 3, -1e-17))
    memory = Memory(("draft",), (rubric,), (Retirement(rubric, "low_variance"),), 1, 2, 3, 4)
    storage.write(memory, tmp_path / "memory.json")
    assert storage.read(tmp_path / "memory.json") == memory
    assert [path.name for path in tmp_path.iterdir()] == ["memory.json"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2, "memory": {}}, "version"),
        ({}, "version"),
        ([], "top level"),
        ({"version": 1, "memory": {"comon": []}}, "memory.comon"),
        ({"version": 1, "memory": {"common": [{"text": "a", "evidence": {"products": NAN}}]}}, "products"),
    ],
)
def test_another_kind_of_file_is_refused_by_field(tmp_path, content, message):
    (tmp_path / "m.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"m.json .*{message}"):
        storage.read(tmp_path / "m.json")


@pytest.mark.parametrize(
    "setting", [{"min_variance": 1}, {"min_correlation": NAN}, {"patience": -1}, {"capacity": 0}, {"duplicate_at": 85}]
)
def test_rules_validate_themselves(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        MemoryRules(**setting)
