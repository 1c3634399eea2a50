use super::*;

/// A file's fields, and the start of the message after the file's name.
const FIELDS: &str = r#"
maxPods: many => maxPods: must be a whole number, not "many"
maxPods: 3000000000 => maxPods: must be at most 2147483647
nodeLeaseDurationSeconds: -1 => nodeLeaseDurationSeconds: must be at least 1, not -1
imageGCHighThresholdPercent: 150 => imageGCHighThresholdPercent: must be at most 100
imageGCHighThresholdPercent: 50 => imageGCHighThresholdPercent: imageGCLowThresholdPercent (80) must be below
hairpinMode: sideways => hairpinMode: must be promiscuous-bridge or hairpin-veth or none
containerLogMaxFiles: 1 => containerLogMaxFiles: must be at least 2
containerLogMaxSize: big => containerLogMaxSize: "big" is not a quantity
syncFrequency: soon => syncFrequency: "soon" is not a duration
syncFrequency: 10 => syncFrequency: must be a duration
address: localhost => address: must be an IP address
authentication: {webhook: true} => authentication.webhook: must be a map
evictionHard: {memory.available: lots} => evictionHard: memory.available: "lots" is not a quantity
evictionHard: {nodefs.available: 101%} => evictionHard: nodefs.available: "101%" is not from 0% to 100%
evictionHard: {luck: 1%} => evictionHard: "luck" is not an eviction signal
evictionSoft: {pid.available: 1%} => evictionSoft: pid.available: needs an evictionSoftGracePeriod
featureGates: {NoSuchGate: true} => featureGates: unrecognized feature gate NoSuchGate
runOnce: true => runOnce: is not supported
cpuCFSQuotaPeriod: 5ms, featureGates: {CustomCPUCFSQuotaPeriod: false} => cpuCFSQuotaPeriod: needs the feature gate CustomCPUCFSQuotaPeriod
imageMaximumGCAge: 9h, featureGates: {AllBeta: false} => imageMaximumGCAge: needs the feature gate
kubeReserved: {gpu: "1"} => kubeReserved: "gpu" is not cpu
enforceNodeAllocatable: [kube-reserved] => enforceNodeAllocatable: kube-reserved needs kubeReservedCgroup
qosReserved: {memory: half} => qosReserved: memory: "half" is not from 0% to 100%
cgroupsPerQOS: false => cgroupsPerQOS: can be false only
cpuManagerPolicy: static => cpuManagerPolicy: static needs reservedSystemCPUs
cpuManagerPolicy: static, cpuManagerPolicyOptions: {align-by-socket: "true"} => cpuManagerPolicyOptions: the alpha
reservedSystemCPUs: "3-1" => reservedSystemCPUs: "3-1" is not a list
memoryManagerPolicy: Static, reservedMemory: [{limits: {memory: 1Gi}}] => reservedMemory: adds up to 1Gi, but
shutdownGracePeriodCriticalPods: 1s => shutdownGracePeriodCriticalPods: must be at most shutdownGracePeriod
serializeImagePulls: true, maxParallelImagePulls: 2 => maxParallelImagePulls: cannot be above 1
registerWithTaints: [{key: a, effect: Never}] => registerWithTaints: the effect of a must be
allowedUnsafeSysctls: ["kernel.*"] => allowedUnsafeSysctls: "kernel.*" is not known to be namespaced
tlsCipherSuites: [ROT13] => tlsCipherSuites: "ROT13" is not a cipher suite
tlsCertFile: /c => tlsCertFile: needs tlsPrivateKeyFile too
containerRuntimeEndpoint: "tcp://localhost:1" => containerRuntimeEndpoint: must be a socket"#;

const FLAGS: &str = r#"
--no-such-flag => --no-such-flag: unknown flag
--=1 => --: unknown flag
-config=a => -config: unknown flag
--fail-swap-on false => "false": unknown command
--max-pods => --max-pods: needs a value
--max-pods=many => --max-pods: "many" is not a whole number
--read-only-port=70000 => --read-only-port: readOnlyPort: must be at most 65535
--sync-frequency=0 => --sync-frequency: syncFrequency: must be at least 1ms
--eviction-hard=memory.available=1Gi => --eviction-hard: "memory.available=1Gi" has no '<'
--node-labels=node-role.kubernetes.io/master= => --node-labels: a node may not give itself the label node-role.kubernetes.io/master
--node-labels=a=b/c => --node-labels: a: "b/c" must be
--node-ip=10.0.0.1,10.0.0.2 => --node-ip: must be one address
--cloud-provider=aws => --cloud-provider: must be external
--exit-on-lock-contention => --exit-on-lock-contention: needs --lock-file
--root-dir= => --root-dir: must not be empty
--config=@/absent => @/absent: No such file
--config-dir=@/absent => @/absent: No such file
--kubeconfig= => authentication.webhook.enabled: must be false without --kubeconfig"#;

fn cases(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.trim().lines().map(|line| line.split_once(" => ").unwrap())
}

#[test]
fn a_bad_field_is_named_with_its_file_and_cause() {
    for (fields, expected) in cases(FIELDS) {
        let Error(text) = load(keelet_yaml::parse(format!("{{{fields}}}").as_bytes()).unwrap(), "").unwrap_err();
        assert!(text.starts_with(&format!("@/c.yaml: {expected}")), "{text}");
    }
}

#[test]
fn a_bad_flag_is_named_with_its_cause() {
    for (flags, expected) in cases(FLAGS) {
        let Error(text) = load(json!({}), flags).unwrap_err();
        assert!(text.starts_with(expected), "{text}");
    }
}

#[test]
fn a_file_that_is_no_configuration_is_named() {
    for (content, expected) in [
        ("", "is empty"),
        ("- a", "is not a KubeletConfiguration"),
        ("a: 1\nb: [", "line "),
        ("maxPods: 1", "apiVersion: is missing"),
        ("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: Pod", "kind: must be KubeletConfiguration"),
    ] {
        let Error(text) = Directory::new().write_text("d/a.conf", content).load("--config-dir=@/d").unwrap_err();
        assert!(text.starts_with(&format!("@/d/a.conf: {expected}")), "{text}");
    }
}

#[test]
fn a_flag_mends_a_value_that_is_out_of_range() {
    assert_eq!(config(json!({"port": 70000}), "--port=1").server.https.unwrap().port(), 1);
}
