"""What `./bench --check` holds keelet to."""

from typing import Any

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
FLOOR_TARGETS = {"pod start": 1.15, "pod stop": 1.2, "realistic pod start": 1.0}


def misses(table: dict[str, dict[str, Any]]) -> list[str]:
    shares = {figure: (row["agent"], row["reference"], TARGETS[figure])
              for figure, row in table.items() if figure in TARGETS}
    for step, most in FLOOR_TARGETS.items():
        if row := table.get(f"{step}, median (ms)"):
            shares[f"{step} over its floor"] = row["agent"], table[f"{step} floor, median (ms)"]["agent"], most
    return [f"{figure}: {value / base:.3f} > {most}" for figure, (value, base, most) in shares.items()
            if value > most * base]
