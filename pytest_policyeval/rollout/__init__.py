"""The one loop: task + policy + rules + shard -> rows."""
