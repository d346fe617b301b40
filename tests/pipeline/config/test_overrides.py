"""An override means what was typed, or a warning says how it was read."""

import pytest

from pipeline import ConfigError, load_config


def value_of(*overrides):
    value = load_config("pendulum_bc", overrides)
    for name in overrides[-1].partition("=")[0].split("."):
        value = value[name]
    return value


@pytest.mark.parametrize(
    "text",
    [
        *("run#3", "attempt #2", "12#3", "true#1", "a, b #2", "#1", "'a'#b", "(draft)", "'a' 'b'", "it's", "a=b=c"),
        *(
            "\udcff",
            "007",
            "5j",
            "...",
            "2024-10-12",
            "",
            r"C:\new\table",
            "\N{MICRO SIGN}s",
            "\N{LATIN SMALL LIGATURE FI}n",
            "実験",
        ),
    ],
)
def test_text_stays_as_typed(text, caplog):
    assert (value_of(f"custom.note={text}"), caplog.messages) == (text, [])


@pytest.mark.parametrize("key", ["dataset", "run_dir", "log.wandb.name"])
@pytest.mark.parametrize("text", ["data#2.npz", "1e3", "007", "1.10", "2024_01_02", "a,b", "true"])
def test_a_path_or_a_name_is_never_a_number(key, text):
    assert value_of("log.wandb={}", f"{key}={text}") == text


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("custom.v=1_000", 1000),
        ("custom.v=-2.5e-3", -0.0025),
        ("custom.v=(3)", 3),
        ("custom.v='1.10'", "1.10"),
        ("custom.v=['a#b', \N{MICRO SIGN}]", ["a#b", "\N{MICRO SIGN}"]),
        (r"custom.v={path: 'C:\Users\tom'}", {"path": r"C:\Users\tom"}),
        (r"custom.v='C:\\temp'", r"C:\temp"),
        (r"custom.v='\t'", "\t"),
        ("policy.gamma=0.90  # tuned", 0.9),
        ("policy.model.hidden_sizes={64,64}", [64, 64]),
        ("dataset='a b.npz'", "a b.npz"),
        ("dataset=none", None),
        ("env.id=none", None),
    ],
)
def test_a_literal_is_read_without_a_warning(override, expected, caplog):
    assert (value_of(override), caplog.messages) == (expected, [])


@pytest.mark.parametrize(
    ("override", "expected", "words"),
    [
        ("custom.v=1.10", 1.1, "1.10 is read as the number 1.1"),
        ("custom.v=2024_01_02", 20240102, "as the number 20240102"),
        ("env.kwargs.commit=12e4567", float("inf"), "as the number inf"),
        ("custom.v=0,5", [0, 5], "the comma makes it the list"),
        ("custom.v={a: 1, a: 2}", {"a": 2}, "it has 'a' twice"),
        (r"custom.v='logs\new'", "logs\new", "begins an escape"),
        ("custom.v=[a-b, c]", "[a-b, c]", "kept as text"),
    ],
)
def test_a_reading_that_may_surprise_is_named(override, expected, words, caplog):
    value = value_of(override)
    assert (list(value) if isinstance(value, tuple) else value, words in caplog.text) == (expected, True)


def test_of_a_key_given_twice_the_last_counts_with_a_warning(caplog):
    assert value_of("seed=11", "custom.a.b=1", "custom.a={}", "max_env_step=5", "max_env_step=5", "seed=12") == 12
    assert caplog.messages == [
        "custom.a.b=1 has no effect, because custom.a={} comes after it.",
        "seed=11 has no effect, because seed=12 comes after it.",
    ]


def test_a_number_with_a_stray_mark_is_refused():
    with pytest.raises(ConfigError, match="seed: got '12#3'"):
        value_of("seed=12#3")
