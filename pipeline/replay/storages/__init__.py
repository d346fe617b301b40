"""Where a replay buffer keeps its rows."""
