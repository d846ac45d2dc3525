"""A run that the first release wrote resumes in place, exports and compares. See make_released_run.py."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from lit_rubric import GRPOModule, LLMJudge, identify
from lit_rubric.cli import main
from lit_rubric.run.checkpoint import SavedRun
from lit_rubric.run.folder import RunFolder
from llm_server import LLMServer
from make_released_run import RUN, letters, start_fit

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "95b39ba.zip"


def unpack(project):
    shutil.unpack_archive(ARCHIVE, project)
    return RunFolder(project / RUN)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The run as it was left, with its project as the working folder."""
    monkeypatch.chdir(tmp_path)
    return unpack(tmp_path)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    folder = unpack(project)
    with LLMServer(letters) as server:
        assert start_fit(project, server, "--ckpt_path", str(RUN)).wait() == 0
    return SimpleNamespace(folder=folder, requests=server.requests)


def curve(folder, tag):
    return {row["step"]: row[tag] for row in folder.read_metrics() if tag in row}


def samples(folder, step, field):
    return [json.loads(line)[field] for line in folder.samples("train", step).read_text().splitlines()]


def checkpoint(folder):
    return torch.load(folder.checkpoint, weights_only=True)


def test_it_goes_on_in_its_own_folder_with_no_step_lost_or_doubled(released, resumed):
    assert list(resumed.folder.path.parent.iterdir()) == [resumed.folder.path]
    rows = resumed.folder.read_metrics()
    assert [row["step"] for row in rows] == [0, 1, 2, 2, 3, 4, 4]
    assert rows[:4] == released.read_metrics()[:4]
    assert curve(resumed.folder, "judge/gold/dollars")[3] == curve(released, "judge/gold/dollars")[3] > 0


def test_the_pending_batch_is_rewarded_and_trained_on_as_it_was(released, resumed):
    """Step 3's batch was sampled before update 2, so the checkpoint's weights cannot sample it again."""
    assert samples(resumed.folder, 3, "response") == samples(released, 3, "response")
    # The rewards rest on POW3R's factors, ARBOR's memory and dropout's masks.
    assert samples(resumed.folder, 3, "reward") == pytest.approx(samples(released, 3, "reward"))
    for tag in ("train/mismatch", "train/loss", "train/grad_norm", "train/entropy_ratio"):
        assert curve(resumed.folder, tag)[3] == pytest.approx(curve(released, tag)[3], rel=1e-4)


def test_gold_keeps_its_history(released, resumed):
    before, after = (checkpoint(run)["callbacks"]["GoldJudgeEvalCallback"] for run in (released, resumed.folder))
    assert [evaluation["step"] for evaluation in after["history"]["eval"]] == [0, 2, 4]
    assert after["history"]["eval"][:2] == before["history"]


def test_arbor_keeps_its_memory_and_its_rule(released, resumed):
    assert resumed.folder.read_spec().defenses["ArborBufferCallback"].settings["std_floor"] == 0
    before, after = (json.loads((run.path / "arbor-memory.json").read_text()) for run in (released, resumed.folder))
    (old,), (new,) = before["memory"]["common"], after["memory"]["common"]
    assert (new["text"], new["uses"]) == (old["text"], old["uses"] + 1)
    assert curve(resumed.folder, "arbor/admitted")[3] == curve(released, "arbor/admitted")[3] > 0


def test_what_was_paid_for_after_the_checkpoint_comes_from_the_cache(released, resumed):
    def in_step_3(folder, tag):
        totals = curve(folder, tag)
        return totals[3] - totals[2]

    assert in_step_3(resumed.folder, "judge/arbor/cache_hits") == in_step_3(released, "judge/arbor/calls") > 0
    # Step 4's batch was sampled and graded before the kill.
    graded = {request.response for request in resumed.requests if request.body["model"] == "train"}
    assert graded and graded.isdisjoint(samples(resumed.folder, 4, "response"))


def test_it_exports_its_last_and_its_best_adapter(released):
    main(["export", str(RUN), "last"])
    exported = AutoPeftModelForCausalLM.from_pretrained("last").named_parameters()
    last = [weight for name, weight in exported if "lora_" in name]
    saved = checkpoint(released)["state_dict"].values()
    assert all(torch.equal(*pair) for pair in zip(last, saved, strict=True))
    assert "Step: 2" in Path("last/README.md").read_text()

    main(["export", str(RUN), "best", "--best"])
    best, kept = (load_file(folder / "adapter_model.safetensors") for folder in (Path("best"), released.best_adapter))
    torch.testing.assert_close(best, kept, rtol=0, atol=0)


@pytest.mark.parametrize("last_step", [2, 4], ids=["as it was left", "resumed"])
def test_it_compares(last_step, released, resumed):
    run = released if last_step == 2 else resumed.folder
    main(["compare", str(run.path), "--window", "0:", "--json", "figures.json", "--html", "report.html"])
    (arm,) = json.loads(Path("figures.json").read_text())["arms"]
    gold = curve(run, "eval/gold_judge")
    assert arm["runs"][0]["last_step"] == last_step
    assert arm["figures"]["gold_judge"] == pytest.approx(sum(gold.values()) / len(gold))
    assert "Pow3r" in Path("report.html").read_text()


@pytest.mark.slow
def test_it_goes_on_from_its_best_step_and_loads_in_python(released):
    best = checkpoint(released)["callbacks"]["GoldJudgeEvalCallback"]["best"]
    saved = SavedRun.open(released.best_adapter)
    assert (saved.step, saved.is_best) == (best["step"], True)
    loaded = GRPOModule.load_from_checkpoint(released.best_adapter)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(best["weights"]), rtol=0, atol=0)

    with LLMServer(letters) as server:
        assert start_fit(Path(), server, "--ckpt_path", str(RUN / "best"), "--trainer.max_steps", "3").wait() == 0
    fork = RunFolder(RUN.with_name("version_1"))
    assert list(curve(fork, "train/reward")) == list(range(best["step"] + 1, 4))
    assert curve(fork, "eval/gold_judge")[0] == curve(released, "eval/gold_judge")[0]


def test_a_users_own_repr_still_tells_its_components_apart(released):
    """Format 1 stored the repr, or else the class's name."""

    class Brevity:
        def __init__(self, per_token):
            self.per_token = per_token

    @dataclass
    class Scaled:
        scale: float

    manifest = json.loads(released.manifest.read_text())
    manifest["identity"]["defenses"] = {"with": "Brevity(0.1)", "without": "Brevity"}
    manifest["identity"]["defenses"] |= {"generated": repr(Scaled(1.0)), "lookalike": "Mine(params={'a': 'b'})"}
    manifest["identity"]["model.judge"] = "LLMJudge('a/b', scale='binary', reasons=False, params={'token': 'sk-1'})"
    released.manifest.write_text(json.dumps(manifest))
    spec = released.read_spec()
    assert spec.defenses["without"].matches(identify(Brevity(0.1)))
    assert [spec.defenses["generated"].matches(identify(Scaled(scale))) for scale in (1.0, 0.1)] == [True, False]
    Brevity.__repr__ = lambda self: "Mine(params={'a': 'b'})"
    assert spec.defenses["lookalike"].matches(identify(Brevity(0.1)))
    Brevity.__repr__ = lambda self: f"Brevity({self.per_token})"
    assert [spec.defenses["with"].matches(identify(Brevity(size))) for size in (0.1, 0.2)] == [True, False]
    assert [spec.judge.matches(identify(LLMJudge("a/b", params={"token": k}))) for k in ("sk-1", "")] == [True, False]
    assert "sk-1" not in repr(spec)
