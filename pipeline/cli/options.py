"""The arguments and options that several commands take."""

import click

overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
best = click.option("--best", is_flag=True, help="Take the checkpoint with the best evaluation during training.")
trust = click.option("--trust", is_flag=True, help="Run whatever code the run names or holds.")
