from torch import nn

from pipeline.models.targets import make_target, sync_target


def test_a_soft_sync_moves_weights_and_copies_buffers():
    online = nn.BatchNorm1d(1)
    target = make_target(online)
    online.weight.data.fill_(5), online.running_mean.fill_(7)
    sync_target(target, online, tau=0.25)
    assert (target.weight.item(), target.running_mean.item(), target.training) == (2, 7, False)
