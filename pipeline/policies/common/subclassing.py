"""Tells the built-in policy classes from users' subclasses of them."""


def stock_class_of(policy_class: type) -> type:
    """Return the class itself if it is built in, and else the nearest built-in class that it extends."""
    return next(each for each in policy_class.__mro__ if each.__module__.startswith("pipeline."))
