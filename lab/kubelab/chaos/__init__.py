"""Runs the real agent under a seeded workload while everything around it hangs, fails and dies.

`rig` is the node with a handle on each of its peers, `workload` is what users do, `faults` is what goes wrong, and
`referee` checks the promises from outside the agent. `run` puts them together in rounds.
"""
