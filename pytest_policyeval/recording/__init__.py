"""Recordings of chosen episodes: replays, MCAP files, layouts and video."""
