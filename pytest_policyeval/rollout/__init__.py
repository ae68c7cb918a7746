"""The one loop: task + policy + rules + batch -> rows."""
