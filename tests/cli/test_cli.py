"""The command line, with an LLM judge over HTTP on loopback."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from project import adapter, gold, judge, letters, refusal, write_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from lit_rubric.cli import main
from lit_rubric.cli.configs import shipped_names
from lit_rubric.cli.training import RubricCLI
from lit_rubric.errors import InputError
from lit_rubric.run.folder import RunFolder
from llm_server import Error, LLMServer, flaky

RECIPES = [name for name in shipped_names() if "/" not in name]
OVERLAYS = [name for name in shipped_names() if "/" in name]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def callbacks_of(*arguments):
    return [
        repr(c)
        for c in RubricCLI("fit", arguments).trainer.callbacks
        if type(c).__module__.startswith("lit_rubric.callbacks")
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_loads_with_every_overlay(recipe):
    def classes(*names):
        return sorted(
            text.split("(")[0] for text in callbacks_of(*(word for name in names for word in ("--config", name)))
        )

    stacked = [name.rpartition(".")[2].split()[0] for name in classes(recipe, *OVERLAYS)]
    assert len(stacked) == len(set(stacked)) == 6


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_overlay_adds_one_callback(overlay):
    assert len(callbacks_of("--config", "qwen3-0.6b", f"--config={overlay}")) == 1


def test_a_later_plain_callbacks_list_cannot_silently_discard_a_defense():
    Path("mine.yaml").write_text("trainer: {callbacks: [EntropyMonitor]}")
    for later in (["--config", "mine.yaml"], ["--trainer.callbacks", "EntropyMonitor"]):
        with pytest.raises(InputError, match="would discard RubricDropoutCallback"):
            callbacks_of("--config", "qwen3-0.6b", "--config", "defenses/dropout", *later)
    for name in "RubricDropoutCallback", "lit_rubric.callbacks.RubricDropoutCallback":
        assert len(callbacks_of("--config", "quickstart", "--without", name)) == 2


@pytest.mark.parametrize("name", ["SimilarityJudge", "EntailmentJudge"])
def test_a_local_judge_does_not_inherit_the_model_of_the_judge_that_it_replaces(name):
    judge = RubricCLI("fit", ["--config", "qwen3-0.6b", "--model.judge", f"lit_rubric.{name}"]).model.judge
    assert "gpt" not in repr(judge)


def test_an_overlay_stacks_on_a_runs_own_config_and_a_recipe_replaces_it(capsys):
    with LLMServer(letters) as server:
        write_config(server, steps=1)
        main(["fit", "--config", "run.yaml", "--config", "defenses/dapo"])
        resume = ["--ckpt_path", "runs/version_0"]
        assert len(callbacks_of(*resume, "--config", "defenses/dropout")) == 2
        assert "defenses was GroupFilter" in refusal(capsys, "fit", *resume, "--config", "run.yaml")
        assert "raise trainer.max_steps" in refusal(capsys, "fit", *resume, "--model.fork", "true")


def test_a_later_callback_replaces_an_earlier_one_of_its_class():
    Path("half.yaml").write_text(
        "trainer: {callbacks+: [{class_path: RubricDropoutCallback, init_args: {fraction: 0.5}}]}"
    )
    for later in (
        ["--config", "half.yaml"],
        ["--trainer.callbacks+=RubricDropoutCallback", "--trainer.callbacks.fraction=0.5"],
    ):
        found = [text for text in callbacks_of("--config", "quickstart", *later) if "Dropout" in text]
        assert found == ["RubricDropoutCallback(fraction=0.5, min_kept=3)"]


@pytest.mark.parametrize(
    "text",
    [
        b"model:\n  learning_rate: 2e-5\n",
        b"\xef\xbb\xbfmodel:\r\n  learning_rate: 2.0e-5  \r\n\r\n",
        "# 学习率\nmodel.learning_rate: 0.00002".encode(),
        b"---\nmodel: {learning_rate: '2e-5'}",
    ],
)
def test_a_config_as_people_save_it(text):
    Path("mine.yaml").write_bytes(text)
    assert RubricCLI("fit", ["--config", "quickstart", "--config", "mine.yaml"]).model.learning_rate == 2e-5


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--config", "quickstrat"], "quickstrat"),
        (["--model.group_sise", "4"], "group_sise"),
        (["--model.group_size", "many"], "group_size"),
        (["--model.group_size", "1"], "group_size"),
        (["--model.policy.quantize", "int8"], "quantize"),
        (["--model.judge.threshold", "7"], "threshold"),
        (["--trainer.devices", "2"], "one device"),
        (["--data.train", "missing.jsonl"], "missing.jsonl"),
        (["--ckpt_path", "missing.ckpt"], "missing.ckpt"),
        (["--ckpt_path", "twice.yaml"], "not a checkpoint"),
        (["--without", "Dropout"], "Dropout"),
        (["--config", "twice.yaml"], "line 2 repeats the key model"),
        (["--config", "typo.yaml"], "fracton"),
        (["--config", "wide.yaml"], "wide.yaml"),
        (["--config", "empty.yaml"], "empty.yaml must hold settings"),
        (["--config", "level.yaml"], "level.yaml: line 1: threshold belongs under init_args"),
        (["--trainer.callbacks.fracton", "0.5"], "no callback that is listed before it takes fracton"),
        (["--trainer.callbacks.fraction", "half"], "trainer.callbacks.fraction: Expected"),
        (["--model.judge", "mine.Missing"], "model.judge: No module named 'mine'"),
        (["--trainer.val_check_interval", "0"], "val_check_interval"),
        (["--seed_everything", "-1"], "seed_everything"),
        (["--model.judge", "KeywordJudge"], "KeywordJudge. Give its full path"),
        (["--model.policy.name", "./mine"], "no folder /"),
        (["--model.policy.name", "./mine"], "/mine."),
    ],
)
def test_a_mistake_gets_one_short_line_that_names_it(arguments, named, capsys):
    Path("twice.yaml").write_text("model: {group_size: 4}\nmodel: {lookahead: 1}")
    Path("typo.yaml").write_text(
        "trainer: {callbacks+: [{class_path: RubricDropoutCallback, init_args: {fracton: 0.5}}]}"
    )
    Path("wide.yaml").write_text("model: {}", encoding="utf-16")
    Path("empty.yaml").write_text("model:")
    Path("level.yaml").write_text("model: {judge: {class_path: lit_rubric.SimilarityJudge, threshold: 0.5}}")
    line = refusal(capsys, "fit", "--config", "quickstart", *arguments)
    assert named in line
    assert len(line) < 350
    assert not Path("runs").exists()


def test_help_and_the_core_import_nothing_that_they_do_not_need():
    script = """import sys, lit_rubric.cli
assert "torch" not in sys.modules
import lit_rubric.export.folder, lit_rubric.grpo.module, lit_rubric.preflight.report
assert "lit_rubric.callbacks" not in sys.modules
import lit_rubric.cli.training
assert "litellm" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_commands_imports_are_hidden_from_the_garbage_collector_and_later_objects_are_not():
    script = """
import contextlib, gc
from lit_rubric.cli import main
for _ in range(2):
    later = []
    with contextlib.suppress(SystemExit):
        main(["compare", "--help"])
watched = {id(each) for each in gc.get_objects()}
from lit_rubric.cli.compare import compare
assert gc.isenabled() and id(compare) not in watched and id(later) in watched"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_output_that_nobody_reads_is_no_error(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "lit_rubric", "fit", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert ended.stderr == b""


def test_failed_first_attempts_leave_the_adapter_bit_identical_and_the_key_reaches_no_file(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    counts = []
    for script in (letters, flaky(letters)):
        with LLMServer(script) as server:
            write_config(server, "RubricDropoutCallback", gold(server), judge=judge(server, api_key_env="MY_KEY"))
            main(["fit", "--config", "run.yaml"])
        assert any("sk-very-secret" in str(request.headers) for request in server.requests)
        counts.append(len(server.requests))
    assert adapter(0) == adapter(1)
    assert counts[1] > 1.4 * counts[0]
    totals = RunFolder(Path("runs/version_1")).read_metrics()[-1]
    assert totals["judge/train/calls"] + totals["judge/gold/calls"] == counts[1]
    assert totals["judge/train/retries"] > totals["judge/train/failures"] == 0 < totals["judge/gold/dollars"]
    assert not any(b"very-secret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize("refused", ["/v1/chat/completions", "/v1/messages"], ids=["training", "gold"])
def test_a_refused_key_stops_the_run_in_one_line(refused, capsys):
    with LLMServer(lambda r: Error(401, "invalid key") if r.path == refused else letters(r)) as server:
        write_config(server, gold(server))
        assert "invalid key" in refusal(capsys, "fit", "--config", "run.yaml", code=1)


def test_a_budget_stops_the_run_and_the_printed_command_resumes_it(capsys, caplog):
    with LLMServer(letters) as server:
        write_config(server, judge=judge(server, input_price=100, output_price=0, cache=False), budget=0.15)
        assert "model.budget is $0.15" in refusal(capsys, "fit", "--config", "run.yaml", code=1)
        assert "Saved at step 1." in caplog.text
        command = next(line for line in caplog.text.splitlines() if "--ckpt_path" in line).split()[1:]
        main([*command, "--model.budget", "5"])
        spent = RunFolder(Path("runs/version_0")).read_metrics()[-1]["judge/train/dollars"]
        assert spent == pytest.approx(0.01 * len(server.requests))
        main(["fit", "--config", "run.yaml", "--model.budget", "null"])
    assert adapter(0) == adapter(1)


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", [0, 1])
def test_after_kill_9_the_run_resumes_bit_for_bit_and_pays_for_no_reply_twice(lookahead, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lit_rubric.cli.training", "sentence_transformers"])
    victim, kill_at, lives = None, [], []

    def script(request):
        if kill_at and len(server.requests) >= kill_at[0] and Path(checkpoint).exists():
            del kill_at[0]
            os.kill(victim.pid, signal.SIGKILL)
        return letters(request)

    checkpoint = "runs/version_0/checkpoints/last.ckpt"
    with LLMServer(script) as server:
        llm = server.openai | {"concurrency": 1}
        arbor = {
            "class_path": "ArborBufferCallback",
            "init_args": {"llm": llm, "embedder": tiny.model_dir(), "rules": {"consolidate_at": 2}},
        }
        defenses = arbor, "Pow3rCallback", "RubricDropoutCallback", "EntropyMonitor", gold(server)
        write_config(server, *defenses, steps=6, lookahead=lookahead, judge=judge(server, concurrency=1))
        main(["fit", "--config", "run.yaml", "--trainer.default_root_dir", "unbroken"])
        needed = len(server.requests)
        kill_at += [needed + needed // 5, needed + needed // 2, needed + needed * 5 // 6]
        for arguments in (["--config", "run.yaml"], *[["--ckpt_path", checkpoint]] * 3):
            victim = context.Process(target=_fit_in, args=(tmp_path, arguments))
            victim.start()
            victim.join()
            lives.append(victim.exitcode)

    assert lives == [-signal.SIGKILL] * 3 + [0]
    assert adapter(0) == adapter(0, "unbroken")
    assert len(server.requests) - 2 * needed <= 3 * 3  # those that were in flight at a kill
    rows = RunFolder(Path("runs/version_0")).read_metrics()
    assert [row["step"] for row in rows] == [0, 1, 2, 2, 3, 4, 4, 5, 6, 6]
    assert any(row.get("arbor/common") for row in rows)
    events = EventAccumulator("runs/version_0").Reload()
    assert [event.step for event in events.Scalars("train/reward")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in events.Scalars("eval/gold_judge")] == [0, 2, 4, 6]


def _fit_in(folder, arguments):
    os.chdir(folder)
    os.environ["LIT_RUBRIC_CACHE"] = str(folder / "other-cache")
    main(["fit", *arguments])
