# --enable-server --node-labels=agentpool=nodepool1,kubernetes.azure.com/agentpool=nodepool1 --v=2
# --volume-plugin-dir=/etc/kubernetes/volumeplugins --kubeconfig /var/lib/kubelet/kubeconfig
# --bootstrap-kubeconfig /var/lib/kubelet/bootstrap-kubeconfig --runtime-request-timeout=15m
# --container-runtime-endpoint=unix:///run/containerd/containerd.sock --runtime-cgroups=/system.slice/containerd.service
# --cgroup-driver=systemd --address=0.0.0.0 --anonymous-auth=false --authentication-token-webhook=true
# --authorization-mode=Webhook --cgroups-per-qos=true --client-ca-file=/etc/kubernetes/certs/ca.crt
# --cloud-provider=external --cluster-dns=10.0.0.10 --cluster-domain=cluster.local --container-log-max-size=50M
# --enforce-node-allocatable=pods --event-qps=0 --feature-gates=RotateKubeletServerCertificate=true
# --eviction-hard=memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,pid.available<2000
# --image-credential-provider-bin-dir=/var/lib/kubelet/credential-provider --image-gc-high-threshold=85
# --image-credential-provider-config=/var/lib/kubelet/credential-provider-config.yaml --image-gc-low-threshold=80
# --kube-reserved=cpu=100m,memory=1638Mi,pid=1000 --max-pods=250 --node-status-update-frequency=10s
# --pod-infra-container-image=mcr.microsoft.com/oss/kubernetes/pause:3.6 --pod-manifest-path=/etc/kubernetes/manifests
# --pod-max-pids=-1 --protect-kernel-defaults=true --read-only-port=0 --resolv-conf=/run/systemd/resolve/resolv.conf
# --rotate-certificates=true --rotate-server-certificates=true --serialize-image-pulls=false
# --streaming-connection-idle-timeout=4h --node-ip=10.224.0.4
# --tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305,TLS_RSA_WITH_AES_256_GCM_SHA384
