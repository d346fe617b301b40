"""The env managers: serial, parallel, async and vector."""
