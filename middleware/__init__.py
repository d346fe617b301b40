"""The stock middleware. docs/middleware.md lists what each reads and writes."""

from middleware.advantage import gae_estimator
from middleware.buffer import data_pusher, offpolicy_data_fetcher
from middleware.checkpoint import CkptSaver
from middleware.collect import EpisodeCollector, PPOFStepCollector, StepCollector
from middleware.evaluate import interaction_evaluator
from middleware.learn import OffPolicyLearner, multistep_trainer, trainer
from middleware.log import online_logger
from middleware.progress import progress_bar
from middleware.rollout import inferencer, rolloutor
from middleware.schedule import eps_greedy_handler, termination_checker
from middleware.transitions import TransitionList

__all__ = [
    "CkptSaver",
    "EpisodeCollector",
    "OffPolicyLearner",
    "PPOFStepCollector",
    "StepCollector",
    "TransitionList",
    "data_pusher",
    "eps_greedy_handler",
    "gae_estimator",
    "inferencer",
    "interaction_evaluator",
    "multistep_trainer",
    "offpolicy_data_fetcher",
    "online_logger",
    "progress_bar",
    "rolloutor",
    "termination_checker",
    "trainer",
]
