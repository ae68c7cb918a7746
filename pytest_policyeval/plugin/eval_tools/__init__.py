"""Finding, sending and running `EvalTool`s."""
