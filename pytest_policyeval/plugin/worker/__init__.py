"""This package runs in each process that runs tests: it turns rules and gates into work for a worker."""
