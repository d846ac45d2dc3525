"""Every API call is counted, wherever its client is held, and the budget holds wherever it is spent."""

import inspect
import json
import signal
import threading
import time

import pytest
from lightning.pytorch import Callback

import tiny
from lit_rubric import Defense, InputError, LLMJudge, RunCallback, RunStopped, background
from lit_rubric.callbacks import GoldJudgeEvalCallback
from llm_server import LLMServer

CENT_A_CALL = {"input_price": 100, "output_price": 0}


def letters(request):
    return request.verdicts(lambda criterion, response: criterion[-1] in response)


def slowly(request):
    time.sleep(0.02)
    return letters(request)


class Wrapper:
    def __init__(self, inner):
        self.judges = [inner]

    async def grade(self, task, response):
        return await self.judges[0].grade(task, response)


class SecondLook(Defense):
    def __init__(self, judge):
        self.judge = judge

    async def bonus(self, groups):
        await self.judge.grade(groups[0].task, f"a look at step {groups[0].step}")


def judge(server, **options):
    return LLMJudge(**server.openai | CENT_A_CALL | options)


def logged_dollars(run_dir):
    last = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    return {tag.split("/")[1]: value for tag, value in last.items() if tag.endswith("/dollars")}


def test_clients_inside_a_users_judge_and_defense_are_counted_each_on_its_account(tmp_path):
    with LLMServer(letters) as train, LLMServer(letters) as gold, LLMServer(letters) as own:
        callbacks = [GoldJudgeEvalCallback(Wrapper(judge(gold))), SecondLook(judge(own))]
        model = tiny.fit(tmp_path, callbacks, model=tiny.module(judge=Wrapper(judge(train))))
    billed = {"train": len(train.requests), "gold": len(gold.requests), "secondlook": len(own.requests)}
    assert logged_dollars(model.run_dir) == pytest.approx({name: calls / 100 for name, calls in billed.items()})


def test_the_budget_stops_a_wrapped_judge(tmp_path):
    with LLMServer(letters) as server, pytest.raises(RunStopped, match=r"model\.budget is \$0\.20"):
        tiny.fit(tmp_path, steps=12, model=tiny.module(judge=Wrapper(judge(server)), budget=0.2))
    assert 20 <= len(server.requests) <= 21


@pytest.mark.parametrize(("held_out", "lookahead"), [(100, 0), (1, 6)], ids=["evaluation", "lookahead"])
def test_the_budget_holds_to_within_a_call(held_out, lookahead, tmp_path):
    def fit(budget, **settings):
        model = tiny.module(judge=judge(server), budget=budget, lookahead=lookahead)
        return tiny.fit(tmp_path, steps=7, model=model, datamodule=tiny.data(val=tiny.tasks(held_out, "v")), **settings)

    with LLMServer(slowly) as server:
        with pytest.raises(RunStopped, match=r"higher --model\.budget"):
            fit(0.1)
        assert 10 <= len(server.requests) <= 11
        model = fit(100, ckpt_path=tmp_path / "version_0/checkpoints/last.ckpt")
    assert logged_dollars(model.run_dir) == pytest.approx({"train": len(server.requests) / 100})


def test_a_roomy_budget_lets_all_calls_but_the_first_run_together(tmp_path):
    together = threading.Barrier(3, timeout=30)

    def meet(request):
        if request is not server.requests[0]:
            together.wait()
        return letters(request)

    with LLMServer(meet) as server:
        tiny.fit(tmp_path, steps=0, model=tiny.module(judge=judge(server), budget=100))
    assert len(server.requests) == 4


def test_a_budget_needs_the_price_of_a_wrapped_model(tmp_path):
    with LLMServer(letters) as server, pytest.raises(InputError, match="needs the price of openai/my-own"):
        unpriced = Wrapper(LLMJudge(**server.openai | {"model": "openai/my-own"}))
        tiny.fit(tmp_path, model=tiny.module(judge=unpriced, budget=5))
    assert not server.requests


def test_what_a_crashed_run_spent_after_its_checkpoint_still_counts(tmp_path):
    class Crash(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 9:
                raise KeyboardInterrupt  # which, like a kill, saves nothing

    with LLMServer(letters) as server:
        with pytest.raises(SystemExit):
            tiny.fit(tmp_path, [Crash()], steps=10, model=tiny.module(judge=judge(server)))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning leaves it ignored
        checkpoint = tmp_path / "version_0/checkpoints/last.ckpt"
        model = tiny.fit(tmp_path, steps=10, model=tiny.module(judge=judge(server)), ckpt_path=checkpoint)
    assert logged_dollars(model.run_dir) == pytest.approx({"train": len(server.requests) / 100})


def test_a_run_that_ends_early_counts_the_calls_under_way_and_starts_no_more(tmp_path):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

        def on_fit_end(self, *_):
            threading.Timer(0.2, ending.set).start()

    def only_the_first_batch_is_quick(request):
        if not any(task.messages[0]["content"] + "\n" in request.text for task in data.batch(0).tasks):
            ending.wait(30)
        return letters(request)

    ending, data = threading.Event(), tiny.data(val=None, val_size=0)
    with LLMServer(only_the_first_batch_is_quick) as server:
        model = tiny.module(judge=judge(server, concurrency=2), lookahead=2)
        tiny.fit(tmp_path, [Stop()], steps=20, model=model, datamodule=data)
        time.sleep(0.1)
    assert len(server.requests) <= 8 + 2
    assert model.keeper.ledger.dollars == pytest.approx(len(server.requests) / 100)


def test_calls_at_a_runs_end_and_after_another_run_inside_it_are_counted(tmp_path):
    class Busy(RunCallback):
        def on_train_batch_end(self, *_):
            tiny.trainer(tmp_path / "side").validate(tiny.module(), tiny.data(), verbose=False)

        def on_run_end(self, run):
            run.report({"mine/last": len(background.run(judge(server).grade(tiny.tasks()[0], "the end")))})

    with LLMServer(letters) as server:
        model = tiny.fit(tmp_path, [Busy()], steps=2, model=tiny.module(judge=judge(server)))
    assert logged_dollars(model.run_dir) == pytest.approx({"train": (len(server.requests) - 1) / 100, "busy": 0.01})
    assert tiny.curve(model, "mine/last") == {2: 7}


def test_a_plain_function_may_wait_for_a_client_however_many_responses_there_are(tmp_path):
    class Plain:
        def grade(self, task, response):
            depths.add(len(inspect.stack(0)))
            return background.run(inner.grade(task, response))

    depths = set()
    with LLMServer(letters) as server:
        inner, data = judge(server), tiny.data(val=tiny.tasks(30, "v"))
        model = tiny.fit(tmp_path, steps=0, model=tiny.module(judge=Plain()), datamodule=data)
    assert len(depths) == 1
    assert logged_dollars(model.run_dir) == pytest.approx({"train": len(server.requests) / 100})


def test_a_fork_that_the_same_module_resumes_keeps_its_folder_and_its_spending(tmp_path):
    with LLMServer(letters) as server:
        parent = tiny.fit(tmp_path, steps=1)
        model = tiny.module(judge=judge(server), fork=True, budget=0.2)
        for source in (parent.run_dir, tmp_path / "version_1"):
            with pytest.raises(RunStopped):
                tiny.fit(tmp_path, steps=20, model=model, ckpt_path=source)
    assert len(server.requests) <= 21
