"""Code that finds, sends and runs a marker's `EvalTool`s belongs here.

Tools are found where tests are collected, and run by the controller, which may be another process.
"""
