"""Chooses a policy's connectors and network: those that were passed, those that the config names, or the stock ones."""

from collections.abc import Callable

from gymnasium import spaces
from torch import nn

from pipeline.config.schema.common import ConnectorSettings, ModelSettings
from pipeline.connectors import Connectors, Float32, NumpyToTensor
from pipeline.connectors.from_config import connectors_from
from pipeline.connectors.policy_pipelines import PIPELINE_NAMES
from pipeline.data.spaces import Space
from pipeline.kernel.errors import ConfigError
from pipeline.models.encoders import Encoder, RecurrentEncoder, with_encoder
from pipeline.policies.common import checks
from pipeline.system.imports import import_object


def chosen_connectors(settings: ConnectorSettings, given: Connectors | None) -> Connectors:
    if given is None:
        return connectors_from(dict(settings))
    if not isinstance(given, Connectors):
        raise ConfigError(f"connectors= takes a Connectors(env_to_model=[...], ...), but got {given!r}.")
    if any(settings.get(name) for name in PIPELINE_NAMES):
        raise ConfigError("policy.connectors: the config lists stages, which connectors= would replace. Use one way.")
    return given


def stock_network(
    settings: ModelSettings, space: Space, head_for: Callable[[int, ModelSettings], nn.Module]
) -> nn.Module:
    """Build the algorithm's network, with an encoder before it if there are images or an RNN."""
    checks.check_flat(space)
    if isinstance(space, spaces.Box) and not settings.recurrent:
        return head_for(space.shape[0], settings)
    feedforward = Encoder(space)
    encoder = (
        RecurrentEncoder(feedforward, settings.recurrent, settings.memory_size) if settings.recurrent else feedforward
    )
    return with_encoder(encoder, head_for(encoder.width, settings))


def own_network(
    settings: ModelSettings, given: object, connectors: Connectors, env_spaces: tuple[Space, Space]
) -> nn.Module:
    """Check the network that was passed as `model=`, or else build the one that `policy.model.network` names."""
    for key in ("recurrent", "dueling", "noisy"):
        if settings.get(key):
            raise ConfigError(
                f"policy.model.{key}: this shapes the stock network. "
                + ("For memory of your own, write a policy with initial_state." if key == "recurrent" else "")
                + ("" if key == "recurrent" else "Build the head into your own.")
            )
    if given is not None:
        if not isinstance(given, nn.Module):
            raise ConfigError(f"model= takes an instance of nn.Module, but got {given!r}.")
        return given
    assert settings.network is not None
    network = import_object(settings.network, "policy.model.network")
    if not (isinstance(network, type) and issubclass(network, nn.Module)):
        raise ConfigError(f"policy.model.network: {settings.network} is not a subclass of nn.Module.")
    try:
        return network(*_network_spaces(connectors, *env_spaces), **settings.kwargs)
    except TypeError as error:
        raise ConfigError(
            f"policy.model.network: {error}. "
            "It is built as Class(observation_space, action_space, **policy.model.kwargs)."
        ) from error


def _network_spaces(connectors: Connectors, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
    """Return the spaces for a user's network: the env's, unless a stage changes more than a dtype or a range."""
    is_recast = all(type(stage) in (Float32, NumpyToTensor) for stage in connectors.env_to_model.active_stages)
    is_rescaled = all(stage.kind for stage in connectors.model_to_env.active_stages)
    return (
        observation_space if is_recast and not connectors.at_collection else connectors.observation_space,
        action_space if is_rescaled else connectors.action_space,
    )
