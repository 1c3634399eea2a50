apiVersion: v1
kind: Pod
metadata: {name: quantities}
spec:
  nodeSelector: {never: here}
  overhead: {cpu: "0.0001", memory: 0}
  volumes:
  - {name: a, emptyDir: {sizeLimit: 1.5Gi, medium: Memory}}
  - {name: b, emptyDir: {sizeLimit: 100u}}
  - {name: c, emptyDir: {sizeLimit: 100Ti}}
  containers:
  - {name: a, image: a, resources: {limits: {cpu: 0.5, memory: 1e8}}}
  - {name: b, image: "b:latest", resources: {limits: {cpu: "1.50", memory: 1.5Gi}, requests: {cpu: 100u, memory: 64Mi}}}
  - {name: c, image: "host:5000/c", resources: {requests: {cpu: 1000m, memory: "129e6", ephemeral-storage: 100Ti}}}
  - {name: d, image: "d:1", resources: {requests: {cpu: "+02", memory: 0.5Ki, ephemeral-storage: 2G}, limits: {}}}
  - {name: e, image: UPPER, resources: {requests: {cpu: .25, memory: 0Mi, ephemeral-storage: "1.234k"}}}
  - name: f
    image: f@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    resources: {requests: {cpu: "0.0000000001", memory: 1Ei, ephemeral-storage: "0.0Gi"}}
