"""What a follower's process loads before its pulse starts."""

from tests.support.helpers import python


def test_nothing_that_a_follower_or_a_ray_launcher_starts_with_loads_torch():
    modules = ["cli.launch", "cluster.follower", "cluster.launch", "cluster.program", "cluster.backends.ray_actors"]
    imports = "; ".join(f"import pipeline.{each}" for each in modules)
    result = python("-c", f"{imports}; import sys; print('torch' in sys.modules)")
    assert result.stdout == "False\n", result.stderr
