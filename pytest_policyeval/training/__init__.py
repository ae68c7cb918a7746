"""Tools for evaluating inside a training loop: `Monitor`, and the callbacks for trainers."""
