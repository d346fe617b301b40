"""The arrays, sum tree and compiled loops that the replay buffer's components are built on."""
