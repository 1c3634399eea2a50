//! The release is chosen, and decides the defaults.

use std::ffi::OsStr;

use keelet_model::release::Release;

use super::*;
use crate::{
    gates::{self, Gate},
    release, table,
};

fn load_as(version: &str, flags: &str) -> Loaded {
    match from_args_as(version.parse().unwrap(), flags.split_whitespace()) {
        Ok(Invocation::Run(loaded)) => *loaded,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_variable_beats_the_file_which_beats_the_default() {
    let directory = Directory::new();
    let choose = |variable: &str| {
        let chosen = release::choose(Some(OsStr::new(variable)), &directory.0.path().join("release"));
        chosen.map(|version| version.to_string()).unwrap_or_else(|Error(text)| text.replace(directory.path(), "@"))
    };
    assert!(choose("").starts_with("v1.34.3+keelet."));
    directory.write_text("release", "\u{feff}v1.36.2\r\n");
    assert!(choose("").starts_with("v1.36.2+keelet.") && choose("1.33").starts_with("v1.33.0+keelet."));
    assert_eq!(choose("1.32"), "KEELET_RELEASE: keelet stands in for 1.33 to 1.37, not for 1.32");
    directory.write_text("release", "latest");
    assert_eq!(choose(""), r#"@/release: "latest" is not a Kubernetes version such as 1.35 or v1.35.2"#);
}

#[test]
fn defaults_follow_the_release() {
    let (old, new) = (load_as("1.33", "").config, load_as("1.37", "").config);
    assert!(!old.process.fail_cgroup_v1 && new.process.fail_cgroup_v1);
    assert!(!old.features.pressure_stats && new.features.pressure_stats);
    // 1.33 does not have this gate yet, and 1.37 has dropped it.
    assert!(old.features.static_pod_api_references && !new.features.static_pod_api_references);
    assert_shows(&old, json!({"crashLoopBackOff": null, "memoryReservationPolicy": null}));
    assert_shows(&new, json!({"crashLoopBackOff": {"maxContainerRestartPeriod": "5m0s"}}));
}

#[test]
fn pulls_are_verified_from_1_35_or_where_asked_for() {
    use keelet_model::pull_access::Verification;
    let by_default = |release| load_as(release, "").config.runtime.pull_verification;
    assert_eq!((by_default("1.34"), by_default("1.35")), (None, Some(Verification::UnlessPreloaded)));
    let listed = json!({
        "imagePullCredentialsVerificationPolicy": "NeverVerifyAllowlistedImages",
        "preloadedImagesVerificationAllowlist": ["r.lab:5000/*"],
    });
    let expected = Verification::UnlessListed(vec!["r.lab:5000/*".into()]);
    assert_eq!(config(listed, "").runtime.pull_verification, Some(expected));
}

#[test]
fn a_setting_of_another_release_is_taken() {
    let later = json!({
        "crashLoopBackOff": {"maxContainerRestartPeriod": "30s"}, "cpuCFSQuotaPeriod": "5ms",
        "imagePullCredentialsVerificationPolicy": "AlwaysVerify", "tlsCurvePreferences": [29],
        "featureGates": {"NodeDeclaredFeatures": true, "DevicePluginCDIDevices": true},
    });
    assert_eq!(config(later, "").pods.max_restart_back_off.as_secs(), 30);
    assert_eq!(load_as("1.33", "--register-schedulable").warnings, [""; 0]);
    assert_eq!(
        load_as("1.35", "--register-schedulable").warnings,
        ["--register-schedulable: the kubelet of 1.35 would not start with this flag."]
    );
}

#[test]
fn a_feature_is_declared_while_its_gate_is_on() {
    let declared = |version, flags| load_as(version, flags).config.gates.declared_features();
    assert_eq!(declared("1.34", ""), [""; 0]);
    assert!(declared("1.37", "").is_sorted() && declared("1.37", "").contains(&"ExtendWebSocketsToKubelet"));
    let without = declared("1.37", "--feature-gates=ExtendWebSocketsToKubelet=false");
    assert!(!without.contains(&"ExtendWebSocketsToKubelet"));
}

#[test]
fn memory_is_throttled_by_default_only_under_the_alpha_gate() {
    let factor = |version, flags| load_as(version, flags).config.memory_qos.map(|qos| qos.throttling_factor);
    assert_eq!(factor("1.36", ""), None);
    assert_eq!(factor("1.36", "--feature-gates=MemoryQoS=true"), Some(Some(0.9)));
    assert_eq!(factor("1.37", ""), Some(None));
}

#[test]
fn the_gates_have_a_column_for_each_release() {
    let heading = Vec::from_iter(Release::supported().map(|release| release.to_string())).join(" ");
    assert!(table::rows(include_str!("../gates.txt")).all(|(columns, _)| columns == heading));
    for gate in Gate::all() {
        let codes: Vec<_> = gate.cells.trim_end_matches(" node").split(' ').collect();
        let is_code = |code: &&str| code.len() == 1 && "aAbBgG-".contains(code);
        assert!(codes.len() == Release::supported().count() && codes.iter().all(is_code), "{}", gate.name);
    }
}

/// This lists the work that a new release brings.
#[test]
fn every_gate_that_a_release_turns_on_for_the_node_is_classified() {
    let classified: Vec<_> = gates::supports().map(|row| row.name).collect();
    assert_eq!(classified.len(), table::rows(include_str!("../gate_support.txt")).count(), "a row is malformed");
    let unclassified = Gate::all()
        .filter(|gate| gate.cells.ends_with(" node") && !classified.contains(&gate.name))
        .filter(|gate| Release::supported().any(|release| gate.is_on_by_default(release)));
    assert_eq!(Vec::from_iter(unclassified.map(|gate| gate.name)), [""; 0], "gate_support.txt lacks these");
}
