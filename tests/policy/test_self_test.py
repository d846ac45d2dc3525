"""The self-test before a run and the guard during it, with the fast path's parts run on the CPU."""

import logging

import pytest
import torch

import reference
import tiny
from lit_rubric import RunStopped
from lit_rubric.policy import cached_attention, flex, head, self_test
from lit_rubric.policy.engine import Engine
from lit_rubric.policy.path import PLAIN, Path

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
FAST = Path(flex=True)


@pytest.fixture
def offered(monkeypatch):
    """Makes a path the fastest, as a GPU would."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    return lambda path: monkeypatch.setattr(self_test, "fastest", lambda *_: path)


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.name.startswith("lit_rubric") and r.levelno == logging.WARNING]


@pytest.mark.parametrize("config", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "nf4"}])
def test_a_right_path_is_taken_and_the_adapter_is_left_as_it_was(config, offered, caplog):
    offered(FAST)
    policy = reference.policy(**config)
    before = {name: weight.clone() for name, weight in policy.model.state_dict().items()}
    self_test.choose_path(policy)
    assert policy.path == FAST
    assert not warnings_in(caplog)
    assert all(torch.equal(weight, before[name]) for name, weight in policy.model.state_dict().items())
    assert all(weight.grad is None for weight in policy.model.parameters())


def test_a_low_temperature_neither_stops_a_right_path_nor_hides_a_wrong_one(offered, monkeypatch):
    offered(FAST)
    policy = reference.policy(temperature=0.01, dtype="bfloat16")
    expected = reference.sample(policy, reference.rows())[0][0]
    self_test.choose_path(policy)
    assert policy.path == FAST
    assert reference.sample(policy, reference.rows())[0][0].logprobs == expected.logprobs

    policy.take(PLAIN)
    a_backward_pass_that_forgets_the_keys(monkeypatch, policy)
    self_test.choose_path(policy)
    assert policy.path == PLAIN


def test_it_reaches_the_blocks_that_flex_attention_computes_with_no_mask(offered, monkeypatch):
    offered(FAST)
    masks, tree_mask = [], flex.tree_mask
    monkeypatch.setattr(flex, "tree_mask", lambda *given: masks.append(tree_mask(*given)) or masks[-1])
    self_test.choose_path(reference.policy(micro_batch_tokens=100))
    assert masks[0].blocks["full_kv_num_blocks"].any()


def a_sampler_that_ignores_the_adapter(monkeypatch, policy):
    refresh = Engine.refresh_adapter

    def stale(engine):
        refresh(engine)
        if policy.path == FAST:
            engine._adapter[-1].down.up.zero_()

    monkeypatch.setattr(Engine, "refresh_adapter", stale)


def branches_that_see_each_other(monkeypatch, policy):
    mask = flex.tree_mask
    monkeypatch.setattr(flex, "tree_mask", lambda sizes, device: mask([[sum(tree)] for tree in sizes], device))


def a_backward_pass_that_forgets_the_keys(monkeypatch, policy):
    attend = flex._attend
    monkeypatch.setattr(flex, "_attend", lambda q, k, v, mask: attend(q, k.detach() + 0 * k, v, mask))


def a_sampler_that_gives_nan(monkeypatch, policy):
    draw = head._draw
    monkeypatch.setattr(head, "_draw", lambda w, t, x, u: draw(w, t, x * (torch.nan if policy.path == FAST else 1), u))
    policy.take(PLAIN)


@pytest.mark.parametrize(
    "plant",
    [
        a_sampler_that_ignores_the_adapter,
        branches_that_see_each_other,
        a_backward_pass_that_forgets_the_keys,
        a_sampler_that_gives_nan,
    ],
)
def test_a_wrong_path_is_left_with_one_line(plant, offered, monkeypatch, caplog):
    offered(FAST)
    policy = reference.policy(dtype="float16")
    plant(monkeypatch, policy)
    self_test.choose_path(policy)
    assert policy.path == PLAIN
    (line,) = warnings_in(caplog)
    assert line.startswith("Taking the plain path")
    assert "\n" not in line
    reference.assert_agreement(policy, reference.sample(policy, reference.rows()), 0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")
def test_a_wrong_triton_kernel_is_caught(offered, monkeypatch, caplog):
    tiles = pytest.importorskip("lit_rubric.policy.kernels.tiles")
    offered(Path(kernels=True))
    monkeypatch.setattr(self_test, "_ANSWER_TOKENS", 2)  # the interpreter is slow
    name = tiny.model_dir(num_hidden_layers=1, num_key_value_heads=1)
    self_test.choose_path(policy := reference.policy(name))
    assert policy.path.kernels

    right = tiles.paged_attention
    monkeypatch.setattr(tiles, "paged_attention", lambda q, *rest: right(q * 0.7, *rest))  # a wrong softmax scale
    self_test.choose_path(policy := reference.policy(name))
    assert policy.path == PLAIN
    assert "disagrees with transformers" in caplog.text


def test_with_no_c_compiler_a_run_takes_the_plain_path_and_says_why(tmp_path):
    program = """
import sys, tiny
from lit_rubric.policy import path, self_test
self_test.fastest = lambda *_: path.Path(compiled=True)
assert tiny.fit(sys.argv[1]).global_step == 3
"""
    log = tiny.without_a_compiler(program, tmp_path)
    (line,) = [line for line in log.splitlines() if "Taking the plain path" in line]
    assert "compiler" in line
    assert "Traceback" not in log


def test_if_even_the_plain_path_is_wrong_no_judge_is_paid(offered, monkeypatch, tmp_path):
    offered(FAST)
    monkeypatch.setattr(cached_attention, "for_decode", lambda *_: lambda layer, q, k, v: q)
    model = tiny.module()
    with pytest.raises(RunStopped, match="does not compute what transformers does"):
        tiny.fit(tmp_path, model=model)
    assert model.judge.calls == 0


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_sampler_that_goes_wrong_in_mid_run_stops_it_saved_and_untrained_on(lookahead, monkeypatch, tmp_path):
    def module():
        return tiny.module(lookahead=lookahead, group_size=8, max_new_tokens=30)

    model, for_decode = module(), cached_attention.for_decode
    with monkeypatch.context() as patch:
        wrong = lambda layer, q, k, v: 3 * q  # noqa: E731
        patch.setattr(
            cached_attention, "for_decode", lambda *given: wrong if model.global_step == 2 else for_decode(*given)
        )
        with pytest.raises(RunStopped, match="nats a token from the update's"):
            tiny.fit(tmp_path, steps=4, model=model)
    saved = torch.load(model.run.folder.checkpoint)
    assert saved["global_step"] == 2
    assert [batch["step"] for batch in saved["lit_rubric"]["pending"]] == [2] * lookahead  # sampled while all was well
    assert tiny.fit(tmp_path, steps=4, model=module(), ckpt_path=model.run.folder.checkpoint).global_step == 4


def test_the_lag_of_lookahead_is_no_fault(tmp_path):
    model = tiny.fit(tmp_path, steps=4, model=tiny.module(lookahead=2, learning_rate=0.1, max_new_tokens=30))
    assert max(tiny.curve(model, "train/mismatch").values()) > 0.5
