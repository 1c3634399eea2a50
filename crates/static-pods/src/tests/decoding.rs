use std::{fs, path::Path};

use keelet_model::{annotation, items};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::{
    decode::{Decoder, Origin},
    layout::{Shape, shape},
};

fn decode_as(settings: &StaticPodSettings, origin: Origin<'_>, bytes: &[u8]) -> (Vec<Pod>, Vec<String>) {
    let (pods, problems) = Decoder { settings, origin, earlier: &[] }.decode(bytes);
    (pods.into_iter().flatten().map(|each| each.pod).collect(), problems.iter().map(Problem::to_string).collect())
}

fn file(path: &str) -> Origin<'_> {
    Origin::File { path: Path::new(path), is_inherited: false }
}

fn decode(bytes: impl AsRef<[u8]>) -> (Vec<Pod>, Vec<String>) {
    decode_as(&settings(), file("web.yaml"), bytes.as_ref())
}

fn testdata(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(name)).unwrap()
}

/// `uids.txt` lists what kubelet 1.34.3 computed on `node1`.
#[test]
fn uids_are_the_kubelets() {
    let recorded = testdata("uids.txt");
    let line = |name: &str| {
        let origin = format!("/etc/kubernetes/manifests/{name}");
        let (pods, problems) = decode_as(&settings(), file(&origin), testdata(name).as_bytes());
        assert_eq!(problems, [""; 0]);
        format!("{} {name}\n", pods[0].uid())
    };
    assert_eq!(recorded.lines().map(|each| line(each.split_once(' ').unwrap().1)).collect::<String>(), recorded);
}

#[test]
fn the_hash_of_later_releases_is_fnv_1a() {
    assert_eq!(hex::encode(crate::uid::fnv1a_128(b"abc")), "a68d622cec8b5822836dbc7977af7f3b");
}

/// A value of the layout's `kind` with every field set.
fn full(kind: &'static str) -> Value {
    match shape(kind) {
        Shape::Pointer(target) => full(target),
        Shape::List(item) => json!([full(item)]),
        Shape::Map(item) => json!({"key": full(item)}),
        Shape::Struct(members) => {
            let mut object = serde_json::Map::new();
            for member in members.iter(Release::NEWEST).filter(|member| !member.json_name.starts_with('^')) {
                match full(member.kind) {
                    Value::Object(inlined) if member.json_name.is_empty() => object.extend(inlined),
                    value => object.extend([(member.json_name, value)]),
                }
            }
            object.into()
        }
        Shape::Quantity | Shape::IntOrString | Shape::Text => json!("1"),
        Shape::Time => json!("2025-01-31T12:00:00Z"),
        Shape::Raw => json!({}),
        Shape::Int32 | Shape::Int64 => json!(1),
        Shape::Bool => json!(true),
    }
}

#[test]
fn every_field_of_the_layout_has_the_name_and_type_that_the_api_gives_it() {
    let spec = full("PodSpec");
    let typed: keelet_model::api::PodSpec = serde_json::from_value(spec.clone()).unwrap();
    assert_eq!(serde_json::to_value(typed).unwrap(), spec);
}

#[test]
fn a_field_is_known_from_its_release_on() {
    let text = format!("{PLAIN}  hostnameOverride: other");
    let of = |minor| {
        decode_as(&StaticPodSettings { release: Release::new(minor), ..settings() }, file("f"), text.as_bytes())
    };
    assert_eq!(of(33).1, ["f: line 9: spec.hostnameOverride: unknown field, ignored"]);
    assert_eq!(of(34).0[0].spec().hostname_override.as_deref(), Some("other"));
}

#[test]
fn a_pod_is_limited_in_what_all_its_containers_are_and_keeps_its_uid() {
    let limited = |name, limits: Value| json!({"name": name, "image": "a:1", "resources": {"limits": limits}});
    let containers = [limited("a", json!({"cpu": "1", "memory": "1Gi"})), limited("b", json!({"memory": "1Gi"}))];
    let spec = json!({"resources": {"requests": {"cpu": "2"}}, "containers": containers});
    let text = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}).to_string();
    let [before, after] = [false, true].map(|default_pod_limits| {
        decode_as(&StaticPodSettings { default_pod_limits, ..settings() }, file("f"), text.as_bytes()).0.remove(0)
    });
    let size = |pod: &Pod| serde_json::to_value(&pod.spec().resources).unwrap();
    assert_eq!(size(&before), json!({"requests": {"cpu": "2"}}));
    assert_eq!(size(&after), json!({"requests": {"cpu": "2", "memory": "2Gi"}, "limits": {"memory": "2Gi"}}));
    assert_eq!(before.uid(), after.uid());
}

#[test]
fn url_serves_a_list_whose_uids_are_the_kubelets() {
    let pod = |name| json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "a", "image": "a:1"}]}});
    let list = json!({"apiVersion": "v1", "kind": "PodList", "items": [pod("a"), pod("b")]}).to_string();
    let origin = Origin::Url { url: "http://127.0.0.1:8123/pods", shown: "url" };
    let (pods, _) = decode_as(&settings(), origin, list.as_bytes());
    let uids: Vec<_> = pods.iter().map(|pod| pod.uid().as_str()).collect();
    assert_eq!(uids, ["5c726478db92c7edac0669bfac8311cc", "e589153b97609cd615da801aee375337"]);
    assert!(pods[0].source() == Source::Http && pods[0].spec().tolerations.is_none());
    assert_eq!(decode(list).1, ["web.yaml: line 1: kind: must be Pod: a file holds one pod"]);
}

#[test]
fn pod_is_bound_to_the_node_with_canonical_quantities() {
    let pod = decode(format!("{PLAIN}    resources: {{limits: {{cpu: 0.0005, memory: 1e8}}}}")).0.remove(0);
    assert_eq!(pod.full_name().to_string(), "default/web-node1");
    assert_eq!((pod.source(), pod.annotation(annotation::HASH)), (Source::File, Some(pod.uid().as_str())));
    assert!(pod.annotation(annotation::SEEN).unwrap().parse::<keelet_model::Timestamp>().is_ok());
    let spec = serde_json::to_value(pod.to_object(None).spec).unwrap();
    assert_eq!(spec["nodeName"], "node1");
    assert_eq!(spec["tolerations"], json!([{"operator": "Exists", "effect": "NoExecute"}]));
    assert_eq!(spec["containers"][0]["resources"]["requests"], json!({"cpu": "1m", "memory": "100M"}));

    let rich = decode(testdata("rich.yaml").replace("name: rich", "name: rich\n  uid: mine")).0.remove(0);
    let limits: Vec<_> = items(&rich.spec().tolerations).iter().map(|each| each.toleration_seconds).collect();
    assert_eq!((rich.uid().as_str(), limits), ("mine", vec![None, None]));
}

#[test]
fn spelling_does_not_change_the_pod() {
    let uid = decode(PLAIN).0[0].uid().clone();
    for saved in [
        PLAIN.replace('\n', "\r\n").into_bytes(),
        PLAIN.replace("apiVersion", "apiversion").replace("kind", "Kind").into_bytes(),
        format!("\u{feff}# généré\n---\n{PLAIN}---\n").into_bytes(),
        format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        serde_json::to_vec_pretty(&keelet_yaml::parse(PLAIN.as_bytes()).unwrap()).unwrap(),
        format!("{PLAIN}    env:\n    resources: {{}}\n    tty: no\n  restartPolicy: Always\nstatus: {{}}")
            .into_bytes(),
    ] {
        let (pods, problems) = decode(saved);
        assert_eq!((pods[0].uid(), problems), (&uid, vec![]));
    }
}

#[test]
fn a_second_document_is_ignored_with_a_warning() {
    let (pods, problems) = decode(format!("{PLAIN}---\nkind: Service\n"));
    assert_eq!(pods[0].uid(), decode(PLAIN).0[0].uid());
    assert_eq!(problems, ["web.yaml: line 10: a second document begins, and only the first is read"]);
}

#[test]
fn a_name_need_be_valid_only_with_the_nodes_name() {
    assert_eq!(decode(PLAIN.replace("web", "web-")).0[0].name(), "web--node1");
    assert!(decode(PLAIN.replace("web", "web.")).0.is_empty());
}

#[test]
fn unknown_field_is_named_and_cannot_forge_a_log_line() {
    let (pods, problems) = decode(format!("{PLAIN}    \"Image\\n\": x"));
    assert_eq!(pods[0].uid(), decode(PLAIN).0[0].uid());
    assert_eq!(problems, [r"web.yaml: line 9: spec.containers[0].Image\n: unknown field, ignored"]);
}

#[test]
fn errors_name_the_line_the_field_and_the_cause() {
    for (added, expected) in [
        ("  hostNetwork: [1]", "spec.hostNetwork: must be true or false"),
        ("  restartPolicy: always", r#"spec.restartPolicy: "always" is not one of Always, OnFailure, Never"#),
        ("  - {name: main, image: x}", r#"spec.containers[1].name: "main" is used twice"#),
        ("  - {name: second}", "spec.containers[1].image: is required"),
        ("    env: [{name: A, value: 1234}]", "spec.containers[0].env[0].value: must be a string: put it in quotes"),
        ("    ports: [{containerPort: 70000}]", "spec.containers[0].ports[0].containerPort: 70000 is not between"),
        ("    volumeMounts: [{name: v, mountPath: /v}]", "spec.containers[0].volumeMounts[0].name: there is no volume"),
        ("    livenessProbe: {}", "spec.containers[0].livenessProbe: must have exactly one of exec"),
        ("    resources: {limits: {cpu: 1x}}", r#"spec.containers[0].resources.limits.cpu: "1x" is not a quantity"#),
        (
            "    resources: {limits: {cpu: 1}, requests: {cpu: 2}}",
            "spec.containers[0].resources.requests.cpu: must not",
        ),
        ("  volumes: [{name: v, hostPath: {path: /a/../b}}]", r#"spec.volumes[0].hostPath.path: "/a/../b" is not"#),
        ("  volumes: [{name: v, configMap: {name: c}}]", "spec.volumes[0].configMap: static pods may not reference"),
        ("  serviceAccount: robot", "static pods may not reference serviceaccounts"),
        ("\thostPID: true", "invalid syntax"),
    ] {
        let (pods, problems) = decode(format!("{PLAIN}{added}\n"));
        assert!(pods.is_empty() && problems[0].contains(expected), "{added}: {problems:?}");
        assert!(problems[0].starts_with("web.yaml: line "), "{problems:?}");
    }
    let (_, problems) = decode(PLAIN.replace("web", "Not_A_Name"));
    assert!(problems[0].starts_with("web.yaml: line 4: metadata.name: "), "{problems:?}");
    assert!(decode(format!("{PLAIN}    args: [{}]", "a,".repeat(10_001))).1[0].contains("too large"));
}

#[test]
fn feature_gate_lets_references_through() {
    let lenient = StaticPodSettings { allow_api_references: true, ..settings() };
    let text = format!("{PLAIN}  imagePullSecrets: [{{name: s}}]");
    assert_eq!((decode(&text).0.len(), decode_as(&lenient, file("f"), text.as_bytes()).0.len()), (0, 1));
}

fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        pointers(inner, format!("{here}/{key}"), all);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        pointers(inner, format!("{here}/{index}"), all);
    }
    all.push(here);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn any_value_anywhere_gives_a_pod_or_a_problem(place: prop::sample::Index, choice: prop::sample::Index) {
        let values = json!([null, "", "..", -1, 1e300, u64::MAX, true, [], [null], {}, {"a": null}]);
        let (mut pod, mut all) = (keelet_yaml::parse(testdata("rich.yaml").as_bytes()).unwrap(), Vec::new());
        pointers(&pod, String::new(), &mut all);
        *pod.pointer_mut(place.get::<String>(&all)).unwrap() = choice.get(values.as_array().unwrap()).clone();
        let (pods, problems) = decode(pod.to_string());
        prop_assert!(!pods.is_empty() || !problems.is_empty());
    }

    #[test]
    fn any_quantity_gives_a_pod(text in r"[0-9]{1,45}(\.[0-9]{0,45})?([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,9})?") {
        let (pods, problems) = decode(format!("{PLAIN}    resources: {{limits: {{memory: '{text}'}}}}"));
        prop_assert_eq!((pods.len(), problems), (1, vec![]));
    }
}
