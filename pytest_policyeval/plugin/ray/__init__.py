"""Everything that `--policy-ray` needs to simulate on a Ray cluster belongs here.

Work passes through four processes, and results come back the same way:

1. pytest, where `dispatcher` gives each batch to the `pool`;
2. the `driver`, which is the only one on this machine to import Ray;
3. an `actor` for each worker, on any node, which holds a copy of the `project_files`;
4. the actor's child, a `worker_session` that runs pytest again in that copy.
"""
