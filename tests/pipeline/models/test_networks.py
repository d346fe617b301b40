import torch
from easydict import EasyDict

from pipeline.models.networks import Critics


def test_twin_critics_give_the_same_in_one_product_until_they_are_changed():
    critics, x = Critics(3, EasyDict(hidden_sizes=[7, 5], activation="tanh"), outputs=2), torch.randn(4, 3)
    outputs = [torch.stack(each) for each in (critics(x), critics._batched(x))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), critics.parameters()) for each in outputs))
    hook = critics.members[1][0].register_forward_hook(print)
    assert not critics._are_twins()
    hook.remove()
    assert critics._are_twins()
    critics.members[1][1] = torch.nn.ReLU()
    assert not critics._are_twins()
