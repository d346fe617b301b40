"""Takes a task's state, and stores it without pickle."""
