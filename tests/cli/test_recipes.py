"""What the shipped configs send to their models, as they stand and with a user's changes."""

from pathlib import Path

import pytest

from lit_rubric import LLM, InputError, Task, background
from lit_rubric.callbacks import ArborBufferCallback
from lit_rubric.callbacks.arbor import prompts
from lit_rubric.cli.training import RubricCLI
from lit_rubric.types import Criterion
from llm_server import INPUT_TOKENS, OUTPUT_TOKENS, LLMServer

RECIPES = ["paper-medical", "paper-science", "qwen3-0.6b", "qwen3-1.7b", "qwen3-4b-qlora"]
OVERLAYS = ["defenses/arbor", "defenses/arbor-no-memory", "defenses/fixed-rubrics"]
TASK = Task("tea", ({"role": "user", "content": "How hot?"},), (Criterion("Says 80 degrees.", 1),))
AS_SHIPPED = {"model": "gpt-6-luna", "reasoning_effort": "none", "temperature": 0}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LLMServer(lambda request: {"c1": True} if request.criteria else {"winner": "tie"}) as server:
        yield server


def call(server, name, **options):
    """Makes one call with the config's model, each option being a flag. Gives its judge or its defense."""
    where = "model.judge" if name in RECIPES else "trainer.callbacks.llm"
    flags = [f"--{where}.{key}={value}" for key, value in ({"api_base": server.url} | options).items()]
    if name in RECIPES:
        judge = RubricCLI("fit", ["--config", name, *flags]).model.judge
        assert background.run(judge.grade(TASK, "80 degrees.")) == [1]
        return judge
    trainer = RubricCLI("fit", ["--config", "qwen3-search", "--config", name, *flags]).trainer
    (arbor,) = [callback for callback in trainer.callbacks if isinstance(callback, ArborBufferCallback)]
    assert background.run(arbor.llm.ask(prompts.compare("Is calm.", TASK, "a", "b"), prompts.Comparison))
    return arbor


def sent(server):
    """The one request's settings."""
    (request,) = server.requests
    return {key: value for key, value in request.body.items() if key not in ("messages", "response_format")}


@pytest.mark.parametrize("name", RECIPES + OVERLAYS)
def test_a_paid_config_asks_for_a_strict_schema_without_reasoning_and_is_priced(server, name):
    llm = call(server, name).llm
    assert sent(server) == AS_SHIPPED
    assert server.requests[0].path == "/chat/completions"
    assert server.requests[0].body["response_format"]["json_schema"]["strict"]
    assert llm.usage.dollars == pytest.approx(llm.cost(INPUT_TOKENS, OUTPUT_TOKENS))
    assert llm.usage.dollars > 0


@pytest.mark.parametrize("name", ["qwen3-0.6b", "defenses/arbor"])
@pytest.mark.parametrize(
    "model", ["anthropic/claude-sonnet-4-6", "openai/gpt-4o-mini", "openai/my-own", "hosted_vllm/Qwen/Qwen3-8B"]
)
def test_another_model_inherits_no_params(server, name, model):
    component = call(server, name, model=model)
    assert not sent(server).keys() & {"reasoning_effort", "thinking", "output_config"}
    assert "params" not in repr(component)  # which a checkpoint must match


def test_a_users_overlay_that_names_another_model_inherits_no_params(server):
    Path("mine.yaml").write_text(
        "model: {judge: {class_path: lit_rubric.LLMJudge, init_args: {model: hosted_vllm/mine}}}"
    )
    judge = RubricCLI("fit", ["--config", "qwen3-0.6b", "--config", "mine.yaml"]).model.judge
    assert (judge.llm.model, judge.llm.params) == ("hosted_vllm/mine", {})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"params": "{max_tokens: 99}"}, AS_SHIPPED | {"max_completion_tokens": 99}),
        ({"params.max_tokens": 99}, AS_SHIPPED | {"max_completion_tokens": 99}),
        ({"params.reasoning_effort": "low"}, {"model": "gpt-6-luna", "reasoning_effort": "low"}),
        ({"model": "hosted_vllm/x", "params.reasoning_effort": "none"}, AS_SHIPPED | {"model": "x"}),
    ],
)
def test_a_users_params_add_to_the_recipes_and_win(server, options, expected):
    call(server, "qwen3-0.6b", **options)
    assert sent(server) == expected


def test_a_runs_saved_config_gives_the_same_judge(server):
    Path("saved.yaml").write_text(RubricCLI("fit", ["--config", "qwen3-0.6b"]).model.launch.config_text)
    assert "params={'reasoning_effort': 'none'}" in repr(RubricCLI("fit", ["--config", "saved.yaml"]).model.judge)


def test_params_for_another_model_cannot_hold_a_key():
    with pytest.raises(InputError, match="cannot set api_key"):
        LLM("openai/one", params_for={"openai/other": {"api_key": "sk-test"}})
