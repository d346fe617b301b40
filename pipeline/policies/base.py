"""`Policy`, the base class of algorithms. docs/guides/own-algorithms.md shows how to write one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, cast

import numpy as np
import torch
from gymnasium.spaces import Discrete, flatdim
from torch import Tensor, nn

from pipeline.config.schema.common import Family
from pipeline.config.validated import Config, family_of, is_eps_greedy
from pipeline.connectors import Connectors
from pipeline.data.batch import Batch
from pipeline.data.schedules import make_schedule
from pipeline.data.spaces import Space
from pipeline.data.trees import Tree
from pipeline.kernel.errors import UsageError
from pipeline.models.distributions import TensorOrArray
from pipeline.models.encoders import Features, NetworkInput, RecurrentEncoder, encoder_of
from pipeline.models.exploration import EpsilonGreedy
from pipeline.models.losses import optional_column
from pipeline.models.optimizers import Optimizer
from pipeline.models.scheduled_optimizers import ParameterGroup, Rate
from pipeline.policies.common import building, checks, native_acting, policy_state, ranks, rollouts
from pipeline.policies.common.action_distribution import ActionDistribution
from pipeline.policies.common.attributes import Attributes, Saved
from pipeline.policies.common.checks import ACTION_KINDS
from pipeline.policies.common.fast_path import fused_functions
from pipeline.policies.common.inference import Inference, RNNState, as_input, takes_arrays
from pipeline.policies.common.learner import Learner
from pipeline.policies.common.memory_needs import network_within_memory
from pipeline.policies.common.paths import update_path
from pipeline.policies.common.torch_settings import are_usual, fit_for_autograd, usual_settings, with_usual_settings
from pipeline.policies.configured import ConfiguredPolicy
from pipeline.policies.masks import masks_for
from pipeline.policies.protocol import ActingMethod, ActingState, ArrayActor, BegunRollout, Metrics, Observations
from pipeline.system.seeding import derive_seed, make_rng, seeded_globals

__all__ = ["Policy", "takes_arrays"]


class Policy(ConfiguredPolicy):
    """The base class of algorithms, which say how to act with a network and how to improve it.

    A subclass defines `build_model`, `build_learner` and `update`, and as far as the defaults do not suit it,
    `actor_outputs`, `best_action` and `explore`. Those hooks see observations and actions as the network does: after
    the connectors, and with a bounded Box scaled to [-1, 1]. The network is in train mode only inside `update`.
    Whatever the policy keeps in its attributes goes into its checkpoints.

    Args:
        model: A network to use in place of the one that the config describes.
        connectors: The `Connectors` to use in place of those that the config describes.

    Attributes:
        action_kinds: The actions that it takes: some of `discrete`, `bounded_box`, `unbounded_box` and `mixed`.
        network_signature: What a user's own network must compute, for error messages.
        records_distribution: Whether each action is stored with the outputs that it was drawn from. A rollout then
            gets the column `logp`.
        learner_only: The attributes that acting never reads, which need not be sent to collectors.
        settings: The config's `policy` section.
        action_size: The number of Discrete actions, or of Box dimensions.
        distribution: The categorical, Gaussian or mixed distribution over the actions.
        exploration: With `EpsGreedySettings` and Discrete actions, an `EpsilonGreedy`.
        act_rng: A NumPy generator for exploring.
        learn_rng: A NumPy generator for learning.
        updates: How many updates it has made.
        env_step: The step that the schedules stand at.
        lr_scale: A factor on all learning rates, from the next `set_step` on.
    """

    action_kinds: ClassVar[Collection[str]] = tuple(ACTION_KINDS)
    network_signature: ClassVar[str] = ""
    records_distribution: ClassVar[bool] = False
    loads_whole_acting_state = False  # What only a collector changes, such as its exploration noise, stays its own.

    settings: Any  # An instance of the subclass's `Settings`, as an `EasyDict`.
    connectors: Connectors
    updates: int = 0
    env_step: int = 0

    def __init__(
        self,
        cfg: Config,
        observation_space: Space,
        action_space: Space,
        model: nn.Module | None = None,
        *,
        connectors: Connectors | None = None,
    ) -> None:
        self._accept_config(cfg)
        cfg, self.settings = self.cfg, self.cfg.policy
        self.observation_space, self.action_space = observation_space, action_space
        self.device, self.network_was_passed = checks.check_device(cfg.device), model is not None
        self.connectors = building.bound_connectors(cfg, connectors, observation_space, action_space, model)
        checks.check_action_space(cfg.policy.type, self.action_kinds, self.connectors.action_space, action_space)
        self.action_size: int = flatdim(self.connectors.action_space)
        self.distribution = ActionDistribution(self.connectors.action_space)
        self.masks = masks_for(cfg.policy.get("action_mask"), self.connectors, action_space)
        self.act_rng, self.learn_rng = make_rng(cfg.seed, "act"), make_rng(cfg.seed, "learn")
        explores_by_eps = is_eps_greedy(cfg) and isinstance(self.connectors.action_space, Discrete)
        self.exploration = EpsilonGreedy(cfg, self.action_size) if explores_by_eps else None
        self.lr_scale, self.updates, self.env_step, self.learners = 1.0, 0, 0, self.learners
        self._is_on_policy = family_of(cfg) is Family.ON_POLICY
        self._learner = Learner(cfg, self.device)
        self._inference = Inference(cfg, self._learner.is_in_bfloat16)
        self.fast_path = fused_functions(self, self._learner)
        with building.on_one_thread(cfg.threads), seeded_globals(derive_seed(cfg.seed, "weights")):
            with network_within_memory(cfg, self.connectors.observation_space, action_space):
                self.setup()
                network = building.network_for(
                    cfg, model, self.connectors, self.build_model, observation_space, action_space
                )
            self.model = network.to(self.device).eval()
            self.has_memory = isinstance(encoder_of(network), RecurrentEncoder)
            self._inference.check(self)
            self._learner.build(self)
        self.threads = torch.get_num_threads()
        if cfg.policy.collect.compile:
            self.compile()
        self._attributes = Attributes(self, policy_state.BASE_ATTRIBUTES)
        self._note_network()

    # What an algorithm defines.

    def setup(self) -> None:
        """Make what the algorithm keeps besides its networks. It is called once, before `build_model`."""

    def build_model(self, inputs: int, settings: Any) -> nn.Module | Mapping[str, nn.Module]:
        """Build `self.model` for a vector of `inputs` features, from the section `policy.model`.

        Return one network, or a dict of several. The encoders for images and the RNN are put before each.
        """
        raise UsageError(f"{type(self).__name__} has no build_model(inputs, settings). Define it, or pass a model.")

    def check_model(self, obs: NetworkInput, rows: int) -> None:
        """Raise if the outputs of `self.model`, which may be a user's own network, do not suit the algorithm."""

    def build_learner(self) -> None:
        """Make the optimizers and the target networks. It is called again if the model's parameters are replaced."""

    def actor_outputs(self, obs: NetworkInput) -> Tensor | Sequence[Tensor]:
        """Compute what acting needs from the network, such as logits, Q values, or a mean and a log std."""
        outputs: Tensor | Sequence[Tensor] = self.model(obs)
        return outputs

    @takes_arrays
    def best_action(self, outputs: Sequence[TensorOrArray], mask: TensorOrArray | None) -> TensorOrArray:
        """Choose each row's greedy action from the `actor_outputs`. By default: the highest score, or the mean."""
        return self.distribution.best(outputs if mask is None else self.distribution.shaped(outputs, mask))

    @takes_arrays
    def explore(self, outputs: Sequence[Any], mask: Any, draws: Any = None, **kwargs: Any) -> Any:
        """Choose each row's action for collecting, and return those or a dict of `action` and columns to record.

        By default it is a sample of `self.distribution`, or with `EpsGreedySettings`, epsilon-greedy. `kwargs` are
        `ctx.collect_kwargs`. An `explore` that has the parameter `draws` is given one step of `exploration_draws`,
        and is compiled in one piece with the network.
        """
        if self.exploration is not None:
            return self.exploration(self._inference.best_action(self, outputs, mask), kwargs.get("eps"), mask, draws)
        shaped = outputs if mask is None else self.distribution.shaped(outputs, mask)
        if draws is None:
            return self.distribution.sample(shaped, self.act_rng)
        return self.distribution.sample_with(shaped, draws)

    def exploration_draws(self, steps: int, rows: int) -> np.ndarray:
        """Draw the random numbers [steps, rows, ...] for the coming calls of `explore`.

        By default: Gumbel for each logit and normal for each dimension, or for epsilon-greedy, one uniform number.
        """
        if self.exploration is not None:
            return self.exploration.draws(steps * rows).reshape(steps, rows)
        return self.distribution.draws(self.act_rng, steps, rows)

    def state_value(self, obs: NetworkInput, mask: Tensor | None) -> Tensor:
        """Estimate each row's return. Advantage estimators need this, and `load_policy(...).value` offers it."""
        raise UsageError(f"{type(self).__name__} has no state_value(obs, mask) method, so it gives no values.")

    def update(self, batch: Batch, *args: Any, **kwargs: Any) -> Mapping[str, Tensor]:
        """Take the gradient steps for one sample of replay, batch of a dataset or minibatch of a rollout.

        Return scalar metrics, and for prioritized replay each row's `td_error`.
        """
        raise UsageError(f"{type(self).__name__} has no update(batch) method, so it can't learn.")

    def update_arguments(self, rows: int) -> Mapping[str, object]:
        """Return further arguments for the next `update` of this many rows: numbers that change, and noise."""
        return {}

    def update_targets(self) -> None:
        """Move the target networks. It is called after each `update`, when `self.updates` has counted that."""

    def continues_epochs(self, metrics: dict[str, Any]) -> bool:
        """Decide from the metrics of a rollout's minibatch whether the next one follows."""
        return True

    def updates_are_alike(self) -> bool:
        """Tell whether all minibatches of a rollout can be learned from without Python between them, which is quicker.

        That holds if `update_arguments` stays the same, and `update_targets` and `continues_epochs` have nothing to
        do. The answer does not count for a subclass that overrides one of those three.
        """
        return True

    def training_rows(self, batch: Batch) -> Batch:
        """Turn a whole rollout into the rows that its minibatches are cut from."""
        return rollouts.training_rows(self, self._inference, batch)

    # What an algorithm calls.

    def make_optimizer(
        self,
        parameters: Iterable[Tensor] | Sequence[ParameterGroup],
        lr: Rate | None = None,
        *,
        eps: float | None = None,
        plain_adam: bool = False,
    ) -> Optimizer:
        """Build the optimizer that `policy.learn` names, whose rate follows its schedule.

        Args:
            parameters: Tensors, or dicts of `params` and their `lr`.
            lr: A number or a schedule, in place of `policy.learn.lr`.
            eps: The algorithm's default for the optimizer's `eps`.
            plain_adam: Use Adam without weight decay whatever the config says, as suits a temperature.
        """
        given = list(parameters)
        is_grouped = bool(given) and isinstance(given[0], Mapping)
        groups = given if is_grouped else [ParameterGroup(params=cast(list[Tensor], given), lr=lr)]
        return self._learner.optimizers.make(cast(list[ParameterGroup], groups), self.env_step, eps, plain_adam)

    def gradient_step(self, optimizer: Optimizer, loss: Tensor, *, clip: bool = True) -> Tensor:
        """Step this optimizer's parameters down the loss, and return the gradient's norm before clipping.

        The gradient is averaged over the learners, and clipped to `policy.learn.max_grad_norm`. If it or the loss is
        not finite, the step is skipped, and the run stops.
        """
        return self._learner.step(optimizer, loss, self.settings.learn.max_grad_norm if clip else None)

    def scheduled(self, setting: Rate) -> float:
        """Return the present value of a setting that is a number or a schedule."""
        if type(setting) is float:
            return setting
        schedule, step = make_schedule(setting), self.env_step
        # While a method is compiled, the step is a stand-in, of which `math.cos` would fix the present value.
        return cast(float, step.passed_to(schedule)) if hasattr(step, "passed_to") else schedule(step)

    def encode(self, obs: NetworkInput) -> NetworkInput:
        """Run the encoder that the model's networks share, if there is one. They take the result in place of `obs`."""
        encoder = encoder_of(self.model)
        return obs if encoder is None or isinstance(obs, Features) else Features(encoder(obs))

    @with_usual_settings
    @torch.no_grad()
    def action_log_probs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each collected action now, and that when it was collected."""
        rows = rollouts.training_rows(self, self._inference, batch)
        outputs = rollouts.present_outputs(self, self._inference, batch)
        return self.distribution.log_prob_and_entropy(outputs, rows.action, optional_column(rows, "action_mask"))[
            0
        ], rows.logp

    def standardized(self, values: Tensor) -> Tensor:
        """Shift and scale a minibatch's values to a mean of 0 and a standard deviation of 1, over all ranks."""
        return ranks.standardized(values, self.learners)

    def mean_over_learners(self, value: Tensor | float) -> float:
        """Average a number over the learners of a launched run, so that they all decide alike."""
        if self.learners is None:
            return float(value)
        self.learners.average([mean := torch.as_tensor(value, device=self.device).detach().float().clone()])
        return float(mean)

    # What middleware call. These take observations and give actions in the env's own units. For observations on
    # the policy's accelerator, the results lie there too.

    def collect(self, obs: Observations, **kwargs: Any) -> Batch:
        """Return an exploring `action` for each row, or the best with `greedy=True`, and further columns to record."""
        return Batch(self._inference.act(self, "collect", as_input(self, obs, kwargs.get("mask")), **kwargs))

    def greedy(self, obs: Observations, mask: np.ndarray | None = None, state: RNNState | None = None) -> Batch:
        """Return each row's best `action` among those that `mask` allows, without drawing random numbers."""
        return Batch(self._inference.act(self, "greedy", as_input(self, obs, mask), mask=mask, state=state))

    def on_arrays(self, method: ActingMethod, with_masks: bool = False) -> ArrayActor | None:
        """Return `collect` or `greedy` as a function on arrays, unless overridden."""
        is_ours = getattr(getattr(self, method), "__func__", None) is getattr(Policy, method)
        return self._inference.actor(self, method, with_masks) if is_ours else None

    def why_not_native(self) -> str | None:
        """Say what keeps a whole rollout from being one native call, as far as that is known before it."""
        return native_acting.why_not_native(self, Policy)

    def begin_rollout(self, obs: Tree, steps: int, kwargs: Mapping[str, Any]) -> BegunRollout | str:
        """Act for the first of this many steps, so that native code can take the others; or say why it can't."""
        return native_acting.begin_rollout(self, self._inference, obs, steps, kwargs)

    def raise_for_step(self, obs: Tree, drawn: Sequence[np.ndarray | None], kwargs: Mapping[str, Any]) -> NoReturn:
        """Repeat a step of a native rollout that has failed, so that torch raises the error."""
        native_acting.raise_for_step(self, obs, drawn, kwargs)

    def initial_state(self, rows: int) -> np.ndarray | None:
        """Return the RNN state at an episode's start, or None if the network is not recurrent."""
        encoder = encoder_of(self.model) if self.has_memory else None
        return None if encoder is None else np.zeros((rows, cast(RecurrentEncoder, encoder).state_size), np.float32)

    def next_state(self, obs: Observations, state: RNNState) -> Tensor:
        """Return the RNN state after these observations."""
        return self._inference.next_state(self, as_input(self, obs), state)

    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        """Return the critic's estimate for each row, in reward units. Only Q values depend on the action `mask`."""
        return self._inference.value(self, as_input(self, obs), state, self.masks.for_valuing(obs, mask))

    def learn(self, batch: Batch) -> Metrics | Sequence[Metrics]:
        """Update once on a sample and return its metrics; or for `epochs` on a rollout, and return a list of them."""
        learn = self._learner.learn_from_rollout if self._is_on_policy else self._learner.learn_from_sample
        if are_usual():
            return learn(self, batch)
        with usual_settings():
            return learn(self, fit_for_autograd(batch))

    def reset(self, env_ids: Sequence[int] | None = None) -> None:
        """Do nothing, because the caller holds each env's RNN state and passes it as `state`."""

    def set_step(self, env_step: int) -> None:
        """Move the schedules to this env step. An optimizer that `make_optimizer` did not build keeps its own rate."""
        self.env_step = env_step
        self._learner.follow_schedules(self)

    def compile(self, **options: Any) -> None:
        """Act through `torch.compile`, with these options. Learning is not affected."""
        self._inference.compiled_outputs = torch.compile(self.actor_outputs, **options)

    @property
    def fused(self) -> bool:
        """Whether the next update takes the fused path."""
        return update_path(self).is_fused

    def state_dict(self) -> dict[str, Any]:
        return policy_state.state_of(self, self._learner, self._attributes)

    @with_usual_settings
    def load_state_dict(self, state: dict[str, Any]) -> None:
        policy_state.load_into(self, self._learner, self._attributes, fit_for_autograd(state))

    def acting_state(self) -> ActingState:
        return super().acting_state() | policy_state.further_acting_state(self, self._attributes)

    def load_acting_state(self, state: ActingState) -> None:
        super().load_acting_state(state)
        policy_state.load_further_acting_state(self, self._attributes, state)

    def __getstate__(self) -> dict[str, Any]:
        # What is compiled refers to this instance, so a copy must not use it.
        inference = Inference(self.cfg, self._learner.is_in_bfloat16)
        return {**self.__dict__, "fast_path": {}, "_inference": inference, "learners": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.fast_path = fused_functions(self, self._learner)

    def _finish_building(self, arguments: list[object]) -> None:
        if self.settings is not self.cfg.policy:
            raise UsageError(
                f"{type(self).__name__} has replaced `settings`, which is cfg.policy. Rename your attribute."
            )
        self._attributes = Attributes(self, policy_state.BASE_ATTRIBUTES)  # Now with the subclass's own.
        super()._finish_building(arguments)

    def _follow_new_weights(self, attributes: Mapping[str, Saved]) -> None:
        self._learner.build(self)
        self._attributes.load_into(self, {name: each for name, each in attributes.items() if name in vars(self)})
