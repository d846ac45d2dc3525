"""How a GPU's memory is divided, for the shipped recipes on the cards that people have."""

import pytest
import torch
from transformers import Qwen3Config

from lit_rubric import InputError, PolicyConfig
from lit_rubric.cli import configs
from lit_rubric.policy import memory
from lit_rubric.policy.memory import GIB, Workload
from lit_rubric.policy.path import AMPERE, PLAIN
from lit_rubric.policy.skeleton import skeleton
from lit_rubric.preflight.gpu import Card, footprint

SHAPES = {"Qwen/Qwen3-1.7B": (2048, 6144, 28, 16), "Qwen/Qwen3-4B": (2560, 9728, 36, 32)}
T4 = Card(15 * GIB, (7, 5))


def qwen3(name):
    hidden, mlp, layers, heads = SHAPES[name]
    shape = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return Qwen3Config(**shape, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True)


@pytest.fixture
def planned(tmp_path):
    """A recipe's workload with 300-token prompts, and its footprint on a card."""

    def plan(recipe, card, **overrides):
        settings = configs.read(configs.locate(recipe))
        model = settings["model"]
        qwen3(model["policy"]["name"]).save_pretrained(tmp_path)
        config = PolicyConfig(**model["policy"] | {"name": str(tmp_path)} | overrides)
        work = Workload(300, model["max_new_tokens"], settings["data"]["prompts_per_step"], model["group_size"])
        return work, footprint(config, skeleton(config), work, card)

    return plan


@pytest.mark.parametrize(
    ("recipe", "gib", "rows"),
    [("paper-medical", 24, 80), ("qwen3-search", 16, 24), ("qwen3-4b-qlora", 16, 128), ("paper-medical", 80, 256)],
)
def test_rows_that_decode_at_once_at_full_length(recipe, gib, rows, planned):
    work, use = planned(recipe, Card(gib * GIB, AMPERE))
    assert use.fits
    assert use.plan.full_rows(work) >= rows


def test_sampling_and_the_update_each_get_nearly_all_of_a_small_card(planned):
    _, use = planned("paper-medical", Card(24 * GIB, AMPERE))
    free = 24 * GIB - use.weights - use.reserve
    assert 0.85 * free < use.updating < use.sampling <= free
    assert not use.plan.keeps_cache
    assert not use.plan.recompute


def test_a_large_card_keeps_its_cache(planned):
    assert planned("qwen3-1.7b", Card(80 * GIB, AMPERE))[1].plan.keeps_cache


def test_a_t4_is_planned_in_the_dtype_that_it_would_use(planned):
    _, default = planned("paper-medical", T4)
    assert default.dtype == torch.float16
    assert default.fits
    assert not planned("paper-medical", T4, dtype="float32")[1].fits


def test_long_rows_on_a_small_card_turn_gradient_checkpointing_on(planned):
    assert planned("qwen3-search", Card(8 * GIB, AMPERE))[1].plan.recompute
    with pytest.raises(InputError, match="cache_gib is too small"):
        planned("qwen3-search", T4, cache_gib=0.1)


def test_on_a_cpu_short_rollouts_share_a_long_prompt():
    sizes = memory.Sizes(qwen3("Qwen/Qwen3-1.7B"), 4, PLAIN)
    assert memory.plan(PolicyConfig(""), sizes, Workload(2000, 16, 1, 8), None).micro_batch_tokens >= 2000 + 8 * 16
