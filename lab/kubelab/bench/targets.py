"""What `./bench --check` holds keelet to."""

import math
from typing import Any

# By column. "ratio" is the agent's to the reference, and "spread" holds the quartiles of the samples' ratios.
Row = dict[str, Any]
Table = dict[str, Row]

# The API server's own work counts towards its figures, and varies by this much.
NO_MORE = 1.05
# The most that each figure may be, as a share of the reference's.
TARGETS = {
    "RSS, 0 pods (MiB)": 0.125,
    "RSS, 110 pods (MiB)": 0.125,
    "heap, 110 pods (MiB)": 0.06,
    "agent CPU, 110 idle pods (millicores)": 0.01,
    "runtime CPU, 110 idle pods (millicores)": 1.0,
    "agent CPU, 110 pods, scraped (millicores)": 0.05,
    "agent CPU, 100 HTTP probes a second (millicores)": 0.1,
    "agent CPU to start 110 pods (s)": 0.1,
    "agent CPU per Job pod (ms)": 0.1,
    "API writes per pod start": 1.0,
    "pod exit, median (ms)": 0.2,
    "start 110 pods (s)": 0.75,
    "delete 110 pods (s)": 0.7,
    "restart to next pod Ready, 110 pods (s)": 0.3,
    "Job of 100 pods, 4 at a time (s)": 0.35,
    "ConfigMap change to file, median of 3 (ms)": 0.002,
    "realistic pod start, median (ms)": 0.5,
    "RSS, 110 realistic pods (MiB)": 0.15,
    "agent CPU, 110 realistic pods (millicores)": 0.05,
    "reboot to 110 pods Ready (s)": 0.75,
    "peak RSS, 100 MB of ConfigMaps and Secrets (MiB)": 0.5,
    "kubectl logs, 20 MB (ms)": 1.0,
    "kubectl exec, 100 MB (ms)": 1.0,
    "RSS, 300 log followers (MiB)": 0.25,
    **{f"API server CPU, {case} (ms)": NO_MORE for case in ("at rest", "churn", "reconnecting")},
    **{f"API server bytes sent, {case} (KiB)": 1.0 for case in ("at rest", "churn", "reconnecting")},
}
# As a multiple of what the runtime alone takes.
FLOOR_TARGETS = {"pod start over its floor": 1.15, "pod stop over its floor": 1.2,
                 "realistic pod start over its floor": 1.0}


def misses(table: Table) -> list[str]:
    """A figure of which the reference has none has no ratio, and must be none for the agent too."""
    ratios = {figure: row.get("ratio", math.inf if row["agent"] else 0) for figure, row in table.items()}
    return [f"{figure}: {ratios[figure]:.3f} > {most}" for figure, most in (TARGETS | FLOOR_TARGETS).items()
            if ratios.get(figure, 0) > most]
