"""The stock middleware. docs/middleware.md lists what each reads and writes."""

from middleware.advantage import gae_estimator, multi_agent_gae_estimator, vtrace_estimator
from middleware.battle import BattleCollector, OpponentPool
from middleware.buffer import data_pusher, offpolicy_data_fetcher
from middleware.checkpoint import CkptSaver
from middleware.collect import EpisodeCollector, PPOFStepCollector, StepCollector
from middleware.compact import compact_observations, with_next_obs
from middleware.evaluate import interaction_evaluator
from middleware.exchange import ContextExchanger, ModelExchanger
from middleware.hindsight import hindsight_relabeler
from middleware.learn import OffPolicyLearner, multistep_trainer, trainer
from middleware.log import online_logger
from middleware.merging import stack_collectors
from middleware.offline import offline_data_fetcher, offline_data_saver
from middleware.progress import progress_bar
from middleware.reshape import (
    concat_episodes,
    pad_episodes,
    postprocess,
    reset_each_iteration,
    reward_clipper,
    store_on,
    truncate_cuts,
    whole_episodes,
)
from middleware.rollout import inferencer, rolloutor
from middleware.schedule import eps_greedy_handler, termination_checker
from middleware.stepping import exploration_type, policy_versioner, step_counter
from middleware.transitions import TransitionList

__all__ = [
    "BattleCollector",
    "CkptSaver",
    "ContextExchanger",
    "EpisodeCollector",
    "ModelExchanger",
    "OffPolicyLearner",
    "OpponentPool",
    "PPOFStepCollector",
    "StepCollector",
    "TransitionList",
    "compact_observations",
    "concat_episodes",
    "data_pusher",
    "eps_greedy_handler",
    "exploration_type",
    "gae_estimator",
    "hindsight_relabeler",
    "inferencer",
    "interaction_evaluator",
    "multi_agent_gae_estimator",
    "multistep_trainer",
    "offline_data_fetcher",
    "offline_data_saver",
    "offpolicy_data_fetcher",
    "online_logger",
    "pad_episodes",
    "policy_versioner",
    "postprocess",
    "progress_bar",
    "reset_each_iteration",
    "reward_clipper",
    "rolloutor",
    "stack_collectors",
    "step_counter",
    "store_on",
    "termination_checker",
    "trainer",
    "truncate_cuts",
    "vtrace_estimator",
    "whole_episodes",
    "with_next_obs",
]
