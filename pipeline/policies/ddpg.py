"""Deep deterministic policy gradient (Lillicrap et al., 2016), with Gaussian exploration noise."""

from pipeline.policies.td3 import DeterministicSettings, TD3Policy


class DDPGPolicy(TD3Policy):
    """DDPG is TD3 with one critic, no delay and no noise on the target's action."""

    class Settings(DeterministicSettings):
        pass

    algorithm = "ddpg"
    defaults = {"policy.model.critics": 1}

    def update_arguments(self, rows: int) -> dict[str, object]:
        return {"noise": None, "moves_actor": True}
