"""This package holds the leaderboard file, its ranking, and the tools that score a run for it."""
