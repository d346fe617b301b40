"""The task loop and what it runs on. It imports neither torch nor any other part of rlpipe."""
