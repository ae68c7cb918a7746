"""Leaderboard files, and the tools that score a run for them."""
