"""The env of an offline run, whose wrappers never see the observations that the policy learns from."""

import copy
from contextlib import closing

from pipeline import ConfigError
from pipeline.config.validated import Config
from pipeline.data.spaces import Space
from pipeline.envs import EnvManager, make_env_manager
from pipeline.envs.statistics import is_untrained_normalizer, lacks_observation_statistics
from pipeline.kernel.errors import log
from pipeline.policies.common.init_from import env_statistics_to_start_from, starts_here


def spaces_of_offline_env(cfg: Config) -> tuple[Space, Space]:
    """Return the observation and the action space. Refuse a new run in which a normaliser would lack its statistics."""
    one_env = copy.deepcopy(cfg)
    one_env.eval.num_envs = 1
    with closing(make_env_manager(one_env, evaluation=True)) as env:
        env.open()
        if starts_here(cfg):
            _check_statistics(cfg, env)
        return env.observation_space, env.action_space


def _check_statistics(cfg: Config, env: EnvManager) -> None:
    if not (lacking := env.find_wrappers(lacks_observation_statistics)):
        return
    given = env_statistics_to_start_from(cfg)
    supplied = {step["wrapper"] for step in given["observation_steps"]} if given else set()
    if not (lacking := [name for name in lacking if name not in supplied]):
        return
    message = (
        f"env.wrappers: an offline run can't learn the statistics of the env's {' and '.join(lacking)}, so the policy "
        "would act on another scale than the dataset's. If `rlpipe record RUN` made the dataset through that wrapper, "
        "add init_from=RUN and leave policy.model unset, to take that run's statistics and weights. If the dataset "
        "holds raw observations, remove the wrapper, and set "
        "'policy.connectors.env_to_model=[normalize_observations]'."
    )
    if set(lacking) & set(env.find_wrappers(is_untrained_normalizer)):
        raise ConfigError(message)
    log.warning("%s", message)  # A user's own moments may be those of one episode.
