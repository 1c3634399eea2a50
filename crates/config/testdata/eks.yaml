# --config=@/c.yaml --kubeconfig=/var/lib/kubelet/kubeconfig --cloud-provider=external --node-ip=192.168.1.5
# --hostname-override=ip-192-168-1-5.ec2.internal --image-credential-provider-bin-dir=/etc/eks/image-credential-provider
# --image-credential-provider-config=/etc/eks/image-credential-provider/config.json
# --node-labels=eks.amazonaws.com/nodegroup=ng-1,eks.amazonaws.com/capacityType=ON_DEMAND,node.kubernetes.io/lifecycle=normal
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 0.0.0.0
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: true, cacheTTL: 2m0s}
  x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
authorization:
  mode: Webhook
  webhook: {cacheAuthorizedTTL: 5m0s, cacheUnauthorizedTTL: 30s}
cgroupDriver: systemd
cgroupRoot: /
clusterDNS: [10.100.0.10]
clusterDomain: cluster.local
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard: {memory.available: 100Mi, nodefs.available: 10%, nodefs.inodesFree: 5%}
featureGates: {DynamicResourceAllocation: true, RotateKubeletServerCertificate: true}
hairpinMode: hairpin-veth
kubeReserved: {cpu: 70m, ephemeral-storage: 1Gi, memory: 574Mi}
kubeReservedCgroup: /runtime
logging: {verbosity: 2}
maxPods: 29
protectKernelDefaults: true
providerID: aws:///us-east-1a/i-0123456789abcdef0
readOnlyPort: 0
serializeImagePulls: false
serverTLSBootstrap: true
systemReservedCgroup: /system
tlsCipherSuites:
- TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
- TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305
- TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384
- TLS_RSA_WITH_AES_128_GCM_SHA256
- TLS_RSA_WITH_AES_256_GCM_SHA384
