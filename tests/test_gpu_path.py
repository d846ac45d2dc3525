"""What a GPU runs. The first tests run its pieces on the CPU; those marked `cuda` need the real thing."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import flex_attention
from transformers import Qwen3Config

import reference
import tiny
from lit_rubric import InputError, PolicyConfig
from lit_rubric.policy import attention, engine, memory
from lit_rubric.policy.decoder import Decoder
from lit_rubric.policy.head import Head
from lit_rubric.policy.loading import has_bfloat16

cuda = pytest.mark.skipif(
    not (torch.cuda.is_available() and has_bfloat16(torch.device("cuda"))), reason="needs a CUDA GPU with bfloat16"
)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")


@interpreted
def test_the_triton_kernel_with_padded_batches_and_bursts(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(engine, "Graphed", lambda function: function)
    policy = reference.policy(tiny.model_dir(head_dim=24, num_attention_heads=6, num_hidden_layers=1))
    policy.engine = engine.Engine(policy.decoder, policy.head, 200, graphs=True)
    groups = reference.sample(policy, reference.rows(reference.PROMPTS[:2], 2, 12), pause_on=range(8), insert=[9, 10])
    assert any(not all(row.sampled) for group in groups for row in group)
    reference.assert_agreement(policy, groups, 1e-4)


@interpreted
def test_the_triton_kernel_over_several_tiles():
    pytest.importorskip("triton")
    cache = engine.Cache(reference.policy().decoder, 600)
    generator = torch.Generator().manual_seed(0)
    for stored in (cache.keys, cache.values):
        stored.normal_(generator=generator)
    places = torch.tensor([[0, 70, 0, 2, 90], [0, 70, 1, 2, 3], [300, 5, 1, 2, 64]])
    q, k, v = (torch.randn(3, heads, 16, generator=generator) for heads in (4, 2, 2))
    torch.testing.assert_close(cache.stepping_in_triton(places)(0, q, k, v), cache.stepping(places, 300)(0, q, k, v))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_flex_mask_is_the_tree(monkeypatch):
    monkeypatch.setattr(attention, "_flex", lambda: flex_attention)
    sizes = [[40, 30, 1, 70], [0, 9], [5, 20, 20]]
    q, k, v = (torch.randn(195, heads, 16, generator=torch.Generator().manual_seed(heads)) for heads in (4, 2, 2))
    expected = attention.branch_by_branch(sizes)(0, q, k, v.flip(0))
    torch.testing.assert_close(attention.all_at_once(sizes, 256, torch.device("cpu"))(0, q, k, v.flip(0)), expected)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_layers_trace_whole_and_new_lengths_do_not_compile_again(quantize, monkeypatch):
    policy = reference.policy(quantize=quantize, temperature=0.7)
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=counter, fullgraph=True))
    torch._dynamo.reset()
    policy.decoder, policy.head = Decoder(policy.model, 48, True), Head(policy.decoder.head, 0.7, True)
    policy.engine = engine.Engine(policy.decoder, policy.head, 400, graphs=False)
    counts = []
    for group_size, limit in ((3, 5), (4, 9), (2, 7)):
        groups = reference.sample(policy, reference.rows(group_size=group_size, limit=limit), pause_on=())
        reference.assert_agreement(policy, groups, 1e-4)
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[-1] == 6


def qwen3(hidden, mlp, layers, heads):
    shape = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return Qwen3Config(**shape, num_key_value_heads=8, head_dim=128)


@pytest.mark.parametrize(
    ("shape", "free_gib"),
    [(qwen3(1024, 3072, 28, 16), 4), (qwen3(2048, 6144, 28, 16), 10), (qwen3(2560, 9728, 36, 32), 10)],
)
def test_the_plan_fits_a_small_card_and_takes_all_rows_on_a_large_one(shape, free_gib):
    work, config = memory.Workload(256, 512, 16 * (256 + 8 * 512)), PolicyConfig("")
    small, large = (memory.plan(config, shape, work, 2, True, gib * memory.GIB) for gib in (free_gib, 70))
    activations = small.micro_batch_tokens * memory.activation_bytes(shape, 2, True, small.recompute)
    assert small.cache_slots * memory.slot_bytes(shape, 2) + activations < 0.95 * free_gib * memory.GIB
    assert 256 + 8 * 512 <= small.cache_slots < large.cache_slots == work.cache_slots
    assert not large.recompute


def test_on_a_cpu_short_rollouts_share_a_long_prompt():
    plan = memory.plan(PolicyConfig(""), qwen3(1024, 3072, 28, 16), memory.Workload(2000, 16, 4000), 2, False, None)
    assert plan.micro_batch_tokens >= 2000 + 8 * 16


def test_long_rows_on_a_small_card_turn_gradient_checkpointing_on():
    work = memory.Workload(2048, 4096, 10**6)
    assert memory.plan(PolicyConfig(""), qwen3(2560, 9728, 36, 32), work, 2, True, 10 * memory.GIB).recompute
    with pytest.raises(InputError, match="cache_gib is too small"):
        memory.plan(PolicyConfig("", cache_gib=0.1), qwen3(2560, 9728, 36, 32), work, 2, True, None)


@cuda
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("compile", [True, False])
def test_on_cuda_sampler_trainer_and_transformers_agree(quantize, compile):
    torch._dynamo.reset()
    policy = reference.policy(device="cuda", dtype="bfloat16", quantize=quantize, compile=compile)
    assert policy.engine.graphs == compile
    for seed in (1, 2):
        reference.perturb(policy, seed)
        groups = reference.sample(policy, reference.rows(limit=30), pause_on=range(5), insert=[9, 10, 11])
        reference.assert_agreement(policy, groups, 0.08)


@cuda
def test_on_cuda_graphs_replay_what_eager_code_computes(monkeypatch):
    torch._dynamo.reset()
    policy = reference.policy(device="cuda", dtype="bfloat16")
    replayed = reference.sample(policy, reference.rows())
    monkeypatch.setattr(engine, "Graphed", lambda function: function)
    policy.engine = engine.Engine(policy.decoder, policy.head, 400, graphs=True)
    for first, second in zip(replayed[0], reference.sample(policy, reference.rows())[0], strict=True):
        assert first.tokens == second.tokens
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-3)


@cuda
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_on_cuda_a_tiny_qwen3_learns(quantize, tmp_path):
    torch._dynamo.reset()
    model = tiny.module({"dtype": "bfloat16", "quantize": quantize}, group_size=8)
    scores = tiny.curve(tiny.fit(tmp_path, steps=30, model=model, accelerator="cuda"), "eval/train_judge")
    assert scores[30] > scores[0] + 0.25
