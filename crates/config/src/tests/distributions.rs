//! Files and command lines modelled on those that common installers write. Each file's comments hold its flags.

use super::*;

fn start(file: &str) -> (Config, Vec<String>) {
    let flags: Vec<_> = file.lines().filter_map(|line| line.strip_prefix("# ")).collect();
    let loaded = Directory::new().write_text("c.yaml", file).load(&flags.join(" ")).unwrap();
    let named = |warning: &String| warning.trim_start_matches("@/c.yaml: ").split(':').next().unwrap().to_owned();
    (loaded.config, loaded.warnings.iter().map(named).collect())
}

#[test]
fn kubeadm() {
    let (config, warned) = start(include_str!("../../testdata/kubeadm.yaml"));
    assert_eq!(warned, ["--pod-infra-container-image"]);
    assert!(
        config.cgroups.systemd && config.shutdown.is_empty() && config.cluster.as_ref().unwrap().rotate_certificates
    );
    assert_shows(
        &config,
        json!({
            "syncFrequency": "1m0s", "fileCheckFrequency": "20s", "runtimeRequestTimeout": "2m0s",
            "nodeStatusUpdateFrequency": "10s", "nodeStatusReportFrequency": "5m0s", "imageMinimumGCAge": "2m0s",
            "evictionPressureTransitionPeriod": "5m0s", "volumeStatsAggPeriod": "1m0s", "shutdownGracePeriod": "0s",
        }),
    );
}

#[test]
fn kind() {
    let (config, warned) = start(include_str!("../../testdata/kind.yaml"));
    assert_eq!(warned, ["--pod-infra-container-image"]);
    assert!(config.eviction.thresholds.is_empty() && config.cgroups.root == "/kubelet" && config.node.ips.len() == 2);
}

#[test]
fn eks() {
    let (config, warned) = start(include_str!("../../testdata/eks.yaml"));
    assert_eq!(warned, ["hairpinMode", "tlsCipherSuites"]);
    assert!(config.node.external_cloud_provider && config.runtime.credential_providers.is_some());
    assert!(config.server.tls.bootstrap && config.reserved.kube.enforcement.is_none());
}

#[test]
fn gke() {
    let (config, warned) = start(include_str!("../../testdata/gke.yaml"));
    let flags = ["--volume-plugin-dir", "--experimental-mounter-path", "--pod-infra-container-image"];
    assert_eq!(warned, [flags.as_slice(), &["kernelMemcgNotification"]].concat());
    assert!(!config.features.exec_probe_timeout && config.runtime.max_parallel_pulls == Some(3));
}

#[test]
fn aks() {
    let (config, warned) = start(include_str!("../../testdata/aks.yaml"));
    assert_eq!(warned, ["--volume-plugin-dir", "--pod-infra-container-image", "--tls-cipher-suites"]);
    assert!(
        config.cluster.unwrap().event_rate.is_none() && !config.server.anonymous && config.server.read_only.is_none()
    );
}
