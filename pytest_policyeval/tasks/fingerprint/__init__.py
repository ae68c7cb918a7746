"""These modules hash a task's code, settings and model.

Stamps store the hashes, so a change to any of them makes old stamps report a changed task.
"""
