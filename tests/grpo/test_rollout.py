"""From a task to graded episodes: turns, endings and what the judge sees."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest

import reference
import tiny
from lit_rubric import Answer, Criterion, Environment, InputError, Observation, PolicyConfig
from lit_rubric.grpo.grading import Grading
from lit_rubric.grpo.rollout import Rollouts
from lit_rubric.policy.chat import Chat
from lit_rubric.types import Batch


def chat():
    return Chat(PolicyConfig(tiny.model_dir()))


def groups(env=None, limit=20, size=8):
    policy = reference.policy()
    rollouts = Rollouts(policy, chat(), env or Environment(), tiny.LetterJudge(), limit)
    return policy, rollouts.start(Batch(0, tuple(tiny.tasks(3))), size, 0).groups()


def test_every_end_token_ends_a_sample_and_is_trained_on():
    """One of the two is also the pad token, and only the generation config names the other."""
    episodes = [episode for group in groups()[1] for episode in group.episodes]
    assert {episode.tokens[-1] for episode in episodes if not episode.truncated} == set(tiny.ENDS)
    assert any(episode.truncated for episode in episodes)
    for episode in episodes:
        assert not set(episode.tokens[:-1]) & set(tiny.ENDS)
        assert all(episode.sampled)
        assert episode.truncated == (episode.tokens[-1] not in tiny.ENDS)
        assert "<|im_end|>" not in episode.answer.text


class Echo(Environment):
    stops = ("a", "b", "c", "d")

    def step(self, task, turns, last):
        return Answer("".join(turns), stats={"turns": len(turns)}) if last else Observation("..<|im_end|>")


def test_turns_only_append_and_observations_stay_text():
    policy, played = groups(Echo(), limit=70)
    observation = chat().plain("..<|im_end|>")
    assert len(observation) == 12
    assert max(episode.answer.stats["turns"] for episode in played[0].episodes) >= 3
    for episode in played[0].episodes:
        own = np.array(episode.sampled)
        assert np.array(episode.tokens)[~own].tolist() == observation * (episode.answer.stats["turns"] - 1)
        assert len(episode.tokens) <= 70
        expected = reference.logprobs(policy, played[0].prompt, episode.tokens).detach().numpy()
        assert np.array(episode.logprobs)[own] == pytest.approx(expected[own], abs=1e-4)


def test_a_slow_tool_holds_up_only_its_own_row():
    others_done, lock = threading.Event(), threading.Lock()

    class Slow(Echo):
        remote, finished, blocked, released = True, 0, False, False

        def step(self, task, turns, last):
            with lock:
                mine, self.blocked = not (self.blocked or last), self.blocked or not last
                self.finished += last
                if self.finished == 23:
                    others_done.set()
            if mine:
                self.released = others_done.wait(20)
            return super().step(task, turns, last)

    groups(env := Slow(), limit=40)
    assert env.released


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_gradings_under_way_are_cancelled_when_sampling_fails(error):
    asked, cancelled = threading.Event(), threading.Event()

    class Slow:
        async def grade(self, task, response):
            asked.set()
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                cancelled.set()
                raise

    policy = reference.policy()
    decode = policy.engine.decode

    def fails_once_a_grading_has_begun(*arguments):
        if asked.wait(0.05):
            raise error
        return decode(*arguments)

    policy.engine.decode = fails_once_a_grading_has_begun
    with pytest.raises(error):
        Rollouts(policy, chat(), Environment(), Slow(), 200).start(Batch(0, tuple(tiny.tasks(3))), 8, 0)
    assert cancelled.wait(10)


def test_an_environment_that_never_answers_gives_invalid_episodes():
    class Endless(Echo):
        def step(self, task, turns, last):
            return Observation(".")

    assert not any(episode.answer.valid for episode in groups(Endless())[1][0].episodes)


def test_empty_invalid_and_repeated_answers_cost_no_call():
    judge, task = tiny.LetterJudge(), tiny.tasks()[0]
    answers = [Answer(" "), Answer("abc", valid=False), Answer("abz"), Answer("abz")]
    _, scores = Grading(judge).results(task, answers)
    assert scores == pytest.approx([-1 / 6, -1 / 6, 1 / 6, 1 / 6])
    assert judge.calls == 1


def test_a_rule_grades_its_criteria_and_the_judge_the_rest():
    task = replace(tiny.tasks()[0], rubric=(Criterion("has x", by_rule=True), Criterion("has a")))
    assert Grading(tiny.LetterJudge(), lambda *_: 0.5).results(task, [Answer("a")])[0].tolist() == [[0.5, 1]]
    assert Grading(tiny.LetterJudge()).results(task, [Answer("a")])[0].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("reply", "message"), [([1.0], "must give 7 verdicts"), ([2.0] * 7, "outside"), ([np.nan] * 7, "outside")]
)
def test_a_judges_malformed_verdicts_are_refused(reply, message):
    class Broken:
        async def grade(self, task, response):
            return reply

    with pytest.raises(InputError, match=message):
        Grading(Broken()).results(tiny.tasks()[0], [Answer("a")])
