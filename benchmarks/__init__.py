"""Speed and score measurements. Run the modules from the repository root, or through the Makefile."""
