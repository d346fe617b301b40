import numpy as np
import torch

from pipeline.models.noisy import NoisyLinear, noise


def test_a_noisy_layer_is_a_linear_one_with_perturbed_weights():
    layer, inputs = NoisyLinear(3, 2), torch.arange(6.0).reshape(2, 3)
    with noise(np.random.default_rng(0), layer):
        (of_inputs, of_outputs), output = layer.factors, layer(inputs)
    weight = layer.weight + layer.weight_sigma * of_outputs.outer(of_inputs)
    torch.testing.assert_close(output, inputs @ weight.T + layer.bias + layer.bias_sigma * of_outputs)
    torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T + layer.bias)
