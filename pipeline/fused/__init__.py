"""The CPU fast path for the stock MLPs: compiled kernels, and no autograd.

It works in place on the policy's torch parameters and optimizer state. Autograd is the reference.
"""

from pipeline.fused.dqn import FusedDQN as FusedDQN
from pipeline.fused.ppo import FusedPPO as FusedPPO

__all__: list[str] = []
