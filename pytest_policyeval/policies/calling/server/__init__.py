"""The client of policy servers.

- `policy` is what the driver calls. It runs the rest on the thread of `event_loop`.
- `pools` chooses a connection for each row's request.
- `replica` opens the connections to one address, and `connection` is one of them.
- `wire` is the interface of a protocol, which `openpi` and `vla_eval` implement.
- `metadata` reads what a server says about itself, and `time_limits` says how long it may be silent.
- `answer_log` stands in for a server in the spot check.
"""
