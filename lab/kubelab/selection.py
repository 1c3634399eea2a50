"""A pytest plugin that picks the scenarios to run, skips those this host cannot, and groups those that share a node."""

import re

import pytest

from . import cgroups
from .runtimes import chosen as chosen_runtime
from .vm import VM


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--all", action="store_true", help="run every scenario, not only the default ones")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    chosen = config.option.all or config.option.keyword or config.option.markexpr or config.option.file_or_dir
    if not chosen:
        quick = _listed(config, "quick.txt") | _guaranteed(config)
        if unknown := quick.difference(*map(_names, items)):
            raise pytest.UsageError(f"e2e/quick.txt or docs/guarantees.md names a scenario that does not exist: "
                                    f"{', '.join(sorted(unknown))}")
        config.hook.pytest_deselected(items=[item for item in items if not quick & _names(item)])
        items[:] = [item for item in items if quick & _names(item)]

    v1_only = _listed(config, "cgroup-v1.txt") if cgroups.V2 else set()
    for item in items:
        if v1_only & _names(item):
            item.add_marker(pytest.mark.skip("reads cgroup v1 files; test_cgroup_v2.py has its counterpart"))
        if item.get_closest_marker("containerd") and chosen_runtime().name != "containerd":
            item.add_marker(pytest.mark.skip("is about containerd itself"))
        for mark in item.iter_markers("not_on"):
            item.add_marker(pytest.mark.skipif(mark.args[0] == chosen_runtime().name, reason=mark.args[1]))
        if item.get_closest_marker("machine"):
            item.add_marker(pytest.mark.xdist_group("virtual"))
            item.add_marker(pytest.mark.skipif(not (VM / "ready").exists(), reason="needs lab/setup-vm"))
        elif owner := item.getparent(pytest.Class):
            item.add_marker(pytest.mark.xdist_group(owner.name))


def _listed(config: pytest.Config, name: str) -> set[str]:
    lines = (config.rootpath / "e2e" / name).read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def _guaranteed(config: pytest.Config) -> set[str]:
    """The scenarios that the docs give as proof of a promise. They always run."""
    return set(re.findall(r"`(test_[\w.]+)`", (config.rootpath / "docs/guarantees.md").read_text()))


def _names(item: pytest.Item) -> set[str]:
    """What a list may call a scenario: by its file, class, function, or function with parameters."""
    return {*item.listnames(), item.name.partition("[")[0]}
