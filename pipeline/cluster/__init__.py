"""Runs one script or recipe as many nodes.

Node 0 is the leader, and the others are followers. A backend starts the followers and connects each to the leader;
nothing else differs between backends. What the nodes tell each other about training is in `middleware.exchange`.
"""

__all__: list[str] = []
