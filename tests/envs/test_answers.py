import pytest

from lit_rubric import Task
from lit_rubric.envs.answers import answer_criterion, exact_match, token_f1


@pytest.mark.parametrize(
    ("answer", "accepted", "f1", "exact"),
    [
        ("The  Eiffel Tower!", ["eiffel tower"], 1, 1),
        ("U.S.A.", ["USA"], 1, 1),
        ("tower eiffel", ["Eiffel Tower"], 1, 0),
        ("Barack Hussein Obama", ["Obama"], 1 / 2, 0),
        ("Obama", ["Barack Obama"], 2 / 3, 0),
        ("Bora Bora Bora Bora", ["Bora Bora"], 2 / 3, 0),
        ("Bora Bora", ["Bora Bora"], 1, 1),
        ("NYC", ["New York City", "NYC", "York"], 1, 1),
        ("New York", ["York", "New York City"], 4 / 5, 0),
        ("theatre", ["atre"], 0, 0),
        ("Paris—France", ["ParisFrance"], 0, 0),
        ("Yes.", ["yes"], 1, 1),
        ("yes no", ["yes"], 0, 0),
        ("no", ["No Doubt"], 0, 0),
        ("noanswer given", ["noanswer"], 0, 0),
        ("", ["Paris"], 0, 0),
        ("the", ["Paris"], 0, 0),
    ],
)
def test_answers_are_scored_by_hotpotqas_rules(answer, accepted, f1, exact):
    assert token_f1(answer, accepted) == pytest.approx(f1)
    assert exact_match(answer, accepted) == exact


def test_the_answer_criterion_is_protected_and_names_every_answer_for_a_judge():
    criterion = answer_criterion(Task("t", (), answers=("Kraków", "Cracow")))
    assert '"Kraków" or "Cracow"' in criterion.text
    assert criterion.by_rule
    assert not criterion.droppable
