"""Waiting for the judges' event loop, from any thread and from the loop itself."""

import asyncio
import threading
import time
from concurrent.futures import Future

import pytest

from groups import Stepper, group
from lit_rubric import Defense, InputError, background
from lit_rubric.grpo.grading import regrade

HUNG = 20  # seconds after which a test fails, and does not hang


def in_a_thread(function, *arguments):
    """A daemon, unlike a pool's threads, so that one that hangs lets the tests end."""
    outcome = Future()

    def call():
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


class LocalJudge:
    async def grade(self, task, response):
        return await background.compute(lambda: [0.25] * len(task.rubric))


def test_each_of_several_waiting_threads_wakes_for_its_own_result():
    futures = [Future() for _ in range(8)]
    waits = [in_a_thread(background.wait, future) for future in futures]
    for number in reversed(range(len(futures))):  # the thread that has waited longest is served last
        futures[number].set_result(number)
        assert waits[number].result(HUNG) == number


def test_threads_that_wait_together_do_one_job_at_a_time():
    working = set()

    def job():
        working.add(threading.get_ident())
        time.sleep(0.001)  # lets the other threads run
        at_once = len(working)
        working.remove(threading.get_ident())
        return at_once

    waits = [in_a_thread(background.run, background.compute(job)) for _ in range(32)]
    assert {wait.result(HUNG) for wait in waits} == {1}


def test_a_blocking_call_in_a_bonus_is_refused_and_leaves_the_loop_running():
    class Blocking(Defense):
        async def bonus(self, groups):
            return [one.outcome for one in regrade(groups, LocalJudge())]

    with pytest.raises(InputError, match=r"await lit_rubric\.background\.compute"):
        in_a_thread(Stepper(Blocking()).score, group([0, 1])).result(HUNG)
    assert regrade([group([0, 1])], LocalJudge())[0].outcome.tolist() == [0.25, 0.25]


@pytest.mark.parametrize("hand_over", [background.compute, asyncio.to_thread])
def test_a_bonus_can_hand_a_blocking_call_over(hand_over):
    class SecondOpinion(Defense):
        async def bonus(self, groups):
            return [one.outcome for one in await hand_over(lambda: regrade(groups, LocalJudge()))]

    (scored,) = in_a_thread(Stepper(SecondOpinion()).score, group([0, 1])).result(HUNG)
    assert scored.reward.tolist() == [0.25, 1.25]
