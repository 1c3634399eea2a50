"""A short run of ./chaos."""

import contextlib

import pytest

from kubelab.chaos.run import Run


@pytest.mark.beyond("cannot clean up after a dead mount, and turns probed pods unready when it restarts")
@pytest.mark.parametrize("seed", [2, 3])
def test_promises_hold_while_everything_around_the_agent_fails(cluster, seed):
    with contextlib.closing(Run(cluster, seed)) as run:
        try:
            run.play(lambda: run.rounds < 4)
        finally:
            print(run.evidence())
