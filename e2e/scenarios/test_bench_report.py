"""How ./bench turns samples into ratios, and which of them miss a target."""

import json
import os
import statistics
import subprocess
import sys
from types import SimpleNamespace

from kubelab.bench.results import Results, line
from kubelab.bench.targets import misses


def add(results, figure, summary=statistics.median, **columns):
    for label, samples in columns.items():
        for sample in samples:
            results.add(figure, SimpleNamespace(label=label), sample, summary)


def test_one_sample_that_caught_another_relist_does_not_move_the_ratio():
    add(results := Results(), "stop", reference=[300, 500, 700, 900, 1100], agent=[300, 500, 700, 900, 100])
    row = results.table()["stop"]
    assert row == {"reference": 700, "agent": 500, "ratio": 1, "spread": [1, 1]}
    assert line("stop", row).split() == ["stop", "700.0", "500.0", "1.000", "1.000", "to", "1.000"]


def test_a_load_is_compared_by_its_mean_so_that_rare_work_counts():
    add(results := Results(), "CPU", statistics.mean, reference=[10, 10, 10, 10], agent=[1, 1, 1, 17])
    assert results.table()["CPU"]["ratio"] == 0.5


def test_a_step_is_held_to_the_floor_that_was_taken_next_to_it():
    results = Results()
    for step, samples in {"pod start": [110, 220, 330], "pod stop": [130, 260, 390]}.items():
        add(results, f"{step} floor, median (ms)", reference=[1, 1, 1], agent=[100, 200, 300])
        add(results, f"{step}, median (ms)", reference=[900, 900, 900], agent=samples)
        results.compare_with_floor(step)
    assert misses(results.table()) == ["pod stop over its floor: 1.300 > 1.2"]


def test_a_cost_that_the_reference_does_not_have_misses_its_target():
    add(results := Results(), "API writes per pod start", reference=[0], agent=[1])
    add(results, "API server bytes sent, at rest (KiB)", reference=[0], agent=[0])
    assert misses(results.table()) == ["API writes per pod start: inf > 1.0"]


def test_a_saved_run_is_drawn_outside_a_lab(tmp_path):
    add(results := Results(), "pod start, median (ms)", reference=[500], agent=[210])
    (saved := tmp_path / "run.json").write_text(json.dumps(results.table()))
    outside = {name: value for name, value in os.environ.items() if not name.startswith("KUBELAB_")}
    drawn = subprocess.check_output([sys.executable, "-m", "kubelab.bench.chart", saved], env=outside, text=True)
    assert drawn.startswith("<svg") and ">0.42</text>" in drawn
