"""A scripted policy for CartPole-v1: --policy=lean:follow_the_pole."""


def follow_the_pole(observation):
    """Push the cart the way that the pole is falling. It takes no notice of where the track ends."""
    return (observation[:, 2] + 0.5 * observation[:, 3] > 0).astype(int)
