# --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf
# --config=@/c.yaml --pod-infra-container-image=registry.k8s.io/pause:3.10.1
# --node-ip=172.18.0.2,fc00:f853:ccd:e793::2 --node-labels= --provider-id=kind://docker/kind/kind-control-plane
# --runtime-cgroups=/system.slice/containerd.service
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
cgroupRoot: /kubelet
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard:
  imagefs.available: 0%
  nodefs.available: 0%
  nodefs.inodesFree: 0%
failSwapOn: false
imageGCHighThresholdPercent: 100
rotateCertificates: true
staticPodPath: /etc/kubernetes/manifests
