"""Stable-Baselines3's zips, RL Zoo's runs and live models."""
