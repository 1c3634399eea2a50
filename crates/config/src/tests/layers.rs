use std::{path::Path, time::Duration};

use keelet_placement::{ReservedCpus, Scope, TopologyPolicy};

use super::*;
use crate::{Amount, Authorization, Signal, Threshold};

#[test]
fn flags_beat_drop_ins_which_beat_the_file_which_beats_defaults() {
    let directory = Directory::new();
    let gates = json!({"ImageVolume": true, "KubeletPSI": true});
    directory
        .write("c.yaml", json!({"maxPods": 11, "clusterDomain": "file", "featureGates": gates, "port": 1}))
        .write("d/10.conf", json!({"maxPods": 22, "podPidsLimit": 2, "containerLogMaxFiles": 4, "clusterDNS": ["::1"]}))
        .write("d/15/a.conf", json!({"port": null, "evictionHard": {"nodefs.available": null, "pid.available": "9"}}))
        .write("d/20.conf", json!({"maxPods": 33, "podPidsLimit": 3, "clusterDNS": ["::2"]}))
        .write("d/30.conf.bak", json!({"podPidsLimit": 4}));
    let flags = "--max-pods=44 --kubeconfig=/k --config=@/c.yaml --config-dir=@/d --feature-gates=KubeletPSI=false";
    let Loaded { config, warnings } = directory.load(flags).unwrap();
    assert_shows(
        &config,
        json!({
            "maxPods": 44, "podPidsLimit": 3, "containerLogMaxFiles": 4, "clusterDomain": "file", "port": 10250,
            "containerLogMaxSize": "10Mi", "featureGates": {"ImageVolume": true, "KubeletPSI": false},
            "clusterDNS": ["::2"],
            "evictionHard": {"memory.available": "100Mi", "nodefs.inodesFree": "5%", "imagefs.available": "15%",
                             "imagefs.inodesFree": "5%", "pid.available": "9"},
        }),
    );
    assert!(warnings.is_empty() && config.gates.is_on("ImageVolume") && !config.features.pressure_stats);
}

#[test]
fn the_api_is_open_by_default_only_without_a_file() {
    let open = Directory::new().load("").unwrap().config;
    assert!(open.cluster.is_none() && open.server.anonymous && open.server.token_cache.is_none());
    assert_eq!((open.server.authorization, open.server.read_only.unwrap().port()), (Authorization::AlwaysAllow, 10255));
    let closed = config(json!({}), "").server;
    assert!(!closed.anonymous && closed.token_cache.is_some() && closed.read_only.is_none());
    assert!(matches!(closed.authorization, Authorization::Webhook { .. }));
}

#[test]
fn zero_asks_for_the_default_except_where_it_has_a_meaning() {
    let fields = json!({"syncFrequency": "0s", "maxPods": 0, "healthzPort": 0, "oomScoreAdj": 0, "resolvConf": ""});
    let config = config(fields, "--volume-stats-agg-period=-1s --container-log-max-size=-1");
    assert_eq!((config.pods.sync_frequency.as_secs(), config.pods.max, config.process.oom_score_adj), (60, 110, 0));
    assert!(config.server.healthz.is_none() && config.pods.resolv_conf.is_none());
    assert!(config.server.volume_stats_period.is_none() && config.log_rotation.is_none());
}

#[test]
fn some_defaults_follow_other_fields() {
    let set = config(json!({"nodeStatusUpdateFrequency": "2s", "maxParallelImagePulls": 3}), "");
    assert_eq!((set.node.status_report_frequency.as_secs(), set.runtime.max_parallel_pulls), (2, Some(3)));
    let unset = config(json!({}), "--node-status-update-frequency=2s");
    assert_eq!((unset.node.status_report_frequency.as_secs(), unset.runtime.max_parallel_pulls), (300, Some(1)));
}

#[test]
fn relative_paths_start_at_the_file_or_the_working_directory() {
    let directory = Directory::new();
    directory.write("c.yaml", json!({"staticPodPath": "pods", "authentication": {"x509": {"clientCAFile": "/ca"}}}));
    let config = directory.load("--config=@/c.yaml --kubeconfig=k").unwrap().config;
    assert_eq!(config.static_pods.path.unwrap(), Path::new(directory.path()).join("pods"));
    assert_eq!(config.server.client_ca_file.unwrap(), Path::new("/ca"));
    assert_eq!(config.cluster.unwrap().kubeconfig, std::env::current_dir().unwrap().join("k"));
}

#[test]
fn thresholds_replace_the_defaults_unless_merged() {
    let mut fields = json!({
        "evictionHard": {"nodefs.available": "0%"}, "evictionSoft": {"memory.available": "10%"},
        "evictionSoftGracePeriod": {"memory.available": "1m"}, "evictionMinimumReclaim": {"memory.available": "1Ki"},
    });
    let soft = Threshold {
        signal: Signal::Memory,
        below: Amount::Fraction(0.1),
        grace: Some(Duration::from_secs(60)),
        minimum_reclaim: Some(Amount::Exact("1024".parse().unwrap())),
    };
    assert_eq!(config(fields.clone(), "").eviction.thresholds, [soft]);
    assert_eq!(soft.below.of(100_000_000_000), 10_000_000_149);
    fields["mergeDefaultEvictionSettings"] = true.into();
    let merged = config(fields, "").eviction.thresholds;
    assert_eq!((merged.len(), merged[0].below.of(0), merged[0].grace), (6, 100 << 20, None));
    assert_eq!(merged[1], Threshold { signal: Signal::AllocatableMemory, ..merged[0] });
}

#[test]
fn a_qos_reservation_takes_effect_only_with_its_gate() {
    let percent = |flags| config(json!({"qosReserved": {"memory": "50%"}}), flags).reserved.qos_memory_percent;
    assert_eq!([percent(""), percent("--feature-gates=QOSReserved=true")], [None, Some(50)]);
}

#[test]
fn shutdown_periods_become_stages() {
    let stages = |fields| -> Vec<_> {
        config(fields, "").shutdown.iter().map(|stage| (stage.priority, stage.grace.as_secs())).collect()
    };
    assert_eq!(stages(json!({})), []);
    let periods = json!({"shutdownGracePeriod": "30s", "shutdownGracePeriodCriticalPods": "10s"});
    assert_eq!(stages(periods), [(0, 20), (2_000_000_000, 10)]);
    let listed = json!([{"priority": 9, "shutdownGracePeriodSeconds": 5}, {"shutdownGracePeriodSeconds": 7}]);
    assert_eq!(stages(json!({"shutdownGracePeriodByPodPriority": listed})), [(0, 7), (9, 5)]);
}

#[test]
fn placement_takes_its_reservations_from_the_nodes() {
    let fields = json!({
        "cpuManagerPolicy": "static", "cpuManagerPolicyOptions": {"full-pcpus-only": "true"},
        "kubeReserved": {"cpu": "700m", "memory": "1Gi"}, "systemReserved": {"cpu": "0.5"},
        "memoryManagerPolicy": "Static", "topologyManagerPolicy": "restricted", "topologyManagerScope": "pod",
    });
    let memory = "--reserved-memory=0:memory=1Gi;1:memory=100Mi";
    let counted = config(fields.clone(), memory).placement;
    let cpus = counted.static_cpus.unwrap();
    assert_eq!((cpus.reserved, cpus.options.whole_cores), (ReservedCpus::Count(2), true));
    assert_eq!(counted.static_memory.unwrap()[&1]["memory"].bytes(), 100 << 20);
    assert_eq!((counted.alignment.policy, counted.alignment.scope), (TopologyPolicy::Restricted, Scope::Pod));
    let listed = config(fields, &format!("{memory} --reserved-cpus=0-1,8"));
    assert_eq!(listed.placement.static_cpus.unwrap().reserved, ReservedCpus::Listed([0, 1, 8].into()));
    assert_eq!((listed.reserved.system.amounts["cpu"].units(), listed.reserved.kube.amounts.get("cpu")), (3, None));
}

#[test]
fn only_what_differs_from_the_default_is_warned_about_and_once() {
    let fields = json!({
        "future": {"on": true}, "logging": {"colour": 1, "flushFrequency": 5_000_000_000_i64}, "iptablesDropBit": 15,
        "hairpinMode": "none", "featureGates": {"ContainerStopSignals": true, "NodeSwap": true}, "authorization.mode": "AlwaysAllow",
    });
    assert_eq!(
        load(fields, "--hairpin-mode=hairpin-veth --cluster-dns=nowhere").unwrap().warnings,
        [
            "@/c.yaml: authorization.mode: is not a field of KubeletConfiguration, and is ignored.",
            "@/c.yaml: future: is not a field of KubeletConfiguration, and is ignored.",
            "@/c.yaml: logging.colour: is not a field of KubeletConfiguration, and is ignored.",
            "--hairpin-mode: hairpinMode: is ignored. The CNI plugin sets up hairpin traffic.",
            "@/c.yaml: featureGates: ContainerStopSignals=true is ignored. keelet behaves as with false.",
            "--cluster-dns: clusterDNS: \"nowhere\" is not an IP address, and is ignored.",
        ]
    );
}

#[test]
fn no_more_is_offered_than_the_cipher_suites_allow() {
    let tls = |suites: &str| config(json!({}), &format!("--tls-cipher-suites={suites}")).server.tls;
    let mixed = tls("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305,TLS_RSA_WITH_RC4_128_SHA");
    assert!(mixed.cipher_suites == ["TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256"] && !mixed.only_1_3);
    assert!(tls("TLS_AES_128_GCM_SHA256").only_1_3 && !tls("").only_1_3);
}

#[test]
fn header_values_are_never_shown() {
    let config = config(json!({}), "--manifest-url-header=A:hush,A:more --manifest-url-header=B:hush");
    assert_eq!(json!(config.static_pods.url_headers.0), json!([["A", "hush"], ["A", "more"], ["B", "hush"]]));
    let errors =
        [load(json!({"staticPodURLHeader": {"A": "hush"}}), ""), load(json!({}), "--manifest-url-header=hush")];
    assert!(errors.iter().all(Result::is_err) && !format!("{config:?}{errors:?}").contains("hush"));
}
