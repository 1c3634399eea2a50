apiVersion: v1
kind: Pod
metadata:
  name: rich
  namespace: kube-system
  creationTimestamp: null
  labels: {b: "2", a: ""}
  annotations: {}
  finalizers: []
spec:
  nodeSelector: {never: here}
  nodeName: elsewhere
  hostNetwork: true
  hostIPC: true
  shareProcessNamespace: false
  hostUsers: true
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: -5
  restartPolicy: ""
  dnsPolicy: None
  dnsConfig: {nameservers: [10.0.0.1], options: [{name: ndots, value: "2"}, {name: edns0}]}
  hostAliases: [{ip: 10.0.0.2, hostnames: [a, b]}]
  priority: 5
  os: {name: linux}
  tolerations: [{operator: Exists, effect: NoExecute, tolerationSeconds: 5}, {key: k, value: v}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: k, operator: In, values: [v]}]}]
  securityContext:
    fsGroup: 0
    supplementalGroups: [1, 2]
    seLinuxOptions: {level: "s0:c1"}
    seccompProfile: {type: RuntimeDefault}
  volumes:
  - name: bare
  - {name: host, hostPath: {path: /tmp}}
  - {name: nfs, nfs: {server: nfs.test, path: /x, readOnly: true}}
  - {name: iscsi, iscsi: {targetPortal: "iscsi.test:3260", iqn: "iqn.2001-04.com.example:a", lun: 0}}
  - name: info
    downwardAPI:
      items:
      - {path: name, mode: 0400, fieldRef: {fieldPath: metadata.name}}
      - {path: cpu, resourceFieldRef: {containerName: main, resource: limits.cpu, divisor: 1m}}
  - {name: all, projected: {sources: [{downwardAPI: {items: [{path: l, fieldRef: {fieldPath: metadata.labels}}]}}]}}
  initContainers:
  - {name: side, image: "side:1", restartPolicy: Always, ports: [{containerPort: 81}], resources: {limits: {cpu: 1}}}
  containers:
  - name: main
    image: registry.test/team/main
    command: [sh, -c, "echo é\n", ""]
    args: []
    tty: true
    stdin: true
    ports: [{name: web, containerPort: 80, hostIP: 127.0.0.1}, {containerPort: 53, protocol: UDP}]
    resizePolicy: [{resourceName: cpu, restartPolicy: NotRequired}]
    env:
    - {name: EMPTY, value: null}
    - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
    volumeMounts: [{name: host, mountPath: /h, subPath: a, mountPropagation: HostToContainer}]
    livenessProbe: {grpc: {port: 9}}
    readinessProbe: {httpGet: {port: web, httpHeaders: [{name: A, value: b}]}, successThreshold: 2}
    startupProbe: {tcpSocket: {port: 80}, terminationGracePeriodSeconds: 3}
    lifecycle: {postStart: {httpGet: {port: 80}}, preStop: {exec: {command: ["true"]}}}
    securityContext: {capabilities: {drop: [ALL]}, runAsUser: 0, privileged: false}
status: {}
