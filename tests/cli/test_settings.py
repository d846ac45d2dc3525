"""Settings from YAML and from flags, what a run's config keeps of them, and the help."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml
from project import gold, judge, letters, refusal, write_config

from lit_rubric.cli import help, main
from lit_rubric.cli.check import CheckCLI
from lit_rubric.cli.training import RubricCLI
from lit_rubric.run.folder import RunFolder
from llm_server import LLMServer

RUN = RunFolder(Path("runs/version_0"))
RESUME = ["fit", "--ckpt_path", str(RUN.path), "--trainer.max_steps"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def server():
    with LLMServer(letters) as server:
        yield server


def runs():
    return sorted(path.name for path in Path("runs").iterdir())


def test_the_help_names_every_setting_and_flag():
    parser = CheckCLI("check", ["--config", "quickstart"]).parser
    real = set(parser.get_defaults().keys())
    listed = {f"{group}.{name}" for group, names in help.SETTINGS.items() for name in names.split()}
    flags = {flag.removeprefix("--") for flag in help.FLAGS | help.CHECK_FLAGS}
    lightnings = {key for key in real if key.startswith("trainer.")} - listed
    assert listed | flags == real - lightnings | {"print_config", "help_all"}


@pytest.mark.parametrize(
    ("arguments", "described"),
    [(["--help_all"], "Rollouts per prompt."), (["--model.judge.help", "lit_rubric.LLMJudge"], "Seconds to wait")],
)
def test_the_longer_helps(arguments, described, capsys):
    with pytest.raises(SystemExit):
        main(["fit", *arguments])
    assert described in capsys.readouterr().out


def test_a_flag_is_not_blamed_on_a_config(capsys):
    Path("mine.yaml").write_text("model: {group_size: 4}")
    line = refusal(capsys, "fit", "--config", "quickstart", "--config", "mine.yaml", "--model.group_size", "1")
    assert line.startswith("lit-rubric: model.group_size")


def test_a_flag_passes_over_a_callback_that_is_left_out():
    arguments = ["--config", "quickstart", "--trainer.callbacks.stop", "true", "--without", "EntropyMonitor"]
    assert [one.stop for one in RubricCLI("fit", arguments).trainer.callbacks if hasattr(one, "stop")] == [True]


@pytest.mark.parametrize(
    "given",
    [
        ["--data.val", "{val: val.jsonl, bio: bio.jsonl}"],
        ["--data.val.bio", "bio.jsonl"],
        ["--config", "sets.yaml"],
        ["--data.val", "null", "--data.val.val", "val.jsonl", "--data.val.bio=bio.jsonl"],
    ],
    ids=" ".join,
)
def test_held_out_sets_by_name(given):
    Path("base.yaml").write_text("data: {val: val.jsonl}")
    Path("sets.yaml").write_text("data: {val: {val: val.jsonl, bio: bio.jsonl}}")
    saved = RubricCLI("fit", ["-c", "quickstart", "-c", "base.yaml", *given]).model.launch.config_text
    assert list(yaml.safe_load(saved)["data"]["val"].items()) == [("val", "val.jsonl"), ("bio", "bio.jsonl")]


def test_a_run_with_the_further_settings_resumes_validates_and_forks_from_its_best(server, capsys):
    write_config(server, gold(server), "EntropyMonitor", steps=2)
    Path("bio.jsonl").write_text(Path("val.jsonl").read_text().replace("say", "tell"))
    loggers = [
        {"class_path": "TensorBoardLogger", "init_args": {"save_dir": "boards"}},
        {"class_path": "CSVLogger", "init_args": {"save_dir": "tables"}},
    ]
    Path("loggers.yaml").write_text(yaml.safe_dump({"trainer": {"logger": loggers}}))
    second = "--trainer.callbacks.second_opinions.other"
    flags = ["--data.val.bio", "bio.jsonl", second, "lit_rubric.LLMJudge", f"{second}.model", "openai/gpt-4o"]
    main(["fit", "-c", "run.yaml", "-c", "loggers.yaml", *flags, f"{second}.api_base", server.openai["api_base"]])
    main([*RESUME, "4"])
    assert runs() == ["version_0"]
    assert {"eval/gold_judge", "eval_bio/gold_judge", "eval_bio/other_judge"} <= RUN.read_metrics()[-1].keys()
    assert list(Path("boards").rglob("events.*"))
    assert "eval_bio/other_judge" in next(Path("tables").rglob("metrics.csv")).read_text()

    main(["validate", "--ckpt_path", str(RUN.path)])
    printed = capsys.readouterr().out
    assert "to val are in runs/version_1/eval/step-000004.jsonl" in printed
    assert "to bio are in runs/version_1/eval_bio/step-000004.jsonl" in printed

    main(["fit", "--ckpt_path", str(RUN.best_adapter), "--trainer.max_steps", "5", "--model.schedule", "cosine"])
    fork = RunFolder(Path("runs/version_2")).read_spec()
    assert fork.forked_from and fork.settings["schedule"] == "cosine"


@pytest.mark.parametrize(
    "supplied",
    [
        ["--secrets_from", "${PASS}"],
        ["--secrets_from", "private/keys.yaml"],
        ["--model.judge.params.token", "${PASS}"],
    ],
    ids=" ".join,
)
def test_a_secret_that_was_a_flag_is_asked_for_once(supplied, server, monkeypatch, capsys):
    write_config(server, steps=1)
    main(["fit", "--config", "run.yaml", "--model.judge.params.token", "hush"])
    monkeypatch.setenv("PASS", "wrong")
    line = refusal(capsys, *RESUME, "2", "--secrets_from", "${PASS}")
    assert "digest of model.judge.params.token. Add --secrets_from" in line

    monkeypatch.setenv("PASS", "hush")
    Path("private").mkdir()
    Path("private/keys.yaml").write_text("any: hush")
    main([*RESUME, "2", *supplied])
    main([*RESUME, "3"])
    assert runs() == ["version_0"]
    assert {request.body["token"] for request in server.requests} == {"hush"}
    assert "hush" not in RUN.config.read_text()


def test_a_config_that_an_earlier_release_saved_in_clear_resumes_and_is_cleaned(server):
    write_config(server, steps=1, judge=judge(server, params={"extra_body": {"pass": "hush"}}))
    main(["fit", "--config", "run.yaml"])
    shutil.copyfile("run.yaml", RUN.config)
    for steps in "23":
        main([*RESUME, steps])
        assert "hush" not in RUN.config.read_text()
    assert runs() == ["version_0"]


def test_a_released_run_goes_on_from_another_folder_with_its_cache(server, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "95b39ba.zip", "project")
    monkeypatch.setenv("LIT_RUBRIC_CACHE", "project/cache")
    monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.openai["api_base"])
    monkeypatch.setattr("lit_rubric.judges.worker._worker", None)  # a running one has the earlier environment
    run = RunFolder(Path("project/trained/version_0"))
    main(["export", str(run.path), "exported"])
    main(["fit", "--ckpt_path", str(run.path)])
    rows = run.read_metrics()
    assert [row["step"] for row in rows] == [0, 1, 2, 2, 3, 4, 4]
    assert rows[4]["judge/arbor/cache_hits"] > rows[3]["judge/arbor/cache_hits"]
    assert sorted(path.name for path in Path().iterdir()) == ["exported", "project"]


def test_secrets_in_params_for_and_in_a_second_opinion_are_saved_as_digests_and_found_again():
    options = {"model": "openai/a", "params_for": {"openai/a": {"token": "hush-a"}, "openai/b": {"token": "hush-b"}}}
    llm = {"class_path": "lit_rubric.LLMJudge", "init_args": options}
    observer = {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": llm, "second_opinions": {"b": llm}}}
    Path("mine.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks+": [observer]}}))
    saved = RubricCLI("fit", ["-c", "qwen3-0.6b", "-c", "mine.yaml"]).model.launch.config_text
    assert "hush" not in saved
    Path("saved.yaml").write_text(saved)
    callbacks = RubricCLI("fit", ["-c", "saved.yaml"]).trainer.callbacks
    assert callbacks[0].second_opinions["b"].llm.params == {"token": "hush-a"}


def test_an_os_error_that_is_no_files_keeps_its_traceback(monkeypatch):
    def fit(arguments):
        raise BrokenPipeError(32, "the judge's own connection")

    monkeypatch.setattr("lit_rubric.cli.training.fit", fit)
    with pytest.raises(BrokenPipeError):
        main(["fit"])
