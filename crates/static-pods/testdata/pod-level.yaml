apiVersion: v1
kind: Pod
metadata: {name: pod-level}
spec:
  nodeSelector: {never: here}
  resources: {limits: {cpu: 2, memory: 1Gi}}
  containers:
  - {name: a, image: "a:1", resources: {requests: {cpu: 250m}}}
  - {name: b, image: "b:1"}
