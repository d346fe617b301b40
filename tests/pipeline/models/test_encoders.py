import numpy as np
import torch
from gymnasium import spaces

from pipeline.models.encoders import ImageEncoder


def test_a_rollout_of_images_is_encoded_in_pieces_with_the_same_result():
    torch.manual_seed(0)
    encoder = ImageEncoder(spaces.Box(0, 255, (3, 10, 10), np.uint8))
    images = torch.randint(256, (600, 3, 10, 10), dtype=torch.uint8)
    whole = encoder.layers(images / 255)
    sizes = []
    encoder.layers.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with torch.no_grad():
        torch.testing.assert_close(encoder(images), whole)
    assert sizes == [256, 256, 88]
