"""The packed encoders against transformers' own, on tiny random models."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from lit_rubric.judges.packed import PackedBert, PackedDeberta, pack

TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "pooler_hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
DEBERTA_V3 = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "position_buckets": 8,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}


@pytest.fixture(params=[[40, 3, 17], [6, 6], [1]], ids=["padded", "even", "one token"])
def batch(request):
    torch.manual_seed(0)
    lengths = torch.tensor(request.param)
    mask = torch.arange(lengths.max()) < lengths[:, None]
    return {"input_ids": torch.randint(2, 50, mask.shape), "attention_mask": mask.long()}


def before_and_after(model, batch):
    before = model.eval()(**batch)
    pack(model)
    return before, model(**batch)


@pytest.mark.parametrize(
    ("settings", "packed"),
    [
        ({}, True),
        ({"conv_kernel_size": 3}, True),
        ({"position_buckets": -1, "max_relative_positions": 5, "position_biased_input": True}, True),
        ({"share_att_key": False}, False),
        ({"pos_att_type": ["c2p"]}, False),
        ({"relative_attention": False}, False),
        ({"conv_kernel_size": 3, "num_hidden_layers": 1}, False),
    ],
)
def test_a_deberta_keeps_its_logits(settings, packed, batch):
    config = AutoConfig.for_model("deberta-v2", **TINY | DEBERTA_V3 | settings)
    model = AutoModelForSequenceClassification.from_config(config)
    before, after = before_and_after(model, batch)
    torch.testing.assert_close(after.logits, before.logits, atol=1e-4, rtol=0)
    assert isinstance(model.deberta.encoder, PackedDeberta) == packed


@pytest.mark.parametrize(
    ("family", "settings", "packed"),
    [
        ("bert", {}, True),
        ("bert", {"is_decoder": True}, False),
        ("bert", {"output_hidden_states": True}, False),
        ("bert", {"attn_implementation": "eager"}, False),
        ("mpnet", {}, False),
        ("deberta-v2", DEBERTA_V3, False),
    ],
)
def test_an_embedder_keeps_the_state_of_every_real_token(family, settings, packed, batch):
    model = AutoModel.from_config(AutoConfig.for_model(family, **TINY | settings))
    before, after = before_and_after(model, batch)
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(after.last_hidden_state[real], before.last_hidden_state[real], atol=1e-4, rtol=0)
    assert isinstance(model.encoder, PackedBert) == packed
