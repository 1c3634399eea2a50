"""Runs Kubernetes' own end-to-end specs against an agent.

`groups` says which specs. `cluster_suite` runs those of `e2e.test`, and `node_suite` those of `e2e_node.test`, on the
images that `images` publishes. `results` keeps their outcomes, and compares keelet's with the kubelet's.
"""
