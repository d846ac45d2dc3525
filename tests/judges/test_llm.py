"""The client's retries, limits, cache, accounts and keys, against a scripted server."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from jsonargparse import ArgumentParser
from pydantic import BaseModel

from lit_rubric import LLM, InputError, RunStopped, background
from lit_rubric.files import cache_root
from lit_rubric.judges import worker
from lit_rubric.judges.client import Usage
from lit_rubric.judges.secrets import is_harmless
from llm_server import FAULTS, Error, LLMServer, Stop

KEY = "sk-test-0123456789abcdef"
GOOD = {"value": 7}


class Number(BaseModel):
    value: int


@pytest.fixture
def cache_folder():
    return cache_root()


@pytest.fixture(params=["openai", "anthropic"])
def wire(request):
    return request.param


def client(server, wire="openai", **options):
    return LLM(**{**getattr(server, wire), "backoff": 0.001, **options})


def ask_all(llm, texts):
    async def together():
        return await asyncio.gather(*(llm.ask([{"role": "user", "content": text}], Number) for text in texts))

    return [reply and reply.value for reply in background.run(together())]


def ask(llm, text="question"):
    return ask_all(llm, [text])[0]


def in_turn(*replies):
    """Gives the replies in order, and the last from then on."""
    return lambda request: replies[min(request.attempt, len(replies)) - 1]


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("fault", [*FAULTS, Error(529), {"value": "7"}, Stop("length", '{"value": 1}')], ids=str)
def test_a_failed_attempt_is_retried_once(wire, fault):
    with LLMServer(in_turn(fault, GOOD)) as server:
        llm = client(server, wire)
        assert ask(llm) == 7
    assert (len(server.requests), llm.usage.calls, llm.usage.retries, llm.usage.failures) == (2, 2, 1, 0)


def test_retries_are_bounded_and_all_costed_and_a_failure_is_not_cached(wire, cache_folder):
    with LLMServer(in_turn({}, {}, {}, GOOD)) as server:
        llm = client(server, wire, attempts=3, input_price=1000, output_price=10_000)
        assert ask(llm) is None
        assert llm.usage.seconds > 0
        assert replace(llm.usage, seconds=0) == Usage(3, 0, 2, 1, 300, 30, pytest.approx(0.6))
        assert not files(cache_folder)
        assert ask(llm) == 7


def test_a_model_without_native_schemas_answers_through_a_tool():
    with LLMServer(in_turn(GOOD)) as server:
        assert ask(client(server, "anthropic", model="anthropic/claude-3-haiku-20240307")) == 7
    assert "tools" in server.requests[0].body


def test_a_reasoning_model_is_sent_no_temperature():
    with LLMServer(in_turn(GOOD)) as server:
        assert ask(client(server)) == ask(client(server, model="openai/o3")) == 7
    assert [request.body.get("temperature") for request in server.requests] == [0, None]


def test_a_timeout_is_retried():
    release = threading.Event()
    with LLMServer(lambda request: GOOD if request.attempt > 1 else release.wait()) as server:
        assert ask(client(server, timeout=1)) == 7
        release.set()


def test_rate_limits_use_up_no_attempts_and_retry_after_is_obeyed(wire, monkeypatch):
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))
    with LLMServer(in_turn(*[Error(429, headers={"Retry-After": "17"})] * 3, GOOD)) as server:
        assert ask(client(server, wire, attempts=1)) == 7
    assert slept == [17] * 3


def test_waits_double(monkeypatch):
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))
    with LLMServer(in_turn(*[Error(429)] * 5, GOOD)) as server:
        ask(client(server, backoff=8))
    assert all(limit / 2 <= wait <= limit for wait, limit in zip(slept, [8, 16, 32, 60, 60], strict=True))


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (Error(401, f"Incorrect API key provided: {KEY},\nor sk-test-****cdef"), "key is missing or was refused"),
        (Error(404, "The model does not exist"), "model was not found"),
        (Error(429, "insufficient_quota"), "no credit"),
        (Error(400, "Your credit balance is too low"), "no credit"),
        (Error(403, "This project may not use that model"), "may not use that model"),
        (Error(400, "invalid model ID"), "invalid model ID"),
    ],
)
def test_what_no_retry_can_mend_stops_the_run_in_one_line_without_the_key(wire, error, advice, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_PASS", KEY)
    with LLMServer(in_turn(error)) as server, pytest.raises(RunStopped, match=advice) as stop:
        ask(client(server, wire, api_key_env="JUDGE_PASS"))
    assert sum(not request.is_probe for request in server.requests) == 1
    assert "\n" not in str(stop.value)
    assert "sk-test" not in str(stop.value) + caplog.text


def test_an_unknown_provider_and_an_unset_variable_stop_the_run_before_any_request():
    with LLMServer(in_turn(GOOD)) as server:
        with pytest.raises(RunStopped, match="name its provider"):
            ask(client(server, model="no-such-model"))
        with pytest.raises(RunStopped, match="UNSET_KEY is not set"):
            ask(client(server, api_key_env="UNSET_KEY"))
    assert not server.requests


@pytest.mark.parametrize(
    ("refusal", "tries"),
    [
        (Error(400, "This model's maximum context length is 8192 tokens"), 1),
        (Error(400, "prompt is too long: 250000 tokens > 200000 maximum"), 1),
        (Error(413, "request_too_large"), 1),
        (Stop("content_filter"), 1),
        (Error(400, "something about this request"), 2),
        (Error(500), 4),
    ],
    ids=str,
)
def test_one_bad_request_is_given_up_and_the_run_goes_on(wire, refusal, tries):
    with LLMServer(lambda request: refusal if "poison" in request.text else GOOD) as server:
        llm = client(server, wire)
        assert ask_all(llm, ["a", "poison", "b"]) == [7, None, 7]
    assert llm.usage.failures == 1
    assert sum("poison" in request.text for request in server.requests) == tries


def test_a_schema_that_is_too_large_moves_into_the_prompt(wire):
    too_large = Error(400, "The compiled grammar is too large")
    with LLMServer(lambda request: too_large if request.schema else '```json\n{"value": 7}\n```') as server:
        assert ask(client(server, wire)) == 7
    assert '"value": {"type": "integer"}' in server.requests[-1].text


@pytest.mark.parametrize("error", [Error(503), Error(429)], ids=str)
def test_a_lasting_outage_stops_the_run_and_gives_nothing_up(error):
    with LLMServer(in_turn(GOOD)) as server:
        llm = client(server, patience=0.2)
        ask(llm)
        server.script = in_turn(error)
        with pytest.raises(RunStopped, match="out of service"):
            ask_all(llm, "abc")
    assert llm.usage.failures == 0


def test_a_passing_outage_loses_nothing():
    with LLMServer(in_turn(GOOD)) as server:
        llm = client(server)
        ask(llm)
        server.script = lambda _: GOOD if sum(seen.is_probe for seen in server.requests) > 6 else Error(503)
        assert ask_all(llm, "abcd") == [7] * 4


def test_a_server_that_never_answered_is_not_waited_for():
    with LLMServer(in_turn(GOOD)) as server:
        llm = client(server)
    with pytest.raises(RunStopped, match="cannot be reached"):
        ask(llm)


def test_a_model_that_mostly_fails_stops_the_run():
    with LLMServer(in_turn("I would rather not.")) as server:
        llm = client(server, attempts=1)
        assert ask_all(llm, map(str, range(100))) == [None] * 100
        with pytest.raises(RunStopped, match="most recent requests"):
            ask(llm)


def test_requests_run_together_up_to_the_limit():
    barrier, running, seen = threading.Barrier(3, timeout=30), set(), []

    def script(request):
        running.add(request.text)
        barrier.wait()
        seen.append(len(running))
        time.sleep(0.05)  # room for a fourth to arrive
        seen.append(len(running))
        running.remove(request.text)
        return GOOD

    with LLMServer(script) as server:
        assert ask_all(client(server, concurrency=3), "abcdef") == [7] * 6
    assert max(seen) == 3


def test_requests_per_minute_holds_requests_back():
    async def first_of_three(llm):
        asks = [asyncio.create_task(llm.ask([{"role": "user", "content": text}], Number)) for text in "abc"]
        await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(0.2)

    with LLMServer(in_turn(GOOD)) as server:
        asyncio.run(first_of_three(client(server, requests_per_minute=1e-4)))
    assert len(server.requests) == 1


@pytest.mark.parametrize("cache", [True, False])
def test_identical_requests_are_paid_for_once(cache, cache_folder):
    with LLMServer(in_turn(GOOD)) as server:
        llm = client(server, cache=cache)
        assert [*ask_all(llm, "aaab"), ask(llm, "a")] == [7] * 5
        assert (len(server.requests), llm.usage.cache_hits) == (2, 3)
        ask(client(server, cache=cache, concurrency=1, timeout=99), "a")
    assert (len(server.requests), len(files(cache_folder))) == ((2, 2) if cache else (3, 0))


def test_another_model_server_setting_or_schema_misses_the_cache():
    class Other(Number):
        pass

    with LLMServer(in_turn(GOOD)) as server:
        ask(client(server))
        ask(client(server, model="openai/gpt-4o"))
        ask(client(server, api_base=f"{server.url}/other"))
        ask(client(server, params={"temperature": 0.5}))
        background.run(client(server).ask([{"role": "user", "content": "question"}], Other))
    assert len(server.requests) == 5


def test_a_damaged_or_unwritable_cache_loses_no_reply(cache_folder, monkeypatch, caplog):
    with LLMServer(in_turn(GOOD)) as server:
        ask(client(server))
        (entry,) = files(cache_folder)
        entry.write_bytes(b'{"val\xff')
        assert ask(client(server)) == 7
        assert Number.model_validate_json(entry.read_text()).value == 7
        monkeypatch.setenv("LIT_RUBRIC_CACHE", str(entry))
        assert ask(client(server)) == 7
    assert "LIT_RUBRIC_CACHE" in caplog.text


def test_a_reply_is_cached_even_if_its_caller_has_left():
    arrived, release = threading.Event(), threading.Event()
    with LLMServer(lambda _: arrived.set() or (release.wait() and GOOD)) as server:
        llm = client(server)
        caller = background.submit(llm.ask([{"role": "user", "content": "question"}], Number))
        assert arrived.wait(60)
        caller.cancel()
        release.set()
        assert ask(llm) == ask(client(server)) == 7
    assert len(server.requests) == 1


def test_prices_come_from_litellm_or_the_user():
    with LLMServer(in_turn(GOOD)) as server:
        known, unknown = client(server), client(server, model="openai/home-made")
        assert ask(known) == ask(unknown) == 7
    assert known.priced and known.usage.dollars == pytest.approx(known.cost(100, 10)) and known.usage.dollars > 0
    assert (unknown.priced, unknown.cost(100, 10), unknown.usage.dollars) == (False, None, 0)
    assert LLM("openai/home-made", input_price=2, output_price=8).cost(1e6, 5e5) == 6
    assert LLM("openai/home-made", input_price=0, output_price=0).cost(1e6, 5e5) == 0


def test_the_named_key_is_sent_and_not_stored(wire, cache_folder, monkeypatch):
    monkeypatch.setenv("JUDGE_PASS", KEY)
    with LLMServer(in_turn(GOOD)) as server:
        llm = client(server, wire, api_key_env="JUDGE_PASS")
        ask(llm)
    assert KEY in str(server.requests[0].headers)
    assert KEY not in repr(vars(llm)) + files(cache_folder)[0].read_text()


def test_a_variable_in_params_or_api_base_is_read_at_each_call_and_is_not_kept(monkeypatch):
    params = {"extra_headers": {"X-Pass": "Bearer ${PASS}"}, "extra_body": {"all": ["${PASS}"]}}
    llm = LLM("openai/gpt-4o-mini", "${GATEWAY}/v1", params=params)
    with LLMServer(in_turn(GOOD)) as server:
        monkeypatch.setenv("GATEWAY", server.url)
        with pytest.raises(RunStopped, match="X-Pass names the environment variable PASS, which is not set"):
            ask(llm)
        for key in (KEY, "rotated"):
            monkeypatch.setenv("PASS", key)
            assert ask(llm, key[:2]) == ask(llm, "sk") == 7
    sent = [(request.headers["x-pass"], request.body["all"]) for request in server.requests]
    assert sent == [(f"Bearer {KEY}", [KEY]), ("Bearer rotated", ["rotated"])]
    assert llm.identity()["params"] == params
    assert KEY not in repr(vars(llm))


@pytest.mark.parametrize("text", [KEY, "${PASS}", f'{{"private": "{KEY}"}}'], ids=["as it is", "variable", "in part"])
def test_a_secret_that_the_provider_quotes_is_in_no_message(text, monkeypatch, caplog):
    monkeypatch.setenv("PASS", KEY)
    with LLMServer(in_turn(Error(400, f"{KEY} is wrong"))) as server:
        in_the_address = client(server, api_base=f"{server.url}/v1?pass={text}")
        for llm in (client(server, params={"extra_body": {"pass": text}}), in_the_address):
            with pytest.raises(RunStopped, match=r"\[key\] is wrong"):
                ask(llm)
    assert KEY not in caplog.text


def test_a_digest_is_never_sent():
    stored = LLM("openai/x", params={"extra_body": {"pass": KEY}}).identity()["params"]
    with LLMServer(in_turn(GOOD)) as server, pytest.raises(RunStopped, match="pass is the digest"):
        ask(client(server, params=stored))
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "text", "harmless"),
    [
        ("api_base", "http://127.0.0.1:8000/v1", True),
        ("api_base", "https://host/v1?api-version=2027-01-01&token=${T}", True),
        ("api_base", "https://me:${PASS}@host", False),
        ("api_base", "${GATEWAY}/v1", True),
        ("api_base", "https://host/v1?token=abc", False),
        ("api_base", "https://host/v1?abc", False),
        ("api_base", "https://abc@host", False),
        ("api_base", "https://[abc", False),
        ("api_base", "sk-abc", False),
        ("prompt_cache_key", "rubrics", True),
        ("token", "abc${REST}", False),
    ],
)
def test_what_may_be_stored_in_clear(name, text, harmless):
    assert is_harmless(name, text) == harmless


FRESH_RUN = """
import os, socket, sys
connect, socket.socket.connect = socket.socket.connect, None  # importing and constructing must not need it
from pydantic import create_model
from lit_rubric import LLM, RunStopped, background
from lit_rubric.judges import worker
llms = [LLM(model, sys.argv[1], attempts=1) for model in sys.argv[2:]]
assert worker._worker is None
socket.socket.connect = connect
for llm in llms:
    background.run(llm.ask([{"role": "user", "content": "question"}], create_model("Number", value=int)))
    os.kill(worker._worker.process.pid, 15)
assert "litellm" not in sys.modules
os.kill(os.getpid(), 9)
"""


def test_a_custom_address_gets_no_providers_key_and_the_worker_lives_as_long_as_the_run(cache_folder):
    models = ["openai/gpt-4o-mini", "anthropic/claude-sonnet-4-6", "hosted_vllm/x", "groq/x", "openrouter/a/x"]
    names = ["OPENAI", "ANTHROPIC", "HOSTED_VLLM", "GROQ", "OPENROUTER"]
    env = os.environ | {f"{name}_API_KEY": KEY for name in names} | {"ANTHROPIC_AUTH_TOKEN": KEY}
    with LLMServer(in_turn(GOOD)) as server:
        # This returns only when the worker, which shares the pipe, has left too.
        command = [sys.executable, "-c", FRESH_RUN, server.url, *models]
        run = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (-signal.SIGKILL, "")
    assert len(server.requests) == len(files(cache_folder)) == len(models)
    assert KEY not in repr(server.requests)


def test_a_dead_worker_stops_the_run_and_the_next_request_starts_another():
    with LLMServer(lambda request: GOOD if request.attempt > 1 else worker._worker.process.kill()) as server:
        llm = client(server)
        with pytest.raises(RunStopped, match="exit code"):
            ask(llm)
        assert ask(llm) == 7


@pytest.mark.parametrize(
    "options",
    [
        {"api_key_env": KEY},
        {"api_base": "localhost:8000"},
        {"params": {"api_key": KEY}},
        {"params": {"stream": True}},
        {"concurrency": 0},
        {"timeout": float("nan")},
        {"input_price": 1.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_option_is_named_and_a_key_is_not_quoted(options):
    with pytest.raises(InputError, match=next(iter(options))) as error:
        LLM("openai/gpt-4o-mini", **options)
    assert KEY not in str(error.value)


def test_it_is_configured_as_a_plain_mapping():
    def needs(llm: LLM): ...

    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(needs)
    config = parser.parse_string("llm: {model: openai/x, api_base: null, params: {max_tokens: 9}}")
    llm = parser.instantiate(parser.parse_string(parser.dump(config))).llm
    assert (llm.model, llm.params, llm.usage) == ("openai/x", {"max_tokens": 9}, Usage())
