# Prometheus alert rules for what only keelet can tell. The usual kubelet alerts apply beside them.
groups:
  - name: keelet
    rules:
      - alert: KeeletPodStuck
        # The kinds left out are waits for the application itself, or for a controller.
        expr: keelet_longest_wait_seconds{kind!~"CrashBackOff|Finalizer|InitContainer|Probe|ReadinessGate|Resize"} > 900
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A pod on {{ $labels.instance }} has been in a wait of kind {{ $labels.kind }} for over 15 minutes.
          description: Run `keeletctl pods` on the node to find it, and `keeletctl explain` for the cause.

      - alert: KeeletBug
        expr: keelet_waiting_pods{kind="Bug"} > 0
        labels: {severity: critical}
        annotations:
          summary: keelet on {{ $labels.instance }} has set a pod aside after a panic.
          description: Report it, with the archive that `keeletctl bundle` writes.

      - alert: KeeletRuntimeNotListing
        expr: time() - kubelet_pleg_last_seen_seconds > 180 and on (instance) keelet_build_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The container runtime on {{ $labels.instance }} has not listed its pods for 3 minutes.
          description: Run `keeletctl node` on the node.

      - alert: KeeletAPIRequestsFailing
        expr: |
          sum by (instance) (rate(rest_client_requests_total{code=~"<error>|401|429|5.."}[5m]))
            / sum by (instance) (rate(rest_client_requests_total[5m])) > 0.25
          and on (instance) keelet_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the API requests of {{ $labels.instance }} fail.
          description: Running pods go on, but new ones and changes may not reach the node.

      - alert: KeeletDescriptorsRunningOut
        expr: process_open_fds / process_max_fds > 0.8 and on (instance) keelet_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: keelet on {{ $labels.instance }} uses over 80% of its file descriptors.
          description: Without descriptors it runs no probes. Raise maxOpenFiles.

      - alert: KeeletContainerLogsDropped
        expr: increase(keelet_container_log_dropped_bytes_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: A container on {{ $labels.instance }} writes its log faster than collectors may read it.
          description: Raise containerLogMaxSize or containerLogMaxFiles, or have the container write less.
