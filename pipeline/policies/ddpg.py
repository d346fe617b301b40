"""Deep deterministic policy gradient (Lillicrap et al., 2016), with Gaussian exploration noise."""

from pipeline.policies.td3 import TD3Policy


class DDPGPolicy(TD3Policy):
    """TD3 with one critic, no delay and no noise on the target's action."""

    algorithm = "ddpg"
    _critics = 1

    def _target_noise(self, rows: int) -> None:
        return None
