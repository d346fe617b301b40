"""The comparison with a record passes additions, and names each change that would break a user."""

import enum
from dataclasses import field, make_dataclass

import click
import pytest

from tests.release import commands, keys, names


def changes(released, today):
    return names.breaks(names.describe("x", released), names.describe("x", today))


def taking(arguments):
    return eval(f"lambda {arguments}: None")


@pytest.mark.parametrize(
    ("released", "today"),
    [
        ("a, b=1", "a, b=1, c=2, *more, d=3, **options"),
        ("a, b", "a, b=1"),
        ("a, *, b=1, c=2", "a, c=2, b=1"),
        ("a, /", "renamed"),
    ],
)
def test_a_signature_may_grow(released, today):
    assert changes(taking(released), taking(today)) == []


@pytest.mark.parametrize(
    ("released", "today", "message"),
    [
        ("a, b=1", "a, renamed=1", "the argument b is gone"),
        ("a, b=1", "a, **options", "the argument b is gone"),
        ("a, b=1", "a, c=2, b=1", "the argument b is no longer at position 1"),
        ("a, b=1", "a, *, b=1", "the argument b is no longer at position 1"),
        ("a", "a, /", "the argument a can no longer be named"),
        ("a, b=1", "a, b", "the argument b is now required"),
        ("a, b=1", "a, b=2", "the default of b was 1, and is 2"),
        ("a", "a, *, b", "the new argument b is required"),
        ("*fns", "lock=False, *fns", "the new argument lock takes the first of the *arguments"),
        ("a, **options", "a", "it no longer takes **arguments"),
    ],
)
def test_a_signature_that_breaks_a_call_is_named(released, today, message):
    assert changes(taking(released), taking(today)) == [f"x: {message}"]


def having(*bases, **members):
    return type("Class", bases, members)


def test_members_may_be_added_or_move_to_a_base_and_an_attribute_may_become_a_property():
    method = taking("self, a")
    today = having(having(run=method), size=property(method), new=method)
    assert changes(having(run=method, size=3, _private=1), today) == []


@pytest.mark.parametrize(
    ("released", "today", "message"),
    [
        (having(having(run=taking("self"))), having(), "x.run is gone"),
        (having(size=property(len)), having(), "x.size is gone"),
        (having(__len__=taking("self")), having(), "x.__len__ is gone"),
        (having(size=3), having(size=taking("self")), "x.size was an attribute, and must now be called"),
        (having(size=taking("self")), having(size=property(len)), "x.size can no longer be called"),
        (having(of=classmethod(taking("cls"))), having(of=taking("self")), "x.of can no longer be called on the class"),
        (having(ValueError), having(RuntimeError), "x is no longer a ValueError"),
        (enum.Enum("Role", {"A": "a", "B": "b"}), enum.Enum("Role", {"A": "a"}), "x.B is gone"),
        (enum.Enum("Role", {"A": "a"}), enum.Enum("Role", {"A": "b"}), "x.A was 'a', and is 'b'"),
        (make_dataclass("Row", ["a", "b"]), make_dataclass("Row", ["a"]), "x.b is gone"),
        (
            make_dataclass("Row", [("a", list, field(default_factory=list))]),
            make_dataclass("Row", [("a", dict, field(default_factory=dict))]),
            "x.a was [], and is {}",
        ),
    ],
)
def test_a_class_that_breaks_a_use_is_named(released, today, message):
    assert message in changes(released, today)


def test_a_key_may_be_added_but_not_removed_or_given_another_default():
    released = keys.flattened({"seed": 0, "log": {"every": 10, "wandb": None}})
    assert keys.breaks(released, released | {"new": 1}) == []
    assert keys.breaks(released, keys.flattened({"seed": 0, "log": {"every": 20}})) == [
        "the default of log.every was 10, and is 20",
        "log.wandb is gone",
    ]


def test_a_choice_that_is_refused_is_named():
    [refusal] = keys.refusals("policy.type=ppo", ["env.type=serial", "env.type=telepathic"])
    assert refusal.startswith("env.type=telepathic is refused")


def command(*parameters):
    return commands.describe(click.Group(commands=[click.Command("go", params=list(parameters))]))


def option(**settings):
    return click.Option(["--n"], **settings)


def test_a_command_may_gain_flags_choices_and_optional_arguments():
    released = command(click.Argument(["run"]), option(type=click.Choice(["a"])))
    more = [option(type=click.Choice(["a", "b"])), click.Option(["--new"]), click.Argument(["rest"], nargs=-1)]
    assert commands.breaks(released, command(click.Argument(["renamed"]), *more)) == []


@pytest.mark.parametrize(
    ("released", "today", "message"),
    [
        ([option()], [], "--n is gone"),
        ([option(default=1)], [option(default=2)], "--n: its default was 1, and is 2"),
        ([option()], [option(nargs=2)], "--n: its arity was 1, and is 2"),
        ([option()], [option(required=True)], "--n is now required"),
        ([], [option(required=True)], "--n is now required"),
        ([option(type=click.Choice(["a", "b"]))], [option(type=click.Choice(["a"]))], "--n refuses b"),
        ([option(type=click.IntRange(min=0))], [option(type=click.IntRange(min=1))], "--n: its min is now 1"),
        ([click.Argument(["run"])], [], "<argument 1> is gone"),
        ([], [click.Argument(["run"])], "<argument 1> is now required"),
    ],
)
def test_a_change_that_breaks_a_command_line_is_named(released, today, message):
    assert commands.breaks(command(*released), command(*today)) == [f"rlpipe go {message}"]
