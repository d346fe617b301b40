"""Learning curves and videos of runs, made without a display."""
