"""The code that runs Stable-Baselines3's policies: from zips, from RL Zoo's runs and in memory."""
