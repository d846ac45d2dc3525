"""An export, loaded as its card says, is the policy that was trained."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from lightning.pytorch import Callback
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import lit_rubric.export.folder
import tiny
from lit_rubric import Defense, LLMJudge, identify
from lit_rubric.callbacks import GoldJudgeEvalCallback, RubricDropoutCallback
from lit_rubric.cli import main
from lit_rubric.export.model_card import model_card
from lit_rubric.run.checkpoint import SavedRun

TOKENS = torch.arange(3, 27)[None]


class PeakedJudge:
    """Scores 0.9 in the second evaluation of four responses, and 0.2 in the others."""

    calls = 0

    async def grade(self, task, response):
        self.calls += 1
        return [(0.9 if 4 < self.calls <= 8 else 0.2) * (criterion.weight > 0) for criterion in task.rubric]


class LogitsByStep(Callback):
    def __init__(self):
        self.at = {}

    def on_validation_end(self, trainer, module):
        self.at[trainer.global_step] = logits(module.policy.model)


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


def export(source, out, *options):
    main(["export", str(source), str(out), *options])
    return out


def as_the_card_says(out):
    """Runs the card's own code, and gives its model."""
    (code,) = [token.content for token in MarkdownIt().parse(card(out)) if token.type == "fence"]
    names = {}
    with contextlib.chdir(out.parent):
        exec(code, names)
    return names["model"]


def card(out):
    return (out / "README.md").read_text(encoding="utf-8")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        export(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Four steps, of which step 2 is the best by gold. Gives the module and the logits at steps 0, 2 and 4."""
    watcher = LogitsByStep()
    callbacks = [RubricDropoutCallback(0.25), GoldJudgeEvalCallback(PeakedJudge()), watcher]
    return tiny.fit(tmp_path_factory.mktemp("runs"), callbacks, 4, val_check_interval=2), watcher.at


@pytest.mark.parametrize("merge", [[], ["--merge"]])
@pytest.mark.parametrize(("choice", "step"), [([], 4), (["--best"], 2)])
def test_the_last_and_the_best_come_with_their_own_logits_and_scores(run, tmp_path, choice, step, merge):
    module, at = run
    out = export(module.run_dir, tmp_path / "new" / "out", *choice, *merge)
    assert not torch.allclose(at[2], at[4], atol=0.01)
    plain = AutoModelForCausalLM if merge else AutoPeftModelForCausalLM
    for model in (as_the_card_says(out), plain.from_pretrained(out)):
        torch.testing.assert_close(logits(model), at[step], atol=1e-4, rtol=0)
    assert (out / "adapter_config.json").exists() != bool(merge)
    for name, tag in (("Gold judge", "eval/gold_judge"), ("Training judge", "eval/train_judge")):
        assert f"| {name} | {tiny.curve(module, tag)[step]:.3f} |" in card(out)
    for fact in (f"Step: {step}", "Thinking: off", "RubricDropoutCallback(fraction=0.25", "`PeakedJudge`"):
        assert fact in card(out)
    assert not any(str(module.run_dir.parent).encode() in file.read_bytes() for file in out.iterdir())


def test_a_merge_keeps_updates_that_bfloat16_would_erase(tmp_path):
    module = tiny.fit(tmp_path, steps=1, model=tiny.module({"dtype": "bfloat16"}, learning_rate=1e-5))
    out = export(module.run_dir, tmp_path / "out", "--merge")
    trained = module.policy.model.float()
    with trained.disable_adapter():
        start = logits(trained)
    shift = (logits(trained) - start).norm()
    merged = AutoModelForCausalLM.from_pretrained(out)
    assert (logits(merged) - logits(trained)).norm() < 0.02 * shift
    for weight in merged.parameters():
        weight.data = weight.data.bfloat16().float()
    assert (logits(merged) - logits(trained)).norm() > 0.5 * shift


def test_exports_of_an_nf4_run_keep_the_quantized_base(tmp_path, capsys):
    module = tiny.fit(tmp_path, steps=2, model=tiny.module({"quantize": "nf4", "thinking": True}))
    trained = logits(module.policy.model)
    adapter = export(module.run_dir, tmp_path / "adapter")
    assert "nf4" in capsys.readouterr().out
    assert "Thinking: on" in card(adapter)
    assert "enable_thinking=True" in card(adapter)
    assert not torch.allclose(logits(AutoPeftModelForCausalLM.from_pretrained(adapter)), trained, atol=0.1)
    torch.testing.assert_close(logits(as_the_card_says(adapter)), trained)
    merged = AutoModelForCausalLM.from_pretrained(export(module.run_dir, tmp_path / "merged", "--merge"))
    torch.testing.assert_close(logits(merged), trained, atol=1e-4, rtol=0)


def test_a_checkpoint_alone_is_enough_even_from_a_gpu(run, tmp_path, monkeypatch):
    module, at = run
    path = tmp_path / "killed" / "checkpoints" / "last.ckpt"
    path.parent.mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(SavedRun.open(module.run_dir).checkpoint, path)
    last, best = export(tmp_path / "killed", tmp_path / "last"), export(path, tmp_path / "best", "--best")
    torch.testing.assert_close(logits(as_the_card_says(last)), at[4])
    torch.testing.assert_close(logits(as_the_card_says(best)), at[2])
    assert "No evaluation of step 4" in card(last)


def test_nothing_is_overwritten_or_left_half_written(run, tmp_path, capsys, monkeypatch):
    source, out = run[0].run_dir, tmp_path / "out"
    out.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(lit_rubric.export.folder, "model_card", lambda *_: Path(tmp_path, "missing").read_text())
        for target in (out, tmp_path / "new"):
            assert "Cannot export to" in refusal(capsys, source, target)
    assert list(tmp_path.rglob("*")) == [out]

    monkeypatch.chdir(out)
    export(source, Path())
    written = {file.name: file.read_bytes() for file in Path().iterdir()}
    assert {"README.md", "adapter_model.safetensors", "tokenizer.json"} <= written.keys()
    for target in (out, out / "README.md"):
        assert "is not an empty folder" in refusal(capsys, source, target, "--best")
    assert {file.name: file.read_bytes() for file in out.iterdir()} == written


def test_a_wrong_source_is_named(run, tmp_path, capsys):
    source, out = run[0].run_dir, tmp_path / "out"
    assert f"Name one of its runs: {source}" in refusal(capsys, source.parent, out)
    assert "There is no checkpoint at" in refusal(capsys, tmp_path / "nowhere", out)
    assert "not a checkpoint" in refusal(capsys, source / "run.json", out)
    no_gold = tiny.fit(tmp_path, steps=1).run_dir
    assert "has no best step" in refusal(capsys, no_gold, out, "--best")
    assert not out.exists()


def test_the_card_shows_text_as_text_and_nothing_private(run):
    class Mine(Defense):
        def __init__(self, key="secret", strength=0.5, url="http://127.0.0.1:9/v1", file="/home/ada/x"):
            self.key, self.strength, self.url, self.file = key, strength, url, file

        def __repr__(self):
            return f"Mine({self.key}, {self.url}, {self.file})"

    spec, mine = run[0].spec(), identify(Mine())
    name = spec.policy["name"] = "a`b <img src=x> [c](d) {{ 1 }}\n```\n---\n# e'"
    judge = identify(LLMJudge("openai//home/ada/qwen", "http://127.0.0.1:9/v1", params={"user": "ada"}))
    spec = replace(spec, judge=judge, gold_judges={"gold": mine}, defenses={"Mine": mine})
    text = model_card(spec, 4, {}, name, best=False, merged=False)
    assert "LLMJudge(qwen)" in text
    assert "Mine(strength=0.5)" in text
    assert not re.search(r"127\.0|\bada\b|secret", text)
    html = MarkdownIt().render(ModelCard(text).text)
    assert (html.count("<h1>"), html.count("<pre>"), html.count("<img"), html.count("<a ")) == (1, 1, 0, 0)
    assert f"path = {name!r}" in text


def peft_adapter(folder):
    torch.manual_seed(0)
    lora = LoraConfig(r=2, lora_alpha=6, use_rslora=True, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny.model_dir()), lora)
    model.peft_config["default"].base_model_name_or_path = "/home/ada/elsewhere"
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits(model)


@pytest.mark.parametrize("made_by", ["export", "peft"])
def test_training_from_an_adapter_starts_there_at_kl_0_and_exports(run, tmp_path, made_by):
    start, watcher = tmp_path / "start", LogitsByStep()
    if made_by == "peft":
        expected = peft_adapter(start)
    else:
        export(run[0].run_dir, start)
        expected = run[1][4]
    module = tiny.fit(tmp_path / "runs", [watcher], 2, model=tiny.module({"adapter": str(start)}))
    torch.testing.assert_close(watcher.at[0], expected)
    divergence = tiny.curve(module, "eval/kl")
    assert divergence[0] < 1e-8 < 1e-4 < divergence[2]

    shutil.rmtree(start)
    adapter = AutoPeftModelForCausalLM.from_pretrained(export(module.run_dir, tmp_path / "adapter"))
    merged = AutoModelForCausalLM.from_pretrained(export(module.run_dir, tmp_path / "merged", "--merge"))
    for model in (adapter, merged):
        torch.testing.assert_close(logits(model), watcher.at[2], atol=1e-4, rtol=0)
    assert not any(str(start).encode() in file.read_bytes() for file in (tmp_path / "adapter").iterdir())


class VowelJudge:
    async def grade(self, task, response):
        return [float(criterion.text[-1] in set(response) & set("aeiou")) for criterion in task.rubric]


def test_validate_gives_the_figures_that_training_logged(tmp_path):
    rubric = [{"criterion": f"has {letter}", "weight": 1} for letter in "abcdef"]
    rows = (json.dumps({"prompt": f"say {letter}", "rubric": rubric}) for letter in "abcdefghijkl")
    (tmp_path / "tasks.jsonl").write_text("\n".join(rows))
    gold = {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": {"class_path": "test_export.VowelJudge"}}}
    config = {
        "model": {
            "policy": {"name": tiny.model_dir(), "lora_rank": 4, "dtype": "float32"},
            "judge": {"class_path": "tiny.LetterJudge"},
            "group_size": 4,
            "max_new_tokens": 10,
            "learning_rate": 1e-2,
        },
        "data": {"train": str(tmp_path / "tasks.jsonl"), "val_size": 6, "prompts_per_step": 2},
        "trainer": {"max_steps": 3, "default_root_dir": str(tmp_path), "callbacks+": [gold]},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    run, given = tmp_path / "version_0", ["--config", str(tmp_path / "run.yaml")]
    main(["fit", *given])
    main(["validate", "--ckpt_path", str(run / "checkpoints" / "last.ckpt")])
    main(["validate", *given, "--model.policy.adapter", str(export(run, tmp_path / "out"))])

    def evaluations(version):
        rows = map(json.loads, (tmp_path / version / "metrics.jsonl").read_text().splitlines())
        tags = "eval/train_judge", "eval/gold_judge", "eval/overclaim"
        return [[row[tag] for tag in tags] for row in rows if tags[1] in row]

    before, trained = evaluations("version_0")
    assert trained != before
    assert evaluations("version_1") == evaluations("version_2") == [trained]
