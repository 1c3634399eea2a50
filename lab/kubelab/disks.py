"""Filling a node's disk."""

from .node import Node

MI = 2**20


def free_mebibytes(node: Node) -> int:
    return _free_bytes(node) // MI


def leave_free(node: Node, mebibytes: int, directory: str = "/var") -> None:
    """Fills the node's disk with a file in `directory`."""
    node.sh(f"fallocate -l {_free_bytes(node) - mebibytes * MI} {directory}/filler")


def _free_bytes(node: Node) -> int:
    return int(node.sh("df --output=avail -B1 /var").split()[1])
