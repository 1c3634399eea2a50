# Rolls keelet-switch over the nodes that have the label keelet.io/rollout. See docs/switching.md.
#
# Applying this switches nothing. Changing SWITCH starts a rolling update, in which each new pod runs the switch on its
# node and turns ready only if that succeeded. So a node that fails holds the update where it is.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keelet-switch
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: keelet-switch
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelet-switch
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: keelet.io/rollout, operator: Exists}
      tolerations:
      - operator: Exists
      hostPID: true
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
      - name: switch
        image: docker.io/library/busybox:1.37
        env:
        - {name: SWITCH, value: none} # none, on or off
        - {name: PROGRAM, value: /usr/sbin/keelet-switch} # on the node
        command:
        - sh
        - -c
        - |
          # The switch is a unit of the node's, so that it can still go back if this container is stopped.
          on_node() { nsenter -t 1 -m -p -- systemd-run --quiet --wait --pipe --collect --unit keelet-switch "$@"; }
          switch() {
            case $SWITCH in
              none) ;;
              on) on_node "$PROGRAM" on --verify ;;
              off) on_node "$PROGRAM" off --restart ;;
              *) echo "SWITCH is $SWITCH, not none, on or off" && false ;;
            esac
          }
          # Each pod tries once: neither a reboot nor a restart of this container restarts the node's agent again.
          if mkdir /state/tried 2>/dev/null; then switch >/state/log 2>&1 && touch /state/done; fi
          cat /state/log
          trap exit TERM
          sleep 2147483647 & wait
        readinessProbe:
          exec:
            command: [test, -e, /state/done]
          periodSeconds: 5
        resources:
          requests: {cpu: 1m, memory: 8Mi}
        securityContext:
          privileged: true
        volumeMounts:
        - {name: state, mountPath: /state}
      volumes:
      - {name: state, emptyDir: {}}
