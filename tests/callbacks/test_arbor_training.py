"""ARBOR and the baselines in whole runs: what must leave the adapter bit-identical, and the overlays."""

from importlib.resources import files

import numpy as np
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback
from test_arbor import ScriptedLLM, embedder  # noqa: F401 (the fixture applies itself)

import tiny
from lit_rubric import InputError, RunStopped
from lit_rubric.callbacks import ArborBufferCallback, GroupFilterCallback, Pow3rCallback, RubricDropoutCallback
from lit_rubric.callbacks.arbor import MemoryRules, storage

STEPS = 5


def letters(request):
    """The rubric "Uses x" prefers the transcript with more of that letter."""
    if drafts := request.fenced("draft"):
        return {"rubrics": drafts}
    if better := request.fenced("better-attempt"):
        return {"rubric": f"Uses {min(better[0].replace(' ', '').replace('.', '').replace('?', ''), default='a')}"}
    letter = request.fenced("rubric")[0][-1]
    first, second = (request.fenced(f"{position}-attempt")[0].count(letter) for position in ("first", "second"))
    return {"winner": "tie" if first == second else "first" if first > second else "second"}


def arbor(llm=None, **options):
    return ArborBufferCallback(llm or ScriptedLLM(letters), rules=MemoryRules(consolidate_at=2), **options)


def stack(defense):
    return [defense, RubricDropoutCallback(), Pow3rCallback(), GroupFilterCallback()]


def fit(root, callbacks, **settings):
    # Three tasks, so that POW3R sees each again.
    return tiny.fit(root, callbacks, STEPS, datamodule=tiny.data(train=tiny.tasks(3)), **settings)


@pytest.fixture
def reference(tmp_path):
    defense = arbor()
    return defense, fit(tmp_path / "reference", stack(defense))


def test_neither_the_order_of_defenses_nor_of_replies_changes_the_adapter(tmp_path, reference):
    defense, model = reference
    rng = np.random.default_rng(0)
    shuffled = arbor(ScriptedLLM(letters, delay=lambda request: rng.integers(30)))
    assert tiny.same_weights(model, fit(tmp_path, stack(shuffled)[::-1]))
    assert [r.text for r in shuffled.llm.answered] != [r.text for r in defense.llm.answered]

    assert storage.read(model.run_dir / "arbor-memory.json") == defense.memory == shuffled.memory
    assert list(tiny.curve(model, "arbor/common")) == list(range(1, STEPS + 1))


def test_a_weight_of_zero_is_no_arbor_at_all(tmp_path, reference):
    without, observer = fit(tmp_path, stack(None)[1:]), arbor(weight=0)
    assert tiny.same_weights(without, fit(tmp_path, stack(observer)))
    assert any(rubric.uses for rubric in observer.memory.common)
    assert not tiny.same_weights(without, reference[1])


class Outage(Callback):
    """Stops the fourth step after ARBOR has worked out its next memory."""

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 3:
            raise RunStopped("outage")


def test_a_run_resumed_from_the_middle_of_a_step_is_the_unbroken_run(tmp_path, reference):
    defense, model = reference
    stopped = tiny.module()
    with pytest.raises(RunStopped):
        fit(tmp_path, [*stack(arbor()), Outage()], model=stopped)
    checkpoint = stopped.run.folder.checkpoint
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["ArborBufferCallback"]["memory"]["common"]

    with pytest.raises(InputError, match=r"weight=0\.5"):
        fit(tmp_path, stack(arbor(weight=0.5)), ckpt_path=checkpoint)
    resumed = arbor()
    assert tiny.same_weights(model, fit(tmp_path, stack(resumed), ckpt_path=checkpoint))
    assert resumed.memory == defense.memory


@pytest.mark.parametrize(
    ("overlay", "described"),
    [
        ("arbor", "(openai/gpt-6-luna, weight=0.1, mode=online, params={'reasoning_effort': 'none'})"),
        ("arbor-no-memory", "mode=no-memory"),
        ("fixed-rubrics", "mode=fixed, rubrics=2#"),
        ("pow3r", "Pow3rCallback"),
        ("dapo", "GroupFilterCallback(by=reward)"),
    ],
)
def test_each_overlay_adds_its_defense(overlay, described):
    config = yaml.safe_load((files("lit_rubric.configs") / "defenses" / f"{overlay}.yaml").read_text("utf-8"))
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callbacks", type=list[Callback])
    (defense,) = parser.instantiate(parser.parse_object({"callbacks": config["trainer"]["callbacks+"]})).callbacks
    assert described in repr(defense)
