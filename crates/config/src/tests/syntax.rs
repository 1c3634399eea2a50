use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{duration, table};

#[test]
fn every_usual_spelling_of_a_flag_is_understood() {
    let config = config(
        json!({"clusterDNS": ["1.1.1.1"]}),
        "-v=2 --v 1 -v 2 -v3 --max-pods 9 --max_pods=17 --rotate-server-certificates=0 --fail-swap-on=false \
         --serialize-image-pulls=False --enable-server --cpu-cfs-quota=t --sync-frequency=90s --oom-score-adj -5 \
         --cluster-dns=10.96.0.11,10.96.0.12 --cluster-dns fd00::a --node-labels=a=1,b= --node-labels c=3 \
         --eviction-hard=memory.available<200Mi,nodefs.available<5% --cloud-provider= --hostname-override=Node1 \
         --register-with-taints=old:NoExecute --register-with-taints=a=b:NoSchedule,c:NoExecute --",
    );
    assert_shows(
        &config,
        json!({
            "maxPods": 17, "failSwapOn": false, "serializeImagePulls": false, "cpuCFSQuota": true, "oomScoreAdj": -5,
            "syncFrequency": "1m30s", "clusterDNS": ["10.96.0.11", "10.96.0.12", "fd00::a"],
            "evictionHard": {"memory.available": "200Mi", "nodefs.available": "5%"},
            "registerWithTaints": [{"key": "a", "value": "b", "effect": "NoSchedule"}, {"key": "c", "effect": "NoExecute"}],
        }),
    );
    assert_eq!(json!(config.node.labels), json!({"a": "1", "b": "", "c": "3"}));
    assert_eq!((config.process.verbosity, config.node.name_override.unwrap().as_str()), (3, "node1"));
    assert_eq!((config.runtime.max_parallel_pulls, config.node.external_cloud_provider), (None, false));
}

#[test]
fn version_and_help_need_no_readable_file() {
    let Ok(Invocation::Version(version)) = from_args(["--config=/absent", "--version"]) else { panic!() };
    assert_eq!(version, format!("Kubernetes v1.34.3+keelet.{}\n", keelet_model::VERSION));
    let Ok(Invocation::Help(help)) = from_args(["--config=/absent", "-h"]) else { panic!() };
    assert!(help.contains("  --max-pods int\n        The most pods. (default 110)\n"), "{help}");
    assert!(help.contains("(default 10255; with --config, 0)") && help.contains("Ignored. There is no cAdvisor."));
}

#[test]
fn what_go_takes_is_taken() {
    let file = "apiversion: kubelet.config.k8s.io/v1beta1\nKind: KubeletConfiguration\nclusterDNS: [10.096.0.010, null]\n\
        streamingConnectionIdleTimeout: -1s\n---\nmaxPods: 1\n";
    let flags = "--kubeconfig=/k --config=@/c.yaml --port=0x2000 --pods-per-core=010 --max-open-files=1_000";
    let Loaded { config, warnings } = Directory::new().write_text("c.yaml", file).load(flags).unwrap();
    assert_shows(&config, json!({"port": 8192, "podsPerCore": 8, "maxOpenFiles": 1000, "maxPods": 110}));
    assert_eq!(json!(config.pods.cluster_dns), json!(["10.96.0.10"]));
    assert_eq!(config.server.stream_idle_timeout, None);
    assert_eq!(warnings, ["@/c.yaml: line 6: a second document begins, and only the first is read."]);
}

#[test]
fn loose_addresses_and_endpoints_are_taken() {
    let fields = json!({"address": "10.0.0.1", "healthzBindAddress": "localhost", "imageMinimumGCAge": "-1s",
        "containerRuntimeEndpoint": "unix:/run/a.sock", "imageServiceEndpoint": "UNIX:///run/b.sock"});
    let Config { server, runtime, collection, .. } = config(fields, "--address=");
    assert_eq!(json!([server.https, server.healthz]), json!(["10.0.0.1:10250", "127.0.0.1:10248"]));
    assert_eq!(json!([runtime.socket, runtime.image_socket]), json!(["/run/a.sock", "/run/b.sock"]));
    assert!(collection.image_min_age.is_zero());
    assert!(load(json!({"address": "localhost"}), "").is_err());
}

#[test]
fn a_gate_without_a_value_is_off() {
    assert!(!config(json!({"featureGates": {"KubeletPSI": null}}), "").features.pressure_stats);
}

#[test]
fn a_drop_ins_key_in_another_case_counts_where_it_does_for_the_kubelet() {
    let directory = Directory::new();
    let drop_in = json!({"maxpods": 7, "ProviderID": "x://y", "PodPidsLimit": 9, "logging": {"VERBOSITY": 1},
        "authorization": {"webhook": {"cacheauthorizedttl": "1m"}}});
    directory.write("c.yaml", json!({"clusterdomain": "a"})).write("d/1.conf", drop_in);
    let Loaded { config, warnings } = directory.load("--kubeconfig=/k --config=@/c.yaml --config-dir=@/d").unwrap();
    assert_shows(&config, json!({"maxPods": 7, "providerID": "x://y", "podPidsLimit": -1, "clusterDomain": null}));
    assert!(config.configz.contains(r#""cacheAuthorizedTTL":"1m0s""#) && config.process.verbosity == 0);
    assert!(warnings.contains(&"@/d/1.conf: maxpods: is taken as maxPods.".to_owned()), "{warnings:?}");
}

#[test]
fn durations_are_gos() {
    for (text, canonical) in [("0", "0s"), ("1.5h", "1h30m0s"), ("-.5s", "-500ms"), ("1m1.s1us", "1m1.000001s")] {
        assert_eq!(duration::format(duration::parse(text).unwrap()), canonical);
    }
    for text in ["", "5", "s", ".s", "1d", "1 s", "1s5", "1.2.3s", "--1s", "9999999h"] {
        assert!(duration::parse(text).is_err(), "{text:?}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        r"-?[0-9]{0,20}(s|h|%|Mi)?|\PC{0,6}|\n".prop_map(Value::from),
    ];
    let key = "memory.available|cpu|key|effect|limits|numaNode|priority|\\PC{0,3}";
    leaf.prop_recursive(2, 8, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map(key, inner, 0..3).prop_map(|map| json!(map)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn durations_read_back_the_same(nanos in -i64::MAX..i64::MAX, shift in 0..63) {
        prop_assert_eq!(duration::parse(&duration::format(nanos >> shift)), Ok(nanos >> shift));
    }

    #[test]
    fn any_field_starts_or_is_refused_in_one_line_that_names_it(row in any::<prop::sample::Index>(), value in any_json()) {
        let fields: Vec<_> = table::settings(Default::default()).map(|it| it.field).filter(|field| !field.is_empty()).collect();
        let field = *row.get(&fields);
        if let Err(Error(text)) = load(field.rsplit('.').fold(value, |inner, name| json!({name: inner})), "") {
            prop_assert!(text.contains(field) && !text.contains('\n'), "{}", text);
        }
    }

    #[test]
    fn any_flag_starts_or_is_refused_in_one_line(row in any::<prop::sample::Index>(), text in "[-0-9a-c=<:;,%é\n]{0,8}") {
        let flags: Vec<_> = table::settings(Default::default()).map(|it| it.flag).filter(|flag| !flag.is_empty()).collect();
        if let Err(Error(text)) = from_args([format!("--{}={text}", row.get(&flags))]) {
            prop_assert!(text.contains(": ") && !text.contains('\n'), "{}", text);
        }
    }
}
