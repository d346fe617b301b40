"""Scripts for working on rlpipe, which are not installed with it."""
