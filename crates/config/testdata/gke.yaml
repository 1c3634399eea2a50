# --v=2 --cloud-provider=external --experimental-mounter-path=/home/kubernetes/containerized_mounter/mounter
# --cert-dir=/var/lib/kubelet/pki/ --kubeconfig=/var/lib/kubelet/kubeconfig --max-pods=110 --registry-qps=10
# --registry-burst=20 --volume-plugin-dir=/home/kubernetes/flexvolume --node-status-max-images=25
# --node-labels=cloud.google.com/gke-nodepool=default-pool,cloud.google.com/gke-os-distribution=cos
# --container-runtime-endpoint=unix:///run/containerd/containerd.sock --runtime-cgroups=/system.slice/containerd.service
# --image-credential-provider-config=/etc/srv/kubernetes/cri_auth_config.yaml --config @/c.yaml
# --image-credential-provider-bin-dir=/home/kubernetes/bin --pod-infra-container-image=gke.gcr.io/pause:3.8
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: true}
  x509: {clientCAFile: /etc/srv/kubernetes/pki/ca-certificates.crt}
authorization: {mode: Webhook}
cgroupRoot: /
clusterDNS: [34.118.224.10]
clusterDomain: cluster.local
enableDebuggingHandlers: true
evictionHard: {memory.available: 100Mi, nodefs.available: 10%, nodefs.inodesFree: 5%, pid.available: 10%}
featureGates: {ExecProbeTimeout: false, RotateKubeletServerCertificate: true}
kernelMemcgNotification: true
kubeReserved: {cpu: 1060m, ephemeral-storage: 41Gi, memory: 1019Mi}
maxParallelImagePulls: 3
readOnlyPort: 10255
serializeImagePulls: false
serverTLSBootstrap: true
staticPodPath: /etc/kubernetes/manifests
