"""The adapter is the module's only state, and stays where the base is."""

import pytest
import torch

import tiny


@pytest.mark.parametrize("target", ["meta", torch.float16], ids=str)
def test_the_module_can_neither_move_nor_cast_its_adapter(target, tmp_path):
    module, tokens = tiny.fit(tmp_path, steps=1), torch.tensor([[1, 5, 9]])
    expected = module.policy.model(tokens).logits
    module.to(target)
    trained = [weight for weight in module.policy.model.parameters() if weight.requires_grad]
    assert set(map(id, module.parameters())) == set(map(id, trained))
    assert {(weight.device.type, weight.dtype) for weight in trained} == {("cpu", torch.float32)}
    assert torch.equal(module.policy.model(tokens).logits, expected)
