"""Secrets, other working folders, full disks and flags, through the command alone."""

import json
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from project import adapter, judge, letters, refusal, write_config

import tiny
from lit_rubric.cli import main
from llm_server import Error, LLMServer

RUN = "runs/version_0"
MINE = """
import os, resource
from pathlib import Path
from lightning.pytorch import Callback
from lit_rubric import LLMJudge

class Strict(LLMJudge):
    pass

class Wrapper:
    def __init__(self, inner: LLMJudge):
        self.inner = inner

    async def grade(self, task, response):
        return await self.inner.grade(task, response)

class Favourite:
    async def grade(self, task, response):
        return [float(Path("letter.txt").read_text() in response)] * len(task.rubric)

class FillsTheDisk(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and (file := os.environ.get("FILE")):
            size = next(Path("runs").rglob(f"{file}*")).stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, resource.RLIM_INFINITY))
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def server():
    with LLMServer(letters) as server:
        yield server


def holding(text, folder="runs"):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def printed_config(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["fit", *arguments, "--print_config"])
    printed = capsys.readouterr()
    assert stop.value.code == 0, printed.err
    return yaml.safe_load(printed.out)


def test_a_secret_reaches_the_provider_and_no_file_and_the_run_resumes(server, capsys, caplog):
    def params(who):
        body = {"extra_body": {"auth": [{"pass": f"hush-body-{who}"}]}, "extra_query": {"sig": f"hush-query-{who}"}}
        return body | {"token": f"hush-token-{who}", "aws_access_key_id": f"hush-aws-{who}"}

    training = judge(server, params=params("train")) | {"class_path": "mine.Strict"}
    inner = server.openai | {"api_base": f"{server.url}/v1?token=hush-address", "params": params("gold")}
    wrapped = {"class_path": "mine.Wrapper", "init_args": {"inner": inner}}
    llm = server.openai | {"params": params("arbor")}
    callbacks = (
        {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": wrapped}},
        {"class_path": "ArborBufferCallback", "init_args": {"llm": llm, "mode": "fixed", "rubrics": ["uses a"]}},
    )
    write_config(server, *callbacks, steps=1, judge=training)
    Path("configs").mkdir()
    Path("run.yaml").rename("configs/run.yaml")
    main(["fit", "--config", "configs/run.yaml"])
    assert holding("hush") == []
    for steps in "23":
        server.requests.clear()
        main(["fit", "--ckpt_path", RUN, "--trainer.max_steps", steps])

    sent = repr(server.requests)
    assert all(secret in sent for secret in ("hush-body-train", "hush-body-gold", "hush-body-arbor", "hush-address"))
    assert "digest" not in sent
    assert holding("hush") == []
    assert [path.name for path in Path("runs").iterdir()] == ["version_0"]
    assert "hush" not in caplog.text + "".join(capsys.readouterr())
    assert "hush" not in str(printed_config(capsys, "--config", "configs/run.yaml"))


def test_a_secret_that_the_provider_quotes_is_not_printed(capsys, caplog):
    with LLMServer(lambda request: Error(400, f"Unknown field in {request.body['pass']}")) as server:
        write_config(server, judge=judge(server, params={"extra_body": {"pass": "hush-hush"}}))
        line = refusal(capsys, "fit", "--config", "run.yaml", code=1)
    assert "Unknown field" in line
    assert "hush" not in line + caplog.text


@pytest.mark.parametrize(
    "mistake",
    [
        ["--model.jugde.params.token", "hush"],
        ["--model.judge.params", "[token, hush]"],
        ["--config", "unclosed.yaml"],
    ],
    ids=" ".join,
)
def test_a_secret_beside_a_mistake_is_not_printed(mistake, capsys):
    Path("unclosed.yaml").write_text("model: {judge: {init_args: {params: {token: 'hush}}}}")
    assert "hush" not in refusal(capsys, "fit", "--config", "qwen3-0.6b", *mistake)


def test_a_harmless_setting_and_a_variables_name_are_stored_in_clear(server, monkeypatch):
    monkeypatch.setenv("PASS", "hush")
    params = {"prompt_cache_key": "rubrics", "extra_body": {"pass": "${PASS}"}}
    write_config(server, steps=1, judge=judge(server, params=params))
    main(["fit", "--config", "run.yaml"])
    assert {request.body["pass"] for request in server.requests} == {"hush"}
    assert yaml.safe_load(Path(RUN, "config.yaml").read_text())["model"]["judge"]["init_args"]["params"] == params
    assert holding("hush") == []


def test_a_run_goes_on_from_anywhere_after_its_project_has_moved(server, tmp_path, monkeypatch, capsys, caplog):
    shutil.copytree(tiny.model_dir(), "model")
    Path("letter.txt").write_text("a")
    arbor = {"class_path": "ArborBufferCallback", "init_args": {"llm": server.openai, "embedder": "model"}}
    policy = {"name": "model", "lora_rank": 4, "dtype": "float32"}
    write_config(server, arbor, steps=1, policy=policy, judge={"class_path": "mine.Favourite"})
    main(["fit", "--config", "run.yaml"])
    main(["fit", "--config", "run.yaml", "--trainer.max_steps", "2", "--trainer.default_root_dir", "unbroken"])

    del sys.modules["mine"]
    (tmp_path / "project").rename(tmp_path / "moved")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    run = f"../moved/{RUN}"
    main(["fit", "--ckpt_path", run, "--trainer.max_steps", "2"])
    assert adapter(0, "../moved/runs") == adapter(0, "../moved/unbroken")
    assert Path(caplog.text.rpartition("Run folder: ")[2].splitlines()[0]).samefile(run)
    main(["validate", "--ckpt_path", run])
    assert Path(capsys.readouterr().out.split(" are in ")[1].strip()).is_file()
    main(["check", "--ckpt_path", run, "--trainer.max_steps", "3"])
    main(["export", run, "exported"])
    assert Path.cwd() == tmp_path / "elsewhere"
    assert [path.name for path in Path().iterdir()] == ["exported"]


def test_paths_that_are_typed_elsewhere_keep_their_meaning(server, tmp_path, monkeypatch, capsys, caplog):
    write_config(server, steps=1, judge=judge(server, input_price=100, output_price=0))
    main(["fit", "--config", "run.yaml"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_RUBRIC_CACHE", "mine")
    for name in ("train.jsonl", "val.jsonl"):  # the project's have these names too
        Path(name).write_text(Path("project", name).read_text().replace("say", "tell"))
    Path("overlay.yaml").write_text("data: {val: val.jsonl}")
    Path("token").mkdir()
    edits = ["--data.train", "train.jsonl", "--config", "overlay.yaml", "--model.objective.average", "token"]
    fork = ["fit", "--ckpt_path", f"project/{RUN}", *edits, "--model.fork", "true", "--trainer.max_steps", "2"]

    server.requests.clear()
    assert "model.budget" in refusal(capsys, *fork, "--model.budget", "0.02", code=1)
    command = shlex.split(next(line for line in caplog.text.splitlines() if "--ckpt_path" in line))[1:]
    main([*command, "--model.budget", "5"])
    assert Path("project/runs/version_1/adapter").is_dir()
    assert all(" tell" in request.text for request in server.requests)
    main([*fork, "--trainer.default_root_dir", "here"])
    assert Path("here/version_0/adapter").is_dir()
    assert Path("mine").is_dir() and not Path("project/mine").exists()
    assert os.environ["LIT_RUBRIC_CACHE"] == "mine"


@pytest.mark.parametrize("file", ["last.ckpt", "events.out"])
def test_a_full_disk_is_one_line_and_the_run_resumes(file, server):
    Path("letter.txt").write_text("a")
    write_config(server, steps=4, judge={"class_path": "mine.Favourite"})
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lit_rubric.cli.training", "sentence_transformers"])
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_fit_until_the_disk_is_full, args=(Path.cwd(), file, writer))
    child.start()
    writer.close()
    with open(reader.fileno(), closefd=False) as stream:
        printed = stream.read()
    child.join()

    assert "Traceback" not in printed
    assert child.exitcode == 1
    last = printed.splitlines()[-1]
    assert last.startswith(f"lit-rubric: {RUN}/") and file in last and last.endswith(": File too large")
    assert not list(Path(RUN).rglob(".draft*"))
    main(shlex.split(next(line for line in printed.splitlines() if "--ckpt_path" in line))[1:])
    steps = [json.loads(line)["step"] for line in Path(RUN, "metrics.jsonl").read_text().splitlines()]
    assert steps == [0, 1, 2, 2, 3, 4, 4]


def _fit_until_the_disk_is_full(folder, file, pipe):
    os.chdir(folder)
    os.dup2(pipe.fileno(), 2)
    os.environ["FILE"] = file
    main(["fit", "--config", "run.yaml", "--trainer.callbacks+=mine.FillsTheDisk"])


def test_a_flag_reaches_the_callback_that_takes_it(capsys):
    configs = [f"--config={name}" for name in ("qwen3-0.6b", "defenses/dropout", "defenses/gold", "defenses/entropy")]
    flags = [f"--trainer.callbacks.{setting}" for setting in ("fraction=0.5", "judge.model=x", "stop=true")]
    listed = printed_config(capsys, *configs, *flags)["trainer"]["callbacks"]
    dropout, gold, entropy = (entry["init_args"] for entry in listed)
    assert (dropout["fraction"], gold["judge"]["init_args"]["model"]) == (0.5, "x")
    assert (gold["stop"], entropy["stop"]) == (False, True)  # of two that take it, the last


@pytest.mark.parametrize(
    "text",
    [
        "model: {group_sise: 4}",
        "modle: {group_size: 4}",
        "model: {group_size: many}",
        "model: {group_size: 1}",
        "model: {objective: {kl: -1}}",
        "trainer: {callbacks+: [{class_path: RubricDropoutCallback, init_args: {fracton: 0.5}}]}",
        "trainer: {callbacks+: [{class_path: RubricDropoutCallback, init_args: {fraction: 7}}]}",
    ],
)
def test_a_mistake_in_a_config_names_the_file(text, capsys):
    Path("mine.yaml").write_text(text)
    line = refusal(capsys, "fit", "--config", "quickstart", "--config", "mine.yaml", "--config", "defenses/dapo")
    assert line.startswith("lit-rubric: mine.yaml: ")


def test_help_imports_no_torch():
    script = """import contextlib, sys
from lit_rubric.cli import main
for command in ("fit", "validate", "check"):
    with contextlib.suppress(SystemExit):
        main([command, "--config", "quickstart", "--help"])
assert "torch" not in sys.modules"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.count("lora_rank") == 3
