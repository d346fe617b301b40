"""Describes the commands and their flags, and finds the changes to them that would break a command line."""

from importlib.metadata import entry_points

import click


def installed():
    """What the `rlpipe` script runs, wherever that is defined."""
    return entry_points(group="console_scripts")["rlpipe"].load()


def describe(command, name="rlpipe"):
    """Arguments go by their position, because the user never types their names."""
    ctx = click.Context(command, **command.context_settings)
    found, position = {name: {"passes_unknown_options": ctx.ignore_unknown_options}}, 0
    for parameter in command.get_params(ctx):
        info = parameter.to_info_dict()
        entry = {"type": info["type"]["name"].removesuffix(" range"), "default": info["default"]}
        entry |= {"arity": 0 if info.get("is_flag") else info["nargs"]}
        entry |= {key: True for key in ("required", "multiple") if info[key]}
        entry |= {key: info["type"][key] for key in ("min", "max") if info["type"].get(key) is not None}
        if "choices" in info["type"]:
            entry["choices"] = list(info["type"]["choices"])
        if isinstance(parameter, click.Argument):
            position += 1
            found[f"{name} <argument {position}>"] = entry
        else:
            found |= {f"{name} {flag}": entry for flag in [*parameter.opts, *parameter.secondary_opts]}
    if isinstance(command, click.Group):
        for each in command.list_commands(ctx):
            found |= describe(command.get_command(ctx, each), f"{name} {each}")
    return found


def breaks(released, today):
    """A sentence for each way in which `today` fails a command line that worked with `released`."""
    found = []
    for name, old in released.items():
        if (new := today.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        same = ["arity"] + (["default"] if not old.get("required") else [])
        same += ["type"] if old.get("type") != "choice" else []
        for key in same:
            if old.get(key) != new.get(key):
                found.append(f"{name}: its {key} was {old.get(key)!r}, and is {new.get(key)!r}")
        for key in ("multiple", "passes_unknown_options"):
            if old.get(key) and not new.get(key):
                found.append(f"{name}: {key} is off")
        if "choices" in new:
            found += [f"{name} refuses {each}" for each in old.get("choices", ()) if each not in new["choices"]]
        for key, sign in [("min", 1), ("max", -1)]:
            if key in new and (key not in old or sign * new[key] > sign * old[key]):
                found.append(f"{name}: its {key} is now {new[key]}")
    for name, new in today.items():
        command = name.partition(" -")[0].partition(" <")[0]
        if new.get("required") and command in released and not released.get(name, {}).get("required"):
            found.append(f"{name} is now required")
    return found
