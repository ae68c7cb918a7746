"""This package replays chosen episodes, and records them as MCAP files, video and traces."""
