"""Which configs count as validated, and each algorithm's family."""

import copy
import pickle

import pytest
from easydict import EasyDict

from pipeline import ConfigError, load_config
from pipeline.config.algorithms import BUILT_IN
from pipeline.config.loading import as_config
from pipeline.config.schema.common import Family
from pipeline.config.validated import Config, family_of
from pipeline.envs import make_env_manager
from pipeline.replay import ReplayBuffer
from tests.support.helpers import config


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, EasyDict, lambda cfg: pickle.loads(pickle.dumps(cfg))])
def test_a_copy_of_a_loaded_config_is_taken_as_it_is_with_the_keys_that_a_script_added(duplicate):
    cfg = duplicate(load_config("cartpole_ppo"))
    cfg.policy.my_own_key = 1
    assert as_config(cfg) is cfg


def test_a_config_made_by_hand_is_validated_also_if_it_has_a_custom_section():
    made = EasyDict(env=dict(id="CartPole-v1"), policy=dict(type="ppo"), custom=dict(note=1))
    cfg = as_config(made)
    assert (type(cfg), cfg.policy.learn.epochs, cfg.custom.note) == (Config, 10, 1)
    made.policy.gama = 0.9
    with pytest.raises(ConfigError, match=r"Did you mean policy\.gamma"):
        as_config(made)


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_the_family_agrees_with_the_sections_that_the_config_has(algorithm):
    cfg = config(algorithm)
    has = {
        Family.OFFLINE: "dataset" in cfg,
        Family.OFF_POLICY: "replay" in cfg,
        Family.MULTI_AGENT: "modules" in cfg.policy,
    }
    assert ([family for family, is_so in has.items() if is_so] or [Family.ON_POLICY]) == [family_of(cfg)]


def test_a_script_may_relabel_the_type_for_a_policy_of_its_own():
    cfg = load_config("cartpole_dqn")
    cfg.policy.type = "mine"
    assert make_env_manager(cfg).action_space.n == 2
    with pytest.raises(ConfigError, match="unknown algorithm 'mine'"):
        ReplayBuffer.from_config(cfg)
