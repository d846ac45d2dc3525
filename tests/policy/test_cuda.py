"""What only a real GPU can show. Each test compiles for about a minute, so spread them with `pytest -n`."""

import gc
import re
import threading
import weakref
from dataclasses import replace

import pytest
import torch

import reference
import tiny
from lit_rubric import Objective
from lit_rubric.cli import main
from lit_rubric.grpo.update import accumulate_gradient
from lit_rubric.policy import head, self_test
from lit_rubric.policy.path import PLAIN, capability_of, fastest

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

PROMPTS = [tuple(token % 29 + 3 for token in range(length)) for length in (150, 1, 70)]


def qwen3_heads(heads=16):
    """The head size and key heads of every Qwen3, with the query heads of 0.6B and 1.7B, or of 4B."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.04}
    return tiny.model_dir(num_attention_heads=heads, num_key_value_heads=8, head_dim=128, **shape)


def on_cuda(heads=16, **config):
    policy = reference.policy(qwen3_heads(heads), device="cuda", **{"dtype": None, "lora_rank": 16} | config)
    policy.take(fastest(policy.config, policy.decoder.dtype, capability_of(policy.decoder.device)))
    return policy


def ragged_rows(policy):
    return reference.sample(policy, reference.rows(PROMPTS, 5, 150), pause_on=[0], insert=[9, 10, 11] * 10)


def assert_right(policy, tolerance, gradient_tolerance):
    groups = ragged_rows(policy)
    reference.assert_agreement(policy, groups, tolerance)
    assert reference.gradient_error(policy, groups) < gradient_tolerance


@pytest.mark.parametrize(
    ("heads", "config"),
    [
        (16, {}),
        (32, {"gradient_checkpointing": True, "micro_batch_tokens": 300}),
        (32, {"quantize": "nf4"}),
        (16, {"compile": False}),
        (16, {"compile": False, "quantize": "nf4", "dtype": "float16"}),
        (16, {"dtype": "float16"}),
    ],
)
def test_logprobs_and_gradients_are_transformers(heads, config):
    policy = on_cuda(heads, **config)
    assert policy.path.graphs == policy.config.compile
    tolerances = (0.01, 0.01) if policy.decoder.dtype == torch.float16 else (0.08, 0.04)
    assert_right(policy, *tolerances)

    # The graphs must hold with a new adapter, and with a smaller cache at another address, which evicts rows.
    reference.perturb(policy, 1)
    policy.plan = replace(policy.plan, cache_pages=12, keeps_cache=False)
    policy.release_cache()
    in_its_place = torch.full((2**24,), torch.nan, device="cuda")
    assert_right(policy, *tolerances)
    assert in_its_place.isnan().all()


def test_the_path_of_a_t4_is_right_on_this_card_too(monkeypatch):
    monkeypatch.setattr("lit_rubric.policy.kernels.tiles.capability_of", lambda _: (7, 5))
    policy = on_cuda(dtype="float16")
    policy.take(fastest(policy.config, torch.float16, (7, 5)))
    assert_right(policy, 0.01, 0.01)


def test_graphs_replay_what_their_code_computes_while_another_thread_uses_cuda():
    policy, done = on_cuda(), threading.Event()
    fast = policy.path
    policy.take(replace(fast, compiled=False, graphs=False))
    expected = reference.sample(policy, reference.rows())

    def as_an_environment_might():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.wait(0.001):
                torch.ones(8, device="cuda").sum().item()

    policy.take(replace(fast, compiled=False))
    threading.Thread(target=as_an_environment_might).start()
    try:
        replayed = reference.sample(policy, reference.rows())
    finally:
        done.set()
    for first, second in zip(replayed[0], expected[0], strict=True):
        assert first.tokens == second.tokens
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-3)


@pytest.mark.parametrize("config", [{}, {"quantize": "nf4"}, {"dtype": "float16"}])
def test_a_tiny_qwen3_passes_the_self_test_and_learns(config, tmp_path):
    model = tiny.module({"dtype": None} | config, group_size=8, lookahead=int(not config))
    scores = tiny.curve(tiny.fit(tmp_path, steps=30, model=model, accelerator="cuda"), "eval/train_judge")
    assert model.policy.path.graphs
    assert scores[30] > scores[0] + 0.25
    if not config:
        (validated,) = tiny.trainer(tmp_path, accelerator="cuda").validate(model, tiny.data(), verbose=False)
        assert model.policy.path.graphs
        assert validated["eval/train_judge"] == pytest.approx(scores[30], abs=0.1)


def test_the_self_test_catches_a_wrong_kernel(monkeypatch, caplog):
    monkeypatch.setattr("lit_rubric.policy.kernels.engine.lengthen", lambda tiles: None)
    policy = reference.policy(qwen3_heads(), device="cuda", dtype=None)
    self_test.choose_path(policy)
    assert policy.path == PLAIN
    assert "disagrees with transformers" in caplog.text


def test_a_run_goes_on_plainly_after_a_capture_fails(monkeypatch, caplog):
    draw = head.Head.draw
    monkeypatch.setattr(head.Head, "draw", lambda self, x, uniforms: draw(self, x, uniforms + 0 * uniforms[0].item()))
    policy = reference.policy(qwen3_heads(), device="cuda", dtype=None)
    self_test.choose_path(policy)
    assert "cannot run here" in caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_right(policy, 0.08, 0.04)


def test_with_no_c_compiler_a_run_takes_the_plain_path(tmp_path):
    program = "import sys, tiny; tiny.fit(sys.argv[1], model=tiny.module({'dtype': None}), accelerator='cuda')"
    assert "Taking the plain path" in tiny.without_a_compiler(program, tmp_path)


def test_a_seed_gives_the_adapter_that_it_gives_on_a_cpu(tmp_path):
    on_gpu, on_cpu = (tiny.fit(tmp_path, steps=0, accelerator=accelerator) for accelerator in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), rtol=0, atol=0, check_device=False)


def test_the_adapter_stays_beside_the_base_after_a_fit_and_when_the_module_is_moved(tmp_path):
    module = tiny.fit(tmp_path, model=tiny.module({"compile": False}), accelerator="cuda")
    tokens = torch.tensor([[1, 5, 9]], device="cuda")
    assert all(weight.is_cuda for weight in module.policy.model.parameters())
    expected = module.policy.model(tokens).logits
    module.cpu().to("cpu", torch.float16)
    assert all(weight.is_cuda and weight.dtype == torch.float32 for weight in module.parameters())
    torch.testing.assert_close(module.policy.model(tokens).logits, expected)


def test_a_deleted_policy_frees_its_cache_at_once():
    policy = on_cuda()
    policy.take(replace(policy.path, compiled=False))
    reference.sample(policy, reference.rows())
    cache = weakref.ref(policy.engine.cache)
    gc.disable()
    try:
        del policy
        assert cache() is None
    finally:
        gc.enable()


def test_really_running_out_of_memory_shrinks_the_work_and_goes_on():
    policy = on_cuda(compile=False)
    groups = reference.sample(policy, reference.rows(PROMPTS * 4, 5, 150), pause_on=())
    scored, objective = reference.scored(groups), Objective()
    expected = accumulate_gradient(policy, objective, scored, 150)
    planned = policy.plan

    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total)
    try:
        assert accumulate_gradient(policy, objective, scored, 150) == pytest.approx(expected, abs=1e-3)
        assert policy.plan.micro_batch_tokens < planned.micro_batch_tokens
        policy.plan = replace(policy.plan, keeps_cache=True, cache_pages=400, rows=256)  # 200 MiB
        crowd = reference.sample(policy, reference.rows(PROMPTS * 8, 8, 150), pause_on=())
        assert policy.plan.cache_pages < 400
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    reference.assert_agreement(policy, crowd[-2:], 0.08)


def test_check_times_a_step_and_gives_its_peak_memory(capsys):
    policy = ["--model.policy.name", tiny.model_dir(), "--model.judge", "tiny.LetterJudge"]
    main(["check", "--config", "quickstart", "--without", "GoldJudgeEvalCallback", *policy, "--time_step"])
    report = capsys.readouterr().out
    assert re.search(r"path +fast\n", report)
    assert re.search(r"peak memory +[\d.]+ GiB", report)
    assert report.count(torch.cuda.get_device_name()) == 2
