"""What `./bench --check` holds keelet to."""

# The most that each figure may be, as a share of the reference's. Starting and stopping are held to their floors.
TARGETS = {
    "RSS, 0 pods (MiB)": 0.18,
    "RSS, 110 pods (MiB)": 0.18,
    "heap, 110 pods (MiB)": 0.125,
    "agent CPU, 110 idle pods (millicores)": 0.02,
    "runtime CPU, 110 idle pods (millicores)": 1.0,
    "agent CPU, 110 pods, scraped (millicores)": 0.15,
    "agent CPU, 100 HTTP probes a second (millicores)": 0.25,
    "agent CPU to start 110 pods (s)": 0.2,
    "agent CPU per Job pod (ms)": 0.2,
    "API writes per pod start": 1.0,
    "pod exit, median (ms)": 0.2,
    "start 110 pods (s)": 0.85,
    "delete 110 pods (s)": 0.85,
    "restart to next pod Ready, 110 pods (s)": 0.3,
    "Job of 100 pods, 4 at a time (s)": 0.6,
    "ConfigMap change to file, median of 3 (ms)": 0.002,
}
FLOOR_TARGETS = {"start": 1.25, "stop": 1.5}


def misses(table: dict[str, dict[str, float]]) -> list[str]:
    shares = {figure: (row.get("agent", row["reference"]), row["reference"], TARGETS[figure])
              for figure, row in table.items() if figure in TARGETS}
    for step, most in FLOOR_TARGETS.items():
        if row := table.get(f"pod {step}, median (ms)"):
            who = "agent" if "agent" in row else "reference"
            shares[f"pod {step} over its floor"] = row[who], table[f"pod {step} floor, median (ms)"][who], most
    return [f"{figure}: {value / base:.3f} > {most}" for figure, (value, base, most) in shares.items()
            if value > most * base]
