"""The marker for those of this package's classes that can hold a user's policy."""


class PolicyHolder:
    """An object of this package whose attributes may lead to a user's networks.

    The search for a policy's networks skips this package's objects, except for these.
    """
