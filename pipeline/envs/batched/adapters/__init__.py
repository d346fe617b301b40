"""GPU simulators as a `BatchedEnv`. They follow each one's source, and have not been run on the real simulators."""
