"""The manual's examples run, its links lead somewhere, and it names every setting and metric."""

import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest

import manual
import tiny
from lit_rubric import GRPOModule, Objective, PolicyConfig, RubricDataModule, load_tasks
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback, RubricDropoutCallback
from lit_rubric.cli.training import RubricCLI

FITS = [
    shlex.split(line, comments=True)[2:]
    for text in manual.blocks("sh")
    for line in text.replace("\\\n", "").removeprefix("uv run ").splitlines()
    if line.startswith("lit-rubric fit --config") and "memory_file" not in line
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_users_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(manual.block("python", "class Brevity") + manual.block("python", "class Verbatim"))
    yield
    sys.modules.pop("mine", None)


def run(code):
    exec(code, names := {})
    return names


@pytest.mark.parametrize("arguments", FITS, ids=" ".join)
def test_every_fit_command_is_accepted(arguments):
    assert RubricCLI("fit", arguments).trainer.max_steps > 0


@pytest.mark.parametrize("text", manual.blocks("yaml"), ids=lambda text: "")
def test_every_config_is_accepted_and_builds_the_classes_that_it_names(text):
    Path("mine.yaml").write_text(text)
    resolved = RubricCLI("fit", ["--config", "qwen3-0.6b", "--config", "mine.yaml"]).model.launch.config_text
    assert all(name in resolved for name in re.findall(r"class_path: (?:\w+\.)*(\w+)", text))


@pytest.mark.download
def test_the_python_example_trains():
    names = run(manual.block("python", "Trainer(").replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.model_dir()))
    assert list(tiny.curve(names["module"], "eval/gold_judge")) == [0, 4]


def test_the_defense_example_shortens_the_answers(tmp_path):
    brevity = run(manual.block("python", "class Brevity"))["Brevity"](per_token=0.1)
    plain, brief = (tiny.fit(tmp_path, defenses, steps=12) for defenses in ([], [brevity]))
    assert tiny.curve(brief, "train/length")[12] < tiny.curve(plain, "train/length")[12] / 2
    assert max(tiny.curve(brief, "brevity/largest").values()) > 0.1


def test_the_judge_example_trains_from_the_current_folder(tmp_path):
    judge = RubricCLI("fit", ["--config", "quickstart", "--model.judge", "mine.Verbatim"]).model.judge
    assert tiny.fit(tmp_path, steps=1, model=tiny.module(judge=judge)).spec().judge.name == "Verbatim"


def test_the_data_examples_give_one_task():
    Path("tea.jsonl").write_text(manual.block("json", "green tea"))
    Path("tea.csv").write_text(manual.block("csv", "green tea"))
    (row,), (table,) = load_tasks("tea.jsonl"), load_tasks("tea.csv")
    assert (row.messages, row.rubric) == (table.messages, table.rubric)
    assert run(manual.block("python", "task = load_tasks"))["task"].rubric


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        tokens = manual.TOKENS[page]
        headings = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page, tokens in manual.TOKENS.items():
        for link in (child for token in tokens for child in token.children or ()):
            address = link.attrs.get("href") or link.attrs.get("src")
            if address and "://" not in address:
                name, _, anchor = address.partition("#")
                target = (page.parent / name).resolve() if name else page
                assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {address}"


def test_every_setting_and_metric_is_named(tmp_path):
    observers = [GoldJudgeEvalCallback(tiny.LetterJudge()), EntropyMonitor(), RubricDropoutCallback()]
    glossary = manual.PAGES[manual.ROOT / "docs/metrics.md"]
    tags = tiny.fit(tmp_path, observers, steps=1).latest
    assert [tag for tag in tags if not re.search(f"`({tag}|{tag.partition('/')[2]})`", glossary)] == []
    classes = (GRPOModule, PolicyConfig, Objective, RubricDataModule, *map(type, observers))
    settings = {name for kind in classes for name in inspect.signature(kind).parameters}
    assert [name for name in settings if not re.search(rf"[`.]{name}[`.]", "".join(manual.PAGES.values()))] == []
