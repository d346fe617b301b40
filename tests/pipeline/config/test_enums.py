"""An enum that JSON accepts trains as it is, but is stored as its value."""

from http import HTTPMethod, HTTPStatus

from pipeline import load_config


def test_an_enum_among_kwargs_is_kept_and_its_key_is_named(caplog):
    kwargs = dict(mode=HTTPStatus.OK, others=[1, HTTPMethod.GET])
    cfg = load_config(dict(env=dict(id="CartPole-v1", kwargs=kwargs), policy=dict(type="ppo")))
    assert cfg.env.kwargs.mode is HTTPStatus.OK
    assert [each.partition(":")[0] for each in caplog.messages] == ["env.kwargs.mode", "env.kwargs.others.1"]
    assert "is stored as 200" in caplog.text
