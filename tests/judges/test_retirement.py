"""Models that retire: the warnings, on a calendar that the tests set, and the way on for a run."""

import json
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import tiny
from lit_rubric import LLM
from lit_rubric.cli import main
from lit_rubric.judges import retirement
from llm_server import Error, LLMServer

OLD, LAST_DAY = "openai/gpt-4o-mini", date(2027, 1, 14)
WARNING = f"{OLD} retires on 2027-01-14, by litellm's table, which names gpt-6-luna as its successor."


@pytest.fixture
def set_today(monkeypatch):
    return lambda day: monkeypatch.setattr(retirement, "date", SimpleNamespace(today=lambda: day))


def script(request):
    return request.verdicts(lambda _, response: "a" in response) if request.criteria else {"winner": "tie"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LLMServer(script) as server:
        yield server


def config(server, judge, gold, arbor):
    """Writes a run with a model for each role, and gives its arguments."""

    def llm_judge(model):
        return {"class_path": "lit_rubric.LLMJudge", "init_args": server.openai | {"model": model}}

    rows = (json.dumps({"prompt": f"say {word}", "rubric": ["Says a."]}) for word in "abcdef")
    Path("tasks.jsonl").write_text("\n".join(rows))
    fixed = {"llm": server.openai | {"model": arbor}, "mode": "fixed", "rubrics": ["Is calm."]}
    callbacks = [
        {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": llm_judge(gold)}},
        {"class_path": "ArborBufferCallback", "init_args": fixed},
    ]
    model = {"policy": {"name": tiny.model_dir()}, "judge": llm_judge(judge), "group_size": 2, "max_new_tokens": 8}
    data = {"train": "tasks.jsonl", "val_size": 2, "prompts_per_step": 2}
    settings = {"model": model, "data": data, "trainer": {"max_steps": 1, "callbacks+": callbacks}}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return ["--config", "run.yaml"]


@pytest.mark.parametrize(("days_left", "verbs"), [(61, []), (60, ["retires"]), (0, ["retires"]), (-1, ["retired"])])
def test_the_date_is_named_when_it_is_near_or_past(set_today, days_left, verbs):
    set_today(LAST_DAY - timedelta(days_left))
    warnings = retirement.retirement_warnings([LLM(OLD), LLM(OLD)])
    assert [warning.partition(",")[0] for warning in warnings] == [f"{OLD} {verb} on 2027-01-14" for verb in verbs]


@pytest.mark.parametrize(
    ("model", "day"),
    [
        ("gpt-4o-mini", "2027-01-14"),
        ("openai/ft:gpt-4o-mini-2024-07-18:shop::a1", "2027-01-14"),
        ("azure/gpt-4o-mini", "2027-04-14"),
        ("hosted_vllm/gpt-4o-mini", None),
        ("openai/my-own", None),
        ("openai/gpt-6-luna", None),  # these two are the recipes', so a litellm that dates one fails here
        ("anthropic/claude-sonnet-4-6", None),
    ],
)
def test_the_date_is_that_of_the_models_own_provider(set_today, model, day):
    set_today(date.max)
    warnings = retirement.retirement_warnings([LLM(model)])
    assert [warning.partition(",")[0] for warning in warnings] == ([f"{model} retired on {day}"] if day else [])


@pytest.mark.parametrize("roles", [["judge"], ["gold"], ["arbor"], ["judge", "gold", "arbor"]], ids="+".join)
def test_check_and_fit_warn_once_whichever_roles_the_model_has(server, set_today, capsys, caplog, roles):
    set_today(LAST_DAY - timedelta(10))
    arguments = config(server, *(OLD if role in roles else "openai/my-own" for role in ("judge", "gold", "arbor")))
    main(["check", *arguments])
    assert capsys.readouterr().out.count(WARNING) == 1
    assert WARNING not in caplog.text
    main(["fit", *arguments])
    assert caplog.text.count(WARNING) == 1


def test_a_run_whose_judge_is_gone_is_told_why_and_goes_on_as_a_fork(server, set_today, capsys, caplog):
    set_today(LAST_DAY - timedelta(100))
    main(["fit", *config(server, OLD, "openai/my-own", "openai/my-own"), "--model.judge.cache", "false"])
    set_today(LAST_DAY + timedelta(1))
    server.script = lambda request: Error(404) if request.body["model"] == "gpt-4o-mini" else script(request)
    resume = ["--ckpt_path", "runs/version_0", "--trainer.max_steps", "2"]
    for command in ("check", "fit"):
        with pytest.raises(SystemExit, match="1"):
            main([command, *resume])
        assert (capsys.readouterr().out + caplog.text).count(f"{OLD} retired on 2027-01-14") == 1

    server.requests.clear()
    move = ["--model.judge.model", "openai/gpt-6-luna", "--model.judge.params.reasoning_effort", "none"]
    main(["fit", *resume, "--model.fork", "true", *move])
    asked = {(request.body["model"], request.body.get("reasoning_effort")) for request in server.requests}
    assert asked == {("gpt-6-luna", "none"), ("my-own", None)}
    assert Path("runs/version_1/train/step-000002.jsonl").exists()
