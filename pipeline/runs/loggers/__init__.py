"""Where a run's metrics are shown: the terminal, TensorBoard, and Weights & Biases."""
