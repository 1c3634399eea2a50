"""Measures a node agent beside the kubelet. docs/performance.md has the method."""
