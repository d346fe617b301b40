"""The base class of the single-agent algorithms: their network, connectors, random streams and saved state."""

from __future__ import annotations

import importlib.util
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import flatdim
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from pipeline.config.loading import as_config
from pipeline.config.validated import Config
from pipeline.connectors import Connectors, TimeAxis
from pipeline.data.batch import Batch, map_tensors, to_arrays, to_device
from pipeline.data.schedules import make_schedule
from pipeline.data.spaces import Space, check_supported, example_rows
from pipeline.data.trees import Columns, Tree
from pipeline.kernel.errors import ConfigError, TrainingError, log
from pipeline.models.encoders import Features, NetworkInput, RecurrentEncoder, encoder_of, recurrent_encoder_of
from pipeline.models.gradient_steps import GradientSteps
from pipeline.models.optimizers import FlatAdam, Optimizer
from pipeline.policies.common import building, checks
from pipeline.policies.common.replay_batch import ReplayBatch, as_single_steps
from pipeline.policies.common.subclassing import stock_class_of
from pipeline.policies.masks import masks_for
from pipeline.policies.protocol import ActingMethod, ArrayActor, Metrics, Observations
from pipeline.policies.stock import StockPolicy
from pipeline.system.seeding import derive_seed, make_rng, seeded_globals
from pipeline.system.threads import allowed_threads

if TYPE_CHECKING:
    from pipeline.fused.guard import Guard

ActorFunction = Callable[[Tree], Sequence[np.ndarray]]  # Computes `_actor_outputs` from arrays to arrays.
RNNState = Tensor | np.ndarray  # [rows, state size]
DUMMY_ROWS = 5  # The size of the batch on which a new network is checked.


class Policy(StockPolicy):
    """An algorithm: how to act with a network, and how to improve it.

    Every method works on whole batches, with observations and actions in the env's units.
    The network rests in eval mode, and is in train mode only while it is updated.
    """

    algorithm: ClassVar[str]
    network_signature: ClassVar[str]
    _optimizer_names: ClassVar[tuple[str, ...]] = ("optimizer",)

    def __init__(
        self,
        cfg: Config,
        observation_space: Space,
        action_space: Space,
        model: nn.Module | None = None,
        *,
        connectors: Connectors | None = None,
    ) -> None:
        cfg = as_config(cfg)
        if cfg.policy.type != self.algorithm:
            raise ConfigError(
                f"policy.type: the config is for {cfg.policy.type}, but was given to {type(self).__name__}. "
                f"Set policy.type={self.algorithm}."
            )
        check_supported(observation_space)
        check_supported(action_space)
        self.cfg = cfg
        self.observation_space, self.action_space = observation_space, action_space
        self.device = checks.check_device(cfg.device)
        self._on_cpu = self.device.type == "cpu"
        if cfg.threads is not None:
            torch.set_num_threads(1)  # The last bits of the initial weights would depend on the number of threads.

        self.network_was_passed = model is not None
        is_stock = model is None and cfg.policy.model.network is None
        self.connectors: Connectors = building.chosen_connectors(cfg.policy.get("connectors", {}), connectors).bind(
            observation_space,
            action_space,
            device=self.device,
            gamma=cfg.policy.gamma,
            flatten=is_stock,
            keep_images=cfg.policy.model.get("cnn", False),
            pack_actions=True,
            refuse=(TimeAxis,),
        )
        checks.check_action_space(self.algorithm, self.connectors.action_space, action_space)
        self._action_size = flatdim(self.connectors.action_space)
        self.masks = masks_for(cfg.policy.get("action_mask"), self.connectors, action_space)
        self._lr = make_schedule(cfg.policy.learn.lr)
        self._has_warned_of_lr = False
        self._env_step = 0
        self._updates = 0
        self._act_rng = make_rng(cfg.seed, "act")
        self._learn_rng = make_rng(cfg.seed, "learn")
        self._dropout_state = torch.Generator().manual_seed(derive_seed(cfg.seed, "dropout")).get_state()
        if self.device.type == "cuda":  # Dropout there draws on the device's generator, which checkpoints hold.
            torch.cuda.manual_seed_all(derive_seed(cfg.seed, "dropout"))
        self._fused: Any = None  # What `_build_fused` returns. Each algorithm's has other methods.
        self._configure(cfg.policy)

        with seeded_globals(derive_seed(cfg.seed, "weights")):
            if is_stock:
                model = building.stock_network(cfg.policy.model, self.connectors.observation_space, self._stock_network)
            else:
                model = building.own_network(
                    cfg.policy.model, model, self.connectors, (observation_space, action_space)
                )
            self.model = model.to(self.device).eval()
            self.has_memory = isinstance(encoder_of(model), RecurrentEncoder)
            dummy_obs = self._model_input(example_rows(self.connectors.recorded_space, DUMMY_ROWS))
            checks.check_connected(dummy_obs, self.connectors.observation_space, DUMMY_ROWS)
            with checks.trying_network(self.model, self.network_signature):
                self._check_network(self._remembering(dummy_obs, None)[0] if self.has_memory else dummy_obs)
        if cfg.threads is not None:
            torch.set_num_threads(threads := allowed_threads(cfg.threads))
            threadpool_limits(threads, user_api="blas")
        self.threads = torch.get_num_threads()
        self._trained_parameters = list(self.model.parameters())
        self._build_learner()
        self._as_built = self._outline()
        self._compiled_actor: Callable[[NetworkInput], Sequence[Tensor]] | None = None
        if cfg.policy.collect.compile:
            self.compile()
        # Deleting the fused package must cost nothing but speed.
        is_plain = is_stock and encoder_of(model) is None and not _replaces_internals(type(self))
        if cfg.fused and self._on_cpu and is_plain and importlib.util.find_spec("pipeline.fused"):
            self._fused = self._build_fused()

    @property
    def fused(self) -> bool:
        """Whether the next update takes the fused path."""
        return self._fused is not None and self.learners is None and self._fused.can_learn(self)

    @property
    def was_customized(self) -> bool:
        stock = stock_class_of(type(self))
        methods = ("greedy", "value", "_exploit", "_actor_outputs")
        is_overridden = any(
            getattr(getattr(self, name), "__func__", None) is not getattr(stock, name) for name in methods
        )
        return is_overridden or self._outline() != self._as_built

    def compile(self, **options: Any) -> None:
        """Act through `torch.compile`, with these options. Learning is not affected."""
        self._compiled_actor = torch.compile(self._actor_outputs, **options)

    def collect(self, obs: Observations, **kwargs: Any) -> Batch:
        """Return an exploring `action` for each row, or the best with `greedy=True`, and further columns to record."""
        return Batch(self._decide(self._explore, self._actor_for(obs := to_arrays(obs)), obs, **kwargs))

    def greedy(self, obs: Observations, mask: np.ndarray | None = None, state: RNNState | None = None) -> Batch:
        """Return each row's best `action` among those that `mask` allows, without drawing random numbers."""
        return Batch(self._decide(self._exploit, self._actor_for(obs := to_arrays(obs)), obs, mask, state))

    def on_arrays(self, method: ActingMethod, with_masks: bool = False) -> ArrayActor | None:
        """Return `collect` or `greedy` as a function on arrays, for the network as it is now, unless overridden."""
        if getattr(getattr(self, method), "__func__", None) is not _STOCK_METHODS[method]:
            return None
        choose = self._explore if method == "collect" else self._exploit
        if self.has_memory or self.masks.is_in_obs or with_masks:
            return partial(self._decide, choose, self._actor())
        return partial(choose, self._actor())

    def initial_state(self, rows: int) -> np.ndarray | None:
        """Return the RNN state at an episode's start, or None if the network is not recurrent."""
        return np.zeros((rows, recurrent_encoder_of(self.model).state_size), np.float32) if self.has_memory else None

    def next_state(self, obs: Observations, state: RNNState) -> Tensor:
        """Return the RNN state after these observations."""
        return self._remembering(self._model_input(obs), state)[1].cpu()

    @abstractmethod
    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        """Return the critic's estimate for each row, in reward units. Only Q values depend on the action `mask`."""

    @abstractmethod
    def learn(self, batch: Batch) -> Metrics | Sequence[Metrics]:
        """Update on a batch, and return a dict of metrics, or a list with one for each update."""

    @property
    def updates(self) -> int:
        return self._updates

    def reset(self, env_ids: Sequence[int] | None = None) -> None:
        """Do nothing, because the caller holds each env's RNN state and passes it as `state`."""

    def set_step(self, env_step: int) -> None:
        """Move the schedules to this env step. An optimizer that the user put in keeps its own rate."""
        self._env_step = env_step
        lr = self._lr(env_step)
        if lr == 0 and self._updates and not self._has_warned_of_lr:
            self._has_warned_of_lr = True
            log.warning("The learning rate has decayed to 0 at env step %d: further updates change nothing.", env_step)
        for name in self._optimizer_names:
            if type(optimizer := getattr(self, name)) is FlatAdam:
                optimizer.lr = lr

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "parts": {name: part.state_dict() for name, part in self._stateful_parts().items()},
            "connectors": self.connectors.state_dict(),
            "env_step": self._env_step,
            "updates": self._updates,
            "random": {
                "act": self._act_rng.bit_generator.state,
                "learn": self._learn_rng.bit_generator.state,
                "dropout": self._dropout_state,
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.connectors.load_state_dict(state.get("connectors", {}))
        self.model.load_state_dict(state["model"])
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state["parts"][name])
        self._env_step, self._updates = state["env_step"], state["updates"]
        self._act_rng.bit_generator.state = state["random"]["act"]
        self._learn_rng.bit_generator.state = state["random"]["learn"]
        self._dropout_state = state["random"]["dropout"].clone()

    def __getstate__(self) -> dict[str, Any]:
        # The fused path holds views of this instance's tensors, which a copy must not use.
        return {**self.__dict__, "_fused": None, "_compiled_actor": None, "learners": None}

    @abstractmethod
    def _configure(self, settings: Any) -> None:
        """Read `cfg.policy`. Each algorithm annotates `settings` with its own class from `pipeline.config.schema`."""

    @abstractmethod
    def _stock_network(self, inputs: int, settings: Any) -> nn.Module:
        """Build the network for `inputs` features from `cfg.policy.model`, without its encoder."""

    @abstractmethod
    def _check_network(self, obs: NetworkInput) -> None:
        """Raise if the network's outputs for `DUMMY_ROWS` rows are not as documented."""

    @abstractmethod
    def _build_learner(self) -> None:
        """Make the optimizers and targets for the network's present parameters."""

    @abstractmethod
    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        """Compute what acting needs from the network, such as logits or a mean action."""

    @abstractmethod
    def _explore(self, actor: ActorFunction, obs: Tree, **kwargs: Any) -> Columns:
        """Choose the actions for `collect` from `actor(obs)`, and add the columns that learning needs."""

    @abstractmethod
    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        """Choose the actions for `greedy` from `actor(obs)`."""

    def _decide(
        self,
        choose: Callable[..., Columns],
        actor: ActorFunction,
        obs: Tree,
        mask: np.ndarray | None = None,
        state: RNNState | None = None,
        **kwargs: Any,
    ) -> Columns:
        """Find the mask and step the RNN, and then call `choose`, which is `_explore` or `_exploit`."""
        mask, after = self.masks.for_acting(obs, mask), {}
        if self.has_memory:
            obs, next_state = self._remembering(self._model_input(obs), state)
            after["next_state"] = next_state.numpy(force=True)
        return {**choose(actor, obs, mask=mask, **kwargs), **after}

    @torch.no_grad()
    def _remembering(self, seen: Tensor | Batch, state: RNNState | None) -> tuple[Features, Tensor]:
        """Step the RNN on the network's input `seen`, and return the features and the next state."""
        state = self.initial_state(len(seen)) if state is None else state
        features, next_state = recurrent_encoder_of(self.model).step(seen, torch.as_tensor(state, device=self.device))
        return Features(features), next_state

    def _seen(self, obs: Observations, state: RNNState | None) -> NetworkInput:
        """Turn the observations of single steps into the network's input, through the RNN if there is one."""
        return self._remembering(self._model_input(obs), state)[0] if self.has_memory else self._model_input(obs)

    @torch.no_grad()
    def _once_through_front(self, seen: NetworkInput) -> NetworkInput:
        """Run the encoder once without a gradient, for the passes that must not train it."""
        encoder = encoder_of(self.model)
        return seen if encoder is None else Features(encoder(seen))

    def _actor(self) -> ActorFunction:
        """Return the quickest form of `_actor_outputs` on the env's arrays: the fused one if it applies, or torch's."""
        if self._fused is None or self._compiled_actor is not None or not self._fused.can_act(self):
            return self._torch_actor
        fused: ActorFunction = self._fused.actor_outputs
        to_model = self.connectors.env_to_model
        return (lambda obs: fused(to_model.array("obs", obs))) if to_model.active_stages else fused

    def _actor_for(self, obs: Tree) -> ActorFunction:
        """Return `_actor()`, or torch's form if `obs` has other leading axes than rows, which only torch takes."""
        shape = self.connectors.recorded_space.shape
        return self._actor() if type(obs) is dict or shape is None or obs.ndim == len(shape) + 1 else self._torch_actor

    def _torch_actor(self, obs: Tree) -> Sequence[np.ndarray]:
        outputs_of = self._compiled_actor or self._actor_outputs
        with torch.no_grad():
            # Copies, because an output such as log_std may be a view of a parameter.
            return [output.numpy(force=True).copy() for output in outputs_of(self._model_input(obs))]

    def _outline(self) -> str | None:
        """Describe the network's layers, so that `was_customized` notices when they are changed."""
        return None if self.network_was_passed else repr(self.model)

    def _build_fused(self) -> Guard | None:
        """Build the algorithm's fused path, if it has one. Import it only here, because importing it loads numba."""
        return None

    def _stateful_parts(self) -> dict[str, Any]:
        """Name the objects, besides the network and the connectors, whose state dicts go into a checkpoint."""
        return {name: getattr(self, name) for name in self._optimizer_names}

    def _keep_or_make(self, name: str, parameters: Sequence[Tensor], eps: float = 1e-8) -> Optimizer:
        """Return the optimizer that the user has set as this attribute, or else a new `FlatAdam`."""
        present: Optimizer | None = getattr(self, name, None)
        if present is None or isinstance(present, FlatAdam):
            return FlatAdam(parameters, self._lr(self._env_step), eps)
        return present

    def _model_input(self, obs: Observations | Features) -> Any:
        """Apply the `env_to_model` stages, and move the result to the device. `Features` pass as they are."""
        if type(obs) is Features:
            return obs
        to_model = self.connectors.env_to_model
        if type(obs) is np.ndarray and not to_model.active_stages:
            return self._on_device(obs)
        obs = to_model.column("obs", obs)
        return obs if self._on_cpu else map_tensors(self._on_device, obs)

    def _on_device(self, data: Tensor | np.ndarray) -> Tensor:
        return to_device(data, self.device)

    def _env_action(self, action: np.ndarray) -> Tree:
        to_env = self.connectors.model_to_env
        return to_env.array("action", action) if to_env.active_stages else action

    def _learner_input(self, batch: Batch | list[Batch]) -> Batch:
        rows: Batch = self.connectors.learner(self._with_masks(batch))
        return rows if self._on_cpu else rows.to(self.device)

    def _own_rows(self, rows: int) -> slice:
        return slice(None) if self.learners is None else self.learners.own_rows(rows)

    def _with_masks(self, batch: Batch | list[Batch]) -> Batch | list[Batch]:
        if isinstance(batch, list):
            return [self.masks.for_learning(episode) for episode in batch]
        return self.masks.for_learning(batch if type(batch) is Batch else Batch(batch))

    def _replayed(self, sample: Batch) -> ReplayBatch:
        rows = self._learner_input(as_single_steps(sample))
        state_size = recurrent_encoder_of(self.model).state_size if self.has_memory else 0
        return ReplayBatch(rows, self.learners, state_size, self.cfg.policy.get("nstep", 1), self.cfg.policy.gamma)

    def _in_reward_units(self, value: Tensor) -> Tensor:
        scale = self.connectors.reward_scale
        return value if scale == 1 else value / scale

    @contextmanager
    def _training(self) -> Iterator[GradientSteps]:
        """Enter train mode, with dropout on a random stream of its own. Call `finish` on the steps inside the block."""
        parameters = list(self.model.parameters())
        if len(parameters) != len(self._trained_parameters) or any(
            map(operator.is_not, parameters, self._trained_parameters)
        ):  # The user swapped layers, which the optimizer and targets would otherwise never see.
            self._trained_parameters = parameters
            self._build_learner()
        outer_state = torch.get_rng_state()
        torch.set_rng_state(self._dropout_state)
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self.model.train()
        try:
            with torch.enable_grad():
                yield GradientSteps(self.learners)
            if self.learners is not None:
                self.learners.average([buffer for buffer, _ in buffers if buffer.is_floating_point()])
        except TrainingError:  # Undo what the failed update's forward pass did to the batch statistics.
            for buffer, before in buffers:
                buffer.copy_(before)
            raise
        finally:
            self.model.eval()
            self._dropout_state = torch.get_rng_state()
            torch.set_rng_state(outer_state)


def _replaces_internals(kind: type) -> bool:
    """Check whether a subclass overrides a private method, which the fused path would not call."""
    stock = stock_class_of(kind)
    private = [name for name in dir(stock) if name[0] == "_" != name[1] and callable(getattr(stock, name))]
    return any(getattr(kind, name) is not getattr(stock, name) for name in private)


_STOCK_METHODS = {"collect": Policy.collect, "greedy": Policy.greedy}
