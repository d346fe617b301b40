"""The two ends of the connection between the leader and each follower."""
