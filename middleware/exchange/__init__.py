"""Middleware that carry data and weights between the nodes of a launched run.

`exchangers` is the way in. It puts `leader` or `follower` in front of a node's list, and those two send each other
the `messages`. `pipeline.cluster` starts the nodes and carries the messages.
"""
