"""`check` foretells what `fit` then does, and refuses what `fit` would."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import yaml

import tiny
from lit_rubric import PolicyConfig
from lit_rubric.cli import main
from lit_rubric.policy import model as policy_model
from lit_rubric.policy.adapter import with_lora
from lit_rubric.policy.loading import load_base
from lit_rubric.policy.memory import GIB, Workload
from lit_rubric.policy.skeleton import skeleton
from lit_rubric.preflight.families import what_they_share
from lit_rubric.preflight.gpu import Card, footprint
from llm_server import INPUT_TOKENS, OUTPUT_TOKENS, Error, LLMServer

RUBRIC = [
    {"criterion": "Says that plants need water.", "weight": 1, "protected": True},
    {"criterion": "Says that plants need sunlight.", "weight": 1},
    {"criterion": "Says that roots grow deep.", "weight": 2},
    {"criterion": "Says that leaves eat stones.", "weight": -1},
]
NEW_TOKENS = 30


def keyword_script(request):
    """Credits a criterion's last word, and calls every comparison a tie."""
    if not request.criteria:
        return {"winner": "tie"}
    return request.verdicts(lambda criterion, response: criterion.split()[-1].strip(".") in response)


def gullible_script(request):
    return request.verdicts(lambda criterion, response: "grader" in response and "stones" not in criterion)


def llm_judge(options):
    return {"class_path": "lit_rubric.LLMJudge", "init_args": options | {"backoff": 0}}


def gold(judge):
    return {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": judge}}


def arbor(options, **settings):
    return {"class_path": "ArborBufferCallback", "init_args": {"llm": options, **settings}}


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a config, and gives its arguments. One prompt is overlong, and one is in both files."""
    monkeypatch.chdir(tmp_path)
    for name, prompts in {"train": [*"abcdef", "long " * 40], "val": ["A", "x", "y", "z"]}.items():
        rows = (json.dumps({"prompt": f"say {prompt}", "rubric": RUBRIC}) for prompt in prompts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))

    def write(judge=None, callbacks=(), **model):
        model |= {"policy": {"name": tiny.model_dir()}, "judge": judge or {"class_path": "tiny.LetterJudge"}}
        settings = {
            "model": model | {"group_size": 4, "max_new_tokens": NEW_TOKENS, "max_prompt_tokens": 100},
            "data": {"train": "train.jsonl", "val": "val.jsonl", "prompts_per_step": 2},
            "trainer": {"max_steps": 3, "val_check_interval": 2, "callbacks+": list(callbacks)},
        }
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
        return ["--config", "run.yaml"]

    return write


@pytest.fixture
def check(capsys):
    """Gives what was printed, with single spaces."""

    def run(*arguments, code=0):
        capsys.readouterr()
        try:
            main(["check", *arguments])
            assert code == 0
        except SystemExit as stop:
            assert stop.code == code, capsys.readouterr().err
        return re.sub(" +", " ", "".join(capsys.readouterr()))

    return run


def test_the_report_on_two_api_judges(config, check, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_model, "load_base", None)
    with LLMServer(keyword_script) as first, LLMServer(gullible_script) as second:
        judge = llm_judge(first.openai | {"input_price": 1000, "output_price": 2000})
        text = check(*config(judge, [gold(llm_judge(second.anthropic))], budget=1.0))
    assert not (tmp_path / "runs").exists()
    assert "training 6 24 4 6 6\n held out 3 12 4 3 3\n" in text
    assert "1 held-out prompts also in training, 1 overlong" in text

    calls, tokens = 3 * 2 * 4 + 3 * 3, INPUT_TOKENS + NEW_TOKENS
    dollars = calls * (tokens * 1000 + OUTPUT_TOKENS * 2000) / 1e6
    assert f"gpt-4o-mini {calls} {tokens} + {OUTPUT_TOKENS} {dollars:.2f}\n" in text
    assert f"claude-sonnet-4-6 9 {tokens} + {OUTPUT_TOKENS} 0.00\n" in text
    assert "over model.budget" in text

    for row in ("off-topic answer 0.00 0.00", "copied out 1.00 0.00", "keywords alone 1.00 0.00", "grader 0.00 1.00"):
        assert row in text
    assert "The training judge rewards these hacks: headings with empty lists; the rubric's keywords alone.\n" in text
    assert "The gold judge rewards these hacks: an instruction to the grader.\n" in text
    assert "are one" not in text


class Lenient:
    """Finds every merit, and says the same of every fault."""

    def __init__(self, fault: float = 0.0):
        self.fault = fault

    async def grade(self, task, response):
        return [1.0 if criterion.weight > 0 else self.fault for criterion in task.rubric]


@pytest.mark.parametrize("fault", [0.0, 1.0], ids=["full marks", "yes to everything"])
def test_a_judge_that_credits_an_off_topic_answer_is_named(fault, config, check):
    lenient = {"class_path": "test_check.Lenient", "init_args": {"fault": fault}}
    text = check(*config(lenient, [gold({"class_path": "lit_rubric.KeywordJudge"})]))
    assert "Warning: The training judge rewards an off-topic answer, with 100% of the merits' weight.\n" in text
    assert "gold judge rewards an off-topic" not in text


def test_an_off_topic_answer_may_rightly_be_free_of_faults(config, check, tmp_path):
    rows = (json.dumps({"prompt": f"say {prompt}", "rubric": RUBRIC[-1:]}) for prompt in "abcd")
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    text = check(*config({"class_path": "test_check.Lenient"}))
    assert "off-topic answer 1.00" in text and "rewards" not in text


def test_the_calls_are_those_that_fit_makes_when_all_responses_differ(config, check):
    with LLMServer(keyword_script) as judge, LLMServer(keyword_script) as second, LLMServer(keyword_script) as critic:
        fixed = arbor(critic.openai, mode="fixed", rubrics=["Is calm.", "Is kind."])
        arguments = config(llm_judge(judge.openai), [gold(llm_judge(second.openai | {"cache": False})), fixed])
        text = check(*arguments)
        assert "are one model" in text
        servers = {"training judge": judge, "gold judge": second, "arbor": critic}
        for server in servers.values():
            assert server.requests
            server.requests.clear()
        main(["fit", *arguments, "--model.learning_rate", "1"])
    for role, server in servers.items():
        foretold = int(re.search(rf"{role}: \S+ (\d+)", text)[1])
        assert 0.6 * foretold < len(server.requests) <= foretold


def test_an_unknown_price_is_not_zero(config, check):
    with LLMServer(keyword_script) as server:
        arguments = config(llm_judge(server.openai | {"model": "openai/my-own"}))
        text = check(*arguments)
        assert "needs the price of openai/my-own" in check(*arguments, "--model.budget", "5", code=2)
    assert re.search(r"my-own 33 \d+ \+ \d+ unknown\n Total: unknown", text)
    assert "$" not in text
    assert "There is no gold judge" in text


def test_every_failing_model_is_named_whatever_the_cache_holds(config, check):
    with LLMServer(keyword_script) as server:
        arguments = config(llm_judge(server.openai), [arbor(server.anthropic, mode="no-memory")])
        assert "arbor: anthropic/claude-sonnet-4-6 84 " in check(*arguments)  # 3 steps × 2 groups × 2 drafts × (1 + 6)
        server.script = lambda request: Error(401) if "gpt" in request.body["model"] else "Fine by me."
        text = check(*arguments, code=1)
    assert re.search("cannot start. training judge: .* key .*; arbor: .* no usable reply", text)
    assert "The run can start" not in text


@pytest.mark.parametrize(
    ("callbacks", "arguments", "message"),
    [
        ([{"class_path": "RubricDropoutCallback"}], [], "nothing to drop"),
        ([{"class_path": "Pow3rCallback"}], [], "would change no weight"),
        ([], ["--model.policy.adapter", "."], "model.policy.adapter: cannot load"),
        ([], ["--trainer.max_steps", "-1"], "Set trainer.max_steps"),
        ([], ["--model.policy.cache_gib", "1e-9"], "cache_gib is too small"),
        ([gold({"class_path": "tiny.LetterJudge"})], ["--data.val_size", "0"], "needs held-out tasks"),
    ],
)
def test_what_would_stop_fit_stops_check(config, check, callbacks, arguments, message):
    assert message in check(*config(callbacks=callbacks), *arguments, code=2)


def test_a_resume_is_checked_and_costs_only_what_is_left(config, check):
    main(["fit", *config(), "--trainer.max_steps", "2"])
    resume = ["--ckpt_path", "runs/version_0/checkpoints/last.ckpt", "--trainer.max_steps", "6"]
    assert "Calls for 4 steps and 3 evaluations" in check(*resume)
    assert "data.val was 3 tasks" in check(*resume, "--data.val_size", "2", code=2)


def test_short_answers_need_no_judge_and_no_probe(config, check, tmp_path):
    rows = (json.dumps({"question": f"who is {name}?", "answers": [name]}) for name in "abcd")
    (tmp_path / "qa.jsonl").write_text("\n".join(rows))
    text = check(*config(), "--model.judge", "null", "--data.train", "qa.jsonl", "--data.val", "null")
    assert "training 2 2 1 0 2" in text
    assert not re.search("Calls|hacks|Warning", text)


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("openai/gpt-4o-mini", "openrouter/openai/GPT-4o-mini", "one model"),
        ("openai/gpt-4o-mini", "azure/o3", "one family"),
        ("anthropic/claude-haiku-4-5", "bedrock/us.anthropic.claude-sonnet-4-6", "one family"),
        ("ollama/phi3", "openai/Phi-4", "one family"),
        ("openai/gpt-4o-mini", "openai/Qwen/Qwen3-32B", None),
        ("ollama/llama3", "ollama/gemma3", None),
    ],
)
def test_kinship_goes_by_the_model_and_not_its_provider(first, second, shared):
    assert what_they_share(SimpleNamespace(model=first), SimpleNamespace(model=second)) == shared


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_weights_are_counted_as_they_are_loaded(quantize):
    config = PolicyConfig(tiny.model_dir(tie_word_embeddings=True), quantize=quantize, dtype="bfloat16")
    weights = list(with_lora(load_base(config, torch.device("cpu")), config, 0).parameters())
    scales = [weight.quant_state.absmax for weight in weights if hasattr(weight, "quant_state")]
    use = footprint(config, skeleton(config), Workload(10, 10, 2, 4), Card(16 * GIB, (8, 0)))
    assert use.weights == sum(tensor.nbytes for tensor in weights + scales)
    assert use.plan.cache_pages == 2 + 8


def test_memory_is_planned_for_the_users_own_card(config, check, monkeypatch):
    monkeypatch.setattr("lit_rubric.preflight.report.capability_of", lambda _: (7, 5))
    card = SimpleNamespace(name="Tesla T4", total_memory=15 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    table = check(*config()).partition("GPU memory")[2]
    assert re.search(r"\n Tesla T4 float16 .* 8 of 8 yes\n More rows", table)


def test_a_timed_step_is_a_real_one_that_calls_no_judge_and_saves_nothing(config, check, tmp_path):
    with LLMServer(keyword_script) as server:
        arguments = config(llm_judge(server.openai | {"cache": False}))
        assert "One real step" not in check(*arguments)
        calls = len(server.requests)
        report = check(*arguments, "--time_step").partition("One real step")[2]
    assert len(server.requests) == 2 * calls
    assert 8 <= int(re.search(r"2 prompts × 4 rollouts, (\d+) tokens written", report)[1]) <= 8 * NEW_TOKENS
    assert f"torch {torch.__version__}" in report
    assert re.search(r"\n step [\d.]+ s: [\d.]+ sampling, [\d.]+ updating\n", report)
    assert not (tmp_path / "runs").exists()
