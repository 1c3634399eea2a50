# The image is made on this machine from busybox, and served by the demo cluster's own registry.
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  containers:
    - name: hello
      image: registry.lab/busybox:1
      command:
        - sh
        - -c
        - |
          echo "Hello from pod $(hostname) at $POD_IP, on $NODE"
          trap exit TERM
          sleep 365d & wait
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - name: NODE
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
