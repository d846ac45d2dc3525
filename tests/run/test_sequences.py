"""Random sequences of training, killing, resuming, forking and changing settings, each in a process of its own.

SEQUENCES=100 pytest tests/run/test_sequences.py     # for a longer search
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import tiny
from lit_rubric import LLMJudge, RunStopped
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback, RubricDropoutCallback
from lit_rubric.judges import wire, worker
from lit_rubric.judges.ledger import read_journal
from lit_rubric.run.checkpoint import SavedRun
from lit_rubric.run.folder import RunFolder, is_evaluation
from llm_server import LLMServer

CONCURRENCY, CLIENTS, INTERVAL = 1, 2, 4
PRELOADED = ["lit_rubric.cli.training", "transformers.models.qwen3.modeling_qwen3", "bitsandbytes", "pytest"]


@dataclass(frozen=True)
class Life:
    """One process's settings."""

    base: str
    url: str
    lookahead: int
    steps: int = 0
    source: Path | None = None
    fork: bool = False
    learning_rate: float = 0.01
    fraction: float = 0.3
    budget: float | None = None
    dies_at_rename: int | None = None


def live(life, root):
    """Runs in the child. A call goes to the server without litellm, which takes seconds to import."""

    def complete(call):
        body = json.dumps({"model": call.model, "messages": call.messages}).encode()
        reply = json.load(urllib.request.urlopen(f"{life.url}/v1/chat/completions", body))
        return wire.Result(reply["choices"][0]["message"]["content"], input_tokens=reply["usage"]["prompt_tokens"])

    def rename_or_die(draft, path, rename=os.replace, renames=itertools.count()):  # noqa: B008
        if "cache" not in Path(path).parts and next(renames) == life.dies_at_rename:
            os.kill(os.getpid(), signal.SIGKILL)
        rename(draft, path)

    threads = ThreadPoolExecutor(8)
    worker.complete = lambda call: threads.submit(complete, call)
    worker.retirement = lambda model: threads.submit(lambda: None)
    os.replace = rename_or_die
    os.environ["LIT_RUBRIC_CACHE"] = str(root / "cache")
    train, gold = (
        LLMJudge(name, life.url, concurrency=CONCURRENCY, input_price=100, output_price=0) for name in ("train", "gold")
    )
    settings = {name: getattr(life, name) for name in ("lookahead", "fork", "learning_rate", "budget")}
    model = tiny.module({"name": life.base}, judge=train, **settings)
    callbacks = [GoldJudgeEvalCallback(gold), RubricDropoutCallback(life.fraction), EntropyMonitor()]
    options = {"ckpt_path": life.source, "val_check_interval": INTERVAL, "enable_checkpointing": False}
    try:
        tiny.fit(root / "runs", callbacks, life.steps, model=model, **options)
    except RunStopped:
        os._exit(1)


def cents(folder):
    return round(100 * sum(usage["dollars"] for usage in read_journal(folder.spending).values()))


def folders(root):
    return [RunFolder(path) for path in sorted(root.glob("runs/*"), key=lambda path: (len(path.name), path.name))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 2))))
def test_no_step_is_lost_or_doubled_and_every_dollar_is_counted(seed, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    rng, signals = random.Random(seed), {}

    def script(request):
        if number := signals.pop(server.requests.index(request), None):
            os.kill(child.pid, number)
        return request.verdicts(lambda criterion, response: criterion[-1] in response)

    with LLMServer(script) as server:
        life = kept = Life(tiny.model_dir(), server.url, lookahead=rng.randrange(3))
        run, first_step = None, 0
        endings = ["kill", "kill", "kill", "kill in a write", "SIGTERM", "budget", "finish"]
        for ending in [*rng.sample(endings, len(endings)), "finish"]:
            move = rng.choice(["resume", "resume", "resume", "change", "fork", "best"]) if run else "start"
            if move == "best" and not run.best_adapter.joinpath("adapter_config.json").exists():
                move = "resume"
            source = run and (run.best_adapter if move == "best" else run.path)
            step = SavedRun.open(source).step if run else 0
            inherited = cents(run) if move in ("resume", "change") else 0
            life = replace(
                kept,
                steps=step + rng.randint(4, 7),
                source=source,
                fork=move == "fork",
                learning_rate=kept.learning_rate * (1.5 if move == "change" else 1),
                fraction=rng.choice([0.2, 0.4]) if move in ("fork", "best") else kept.fraction,
                budget=(inherited + rng.randrange(1, 20)) / 100 if ending == "budget" else None,
                dies_at_rename=rng.randrange(24) if ending == "kill in a write" else None,
            )
            billed_before, older = len(server.requests), folders(tmp_path)
            signals.clear()
            if ending in ("kill", "SIGTERM"):
                signals[billed_before + rng.randrange(40)] = signal.SIGKILL if ending == "kill" else signal.SIGTERM
            untouched = {one.metrics: one.metrics.read_bytes() for one in older if one.metrics.exists()}

            child = context.Process(target=live, args=(life, tmp_path))
            child.start()
            child.join(120)

            killed = child.exitcode == -signal.SIGKILL
            assert killed or child.exitcode in {"SIGTERM": (0, 143), "budget": (0, 1)}.get(ending, (0,))
            assert len(folders(tmp_path)) == len(older) + (move != "resume")
            current = run if move == "resume" else folders(tmp_path)[-1]
            untouched.pop(current.metrics, None)
            assert all(path.read_bytes() == content for path, content in untouched.items())
            billed = len(server.requests) - billed_before
            if not current.checkpoint.exists():  # killed while it made its folder
                assert killed and not billed
                continue
            uncounted = billed - (cents(current) - inherited)
            assert 0 <= uncounted <= (CLIENTS * CONCURRENCY if killed else 0)
            assert life.budget is None or billed <= round(100 * life.budget) - inherited + 1

            run, kept, first_step = current, life, first_step if move == "resume" else step
            rows = run.read_metrics()
            trained = [row["step"] for row in rows if not is_evaluation(row)]
            evaluated = [row["step"] for row in rows if is_evaluation(row)]
            assert trained == list(range(first_step + 1, first_step + 1 + len(trained)))
            assert evaluated == sorted(set(evaluated))
            saved = SavedRun.open(run.path)
            assert saved.step == first_step + len(trained) or (killed and saved.step < first_step + len(trained))
            if child.exitcode == 0:
                assert saved.step == life.steps
                assert {first_step, *range(first_step + -first_step % INTERVAL, life.steps, INTERVAL), life.steps} <= {
                    *evaluated
                }
                assert (run.sample_steps("train"), run.sample_steps("eval")) == (trained, evaluated)
                history = saved.checkpoint["callbacks"]["GoldJudgeEvalCallback"]["history"]["eval"]
                assert [past["step"] for past in history] == evaluated
                assert round(100 * sum(v for tag, v in rows[-1].items() if tag.endswith("/dollars"))) == cents(run)
