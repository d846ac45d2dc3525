"""What tells components apart, and what resuming makes of it."""

import json
import re
from argparse import Namespace
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

import pytest
import torch

import tiny
from lit_rubric import Defense, InputError, LLMJudge, SimilarityJudge
from lit_rubric.callbacks import Pow3rCallback, RubricDropoutCallback
from lit_rubric.identity import identify


class Kept(Defense):
    def __init__(self, strength, mode: Literal["soft", "hard"] = "soft"):
        self.strength, self._mode = strength, mode


class Transformed(Defense):
    def __init__(self, strength):
        self.double = 2 * strength


class Labelled(Kept):
    def __repr__(self):
        return f"Labelled({self.strength})"


class Wrapping:
    def __init__(self, model):
        self.inner = LLMJudge(model)


class Extended(LLMJudge):
    def __init__(self, votes, **options):
        super().__init__("openai/a", **options)
        self.votes = votes


class Passing(RubricDropoutCallback):
    def __init__(self, *arguments):
        super().__init__(*arguments)


@dataclass
class WithKey:
    key: str

    async def grade(self, task, response):
        return [0.0] * len(task.rubric)


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (Kept, 0.1, 0.9),
        (Kept, {"a": [1, 2]}, {"a": [1, 3]}),
        (Kept, list(range(99)), list(range(100))),
        (Kept, len, max),
        (Kept, float("nan"), float("inf")),
        (Kept, re.compile("a"), re.compile("b")),
        (Kept, torch.tensor([0.1]), torch.tensor([0.9])),
        (Kept, partial(round, ndigits=1), partial(round, ndigits=2)),
        (Kept, Namespace(size=1), Namespace(size=2)),
        (Transformed, 0.1, 0.9),
        (Wrapping, "openai/a", "openai/b"),
        (Extended, 1, 3),
        (Passing, 0.1, 0.2),
        (WithKey, "sk-one", "sk-other"),
    ],
)
def test_constructor_arguments_tell_components_apart(kind, one, other):
    assert identify(kind(one)).matches(identify(kind(one)))
    assert identify(kind(one)).settings != identify(kind(other)).settings
    stored = asdict(identify(kind(one)))
    assert json.loads(json.dumps(stored)) == stored


def test_how_and_where_a_judge_runs_is_no_part_of_it():
    assert identify(LLMJudge("openai/a")) == identify(LLMJudge("openai/a", "http://127.0.0.1:9", concurrency=1))
    assert identify(SimilarityJudge()) == identify(SimilarityJudge(device="cuda"))
    assert identify(Extended(1)) == identify(Extended(1, timeout=5))


def test_a_users_text_is_concealed_unless_it_is_one_of_a_few_choices(tmp_path):
    assert str(identify(Kept(0.5, "hard"))) == "Kept(strength=0.5, mode=hard)"
    tiny.fit(tmp_path, [Kept({"token": ["sk-secret"]})], steps=1, model=tiny.module(judge=WithKey("sk-secret")))
    assert not any(b"sk-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_other_arguments_are_refused_on_resume_but_fork_if_the_repr_says_that_they_do_not_matter(tmp_path, caplog):
    plain, labelled = (tiny.fit(tmp_path, [kind(0.1)], steps=1).run_dir for kind in (Kept, Labelled))
    with pytest.raises(InputError, match=r"was Kept\(strength=0.1, mode=soft\) and is now Kept\(strength=0.9"):
        tiny.fit(tmp_path, [Kept(0.9)], ckpt_path=plain)
    with pytest.raises(InputError, match=r"was Labelled\(0.1\) and is now Labelled\(0.9\)"):
        tiny.fit(tmp_path, [Labelled(0.9)], ckpt_path=labelled)
    assert tiny.fit(tmp_path, [Labelled(0.1, "hard")], ckpt_path=labelled).run_dir != labelled
    assert "mode=soft) and is now Labelled(strength=0.1, mode=hard)" in caplog.text


class Counting(Defense):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(trainer.global_step)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_second_fit_with_the_same_callbacks_starts_fresh(tmp_path):
    callbacks = [Pow3rCallback(), Counting()]
    first, second = (tiny.fit(tmp_path, callbacks, steps=6) for _ in range(2))
    assert tiny.same_weights(first, second)
    assert callbacks[1].seen == [1, 2, 3, 4, 5, 6]
