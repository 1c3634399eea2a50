mod schema;

use std::{collections::BTreeSet, fmt::Write, fs};

use keelet_model::Compact;
use serde_json::{Value, json};

use super::*;

fn decode<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_slice(value.to_string().as_bytes()).unwrap()
}

fn pod(spec: &Value) -> Pod {
    Pod::new(decode(&json!({"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": spec}))).unwrap()
}

fn with_container(mut container: Value) -> Value {
    container["name"] = "c".into();
    json!({"containers": [container]})
}

fn with_volume(mut volume: Value) -> Value {
    volume["name"] = "v".into();
    json!({"volumes": [volume]})
}

fn with_projection(source: Value) -> Value {
    with_volume(json!({"projected": {"sources": [source]}}))
}

fn fields_of(wanted: &[Class]) -> Vec<(&'static str, &'static str)> {
    let rows = table::rows().filter(|row| wanted.is_empty() || wanted.contains(&row.class));
    rows.flat_map(|row| row.fields().map(move |field| (row.owner, field))).collect()
}

#[test]
fn every_field_of_the_schema_is_classified_once() {
    let (listed, schema) = (fields_of(&[]), schema::reachable_fields());
    let classified: BTreeSet<_> = listed.iter().copied().collect();
    assert_eq!(Vec::from_iter(schema.difference(&classified)), [&("", ""); 0], "fields.txt lacks these");
    assert_eq!(Vec::from_iter(classified.difference(&schema)), [&("", ""); 0], "no pod can have these");
    assert_eq!(listed.len(), classified.len(), "a field is listed twice");
}

#[test]
fn each_unsupported_field_is_detected() {
    for (owner, field) in fields_of(&[Class::Warned, Class::Refused]) {
        let spec = match field {
            "stopSignal" => with_container(json!({"lifecycle": {field: "SIGHUP"}})),
            "tcpSocket" => with_container(json!({"lifecycle": {"preStop": {field: {"port": 80}}}})),
            "bindMountOptions" => with_container(json!({"volumeMounts": [{"name": "v", field: ["noexec"]}]})),
            "protocol" => with_container(json!({"livenessProbe": {"httpGet": {"port": 80, field: "HTTP2"}}})),
            _ => match owner {
                "GRPCAction" => with_container(json!({"startupProbe": {"grpc": {"port": 80, field: "TLS"}}})),
                "EmptyDirVolumeSource" => with_volume(json!({"emptyDir": {field: 0o700}})),
                "ConfigMapVolumeSource" => with_volume(json!({"configMap": {field: 1}})),
                "SecretVolumeSource" => with_volume(json!({"secret": {field: 1}})),
                "DownwardAPIVolumeSource" => with_volume(json!({"downwardAPI": {field: 1}})),
                "ProjectedVolumeSource" => with_volume(json!({"projected": {field: 1}})),
                "KeyToPath" => with_volume(json!({"secret": {"items": [{field: 1}]}})),
                "DownwardAPIVolumeFile" => with_volume(json!({"downwardAPI": {"items": [{field: 1}]}})),
                "ServiceAccountTokenProjection" => with_projection(json!({"serviceAccountToken": {field: 1}})),
                "ClusterTrustBundleProjection" => with_projection(json!({"clusterTrustBundle": {field: 1}})),
                "PodCertificateProjection" => with_projection(json!({"podCertificate": {field: 1}})),
                _ => panic!("{owner}.{field} needs an example"),
            },
        };
        let row = table::find(owner, field).unwrap();
        let [found] = &unsupported(&pod(&spec))[..] else { panic!("{owner}.{field} is not reported once") };
        assert!(found.field.ends_with(field) && !found.why.is_empty(), "{found:?}");
        assert_eq!((found.refuse, found.why), (row.class == Class::Refused, row.why()));
    }
}

#[test]
fn the_table_and_the_volume_manager_agree_on_kinds() {
    for row in table::rows().filter(|row| row.owner == "Volume") {
        for field in row.fields().filter(|field| *field != "name") {
            let volume = VolumeSpec::pack(decode(&json!({field: {}})));
            let named = keelet_volumes::unsupported_kind(&volume).map(|kind| kind.contains(field));
            assert_eq!(named, (row.class == Class::Unmounted).then_some(true), "{field}");
        }
    }
}

#[test]
fn honoured_values_pass_and_paths_name_the_container() {
    let mount = json!({"name": "a.b", "bindMountOptions": ["noexec"]});
    let found = unsupported(&pod(&json!({
        "restartPolicy": "Never",
        "securityContext": {"seLinuxChangePolicy": "Recursive"},
        "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}, {"name": "i", "restartPolicy": "OnFailure"}],
        "containers": [{"name": "c", "restartPolicy": "Never"}],
        "ephemeralContainers": [{"name": "debug", "volumeMounts": [mount]}],
    })));
    assert_eq!(
        found.iter().map(|found| &found.field).collect::<Vec<_>>(),
        ["spec.ephemeralContainers{debug}.volumeMounts{a.b}.bindMountOptions"]
    );
}

#[test]
fn the_manual_lists_each_unsupported_field() {
    const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/compatibility.md");
    const BEGIN: &str = "<!-- Generated: UPDATE_DOCS=1 cargo test -p keelet-core -->\n";
    const END: &str = "<!-- End of the generated part -->\n";
    let mut table = String::from("\n| Type | Field | The pod | Why |\n| --- | --- | --- | --- |\n");
    for row in table::rows() {
        let fate = match row.class {
            Class::Warned => "runs",
            Class::Refused => "is rejected",
            Class::Unmounted => "waits",
            Class::Honoured | Class::ControlPlane | Class::Windows => continue,
        };
        let fields = row.fields().map(|field| format!("`{field}`")).collect::<Vec<_>>().join(", ");
        let values = if row.values().is_empty() { String::new() } else { format!(", if {}", row.values()) };
        writeln!(table, "| {} | {fields}{values} | {fate} | {} |", row.owner, row.why()).unwrap();
    }
    let manual = fs::read_to_string(PATH).unwrap();
    let (before, after) = (manual.split_once(BEGIN).unwrap().0, manual.split_once(END).unwrap().1);
    let current = format!("{before}{BEGIN}{table}\n{END}{after}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PATH, current).unwrap();
    } else {
        assert!(manual == current, "docs/compatibility.md is stale: {BEGIN}");
    }
}
