use keelet_model::{
    ContainerId, items,
    launch::{ContainerLaunch, IdRange, Placement, Volume},
    resources::MemoryQos,
};
use serde_json::{Value, json};

use super::*;
use crate::{
    RuntimeSettings, Swap,
    cri::{self, NamespaceMode},
    testing::{launch, pod},
};

const GIB: u64 = 1 << 30;

/// What goes into a container's config besides the pod.
struct Node {
    settings: RuntimeSettings,
    support: Support,
    launch: ContainerLaunch,
}

impl Node {
    fn new() -> Self {
        let settings = RuntimeSettings {
            machine_memory_bytes: 4 * GIB,
            cluster_domain: "c.local".into(),
            ..RuntimeSettings::default()
        };
        Self { settings, support: Support::default(), launch: launch() }
    }

    fn facts(&self) -> Facts<'_> {
        Facts { context: &self.launch.context, support: self.support, resolv_conf: String::new() }
    }

    /// `main` holds the fields of the container of that name.
    fn config(&self, mut spec: Value, mut main: Value) -> Result<cri::ContainerConfig, String> {
        main["name"] = json!("main");
        spec["containers"] = json!([main]);
        let pod = pod(spec);
        let main = &pod.spec().containers[0];
        let sub_paths = items(&main.volume_mounts).iter().map(|mount| mount.sub_path.clone()).collect();
        let prepared = Prepared { sub_paths, ..Prepared::default() };
        container(&self.settings, &pod, main, &self.launch, &self.facts(), prepared).map_err(|failure| failure.message)
    }

    fn security(&self, shared: Value, own: Value) -> Result<cri::LinuxContainerSecurityContext, String> {
        let config = self.config(json!({"securityContext": shared}), json!({"securityContext": own}))?;
        Ok(config.linux.unwrap().security_context.unwrap())
    }

    fn resources(&self, spec: Value, own: Value) -> cri::LinuxContainerResources {
        self.config(spec, json!({"resources": own})).unwrap().linux.unwrap().resources.unwrap()
    }

    fn sandbox(&self, spec: Value) -> Result<cri::PodSandboxConfig, Failure> {
        Ok(sandbox(&self.settings, &pod(spec), &self.facts(), 0, "/kubepods")?.0)
    }
}

#[test]
fn a_dual_stack_pod_is_named_at_both_addresses() {
    let node = Node::new();
    let mut spec =
        json!({"hostname": "db", "subdomain": "peers", "hostAliases": [{"ip": "::7", "hostnames": ["a", "b"]}]});
    let names = "db.peers.ns.svc.c.local\tdb";
    let ending = format!("10.0.0.5\t{names}\nfd00::5\t{names}\n\n# Entries added by HostAliases.\n::7\ta\tb\n");
    assert!(hosts(&node.settings, &pod(spec.clone()), &node.launch.pod_ips).ends_with(&ending));
    assert_eq!(node.sandbox(spec.clone()).unwrap().hostname, "db");
    spec["setHostnameAsFQDN"] = json!(true);
    assert_eq!(node.sandbox(spec.clone()).unwrap().hostname, "db.peers.ns.svc.c.local");
    spec["hostname"] = json!("x".repeat(50));
    assert!(node.sandbox(spec).unwrap_err().message.contains("is too long"));
    assert_eq!(node.sandbox(json!({"hostname": "db", "hostnameOverride": "x.y"})).unwrap().hostname, "x.y");
}

#[test]
fn the_sandbox_has_ports_sysctls_and_overhead_apart() {
    let port = |ip| json!({"containerPort": 53, "hostPort": 5353, "protocol": "UDP", "hostIP": ip});
    let config = Node::new().sandbox(json!({
        "overhead": {"memory": "1Gi"},
        "securityContext": {"sysctls": [{"name": "net/ipv4/conf/eth0.1/rp_filter", "value": "1"}]},
        "containers": [{"name": "main", "ports": [port("::"), port("0.0.0.0"), port("::")],
                        "resources": {"limits": {"memory": "2Gi"}}}]}));
    let config = config.unwrap();
    let ports: Vec<_> = config.port_mappings.iter().map(|port| (port.host_ip.as_str(), port.protocol())).collect();
    assert_eq!(ports, [("::", cri::Protocol::Udp), ("0.0.0.0", cri::Protocol::Udp)]);
    let linux = config.linux.unwrap();
    assert!(linux.sysctls.contains_key("net.ipv4.conf.eth0/1.rp_filter"));
    assert_eq!([linux.overhead, linux.resources].map(|it| it.unwrap().memory_limit_in_bytes >> 30), [1, 2]);
}

#[test]
fn memory_qos_protects_requests_and_throttles_short_of_the_limit() {
    let mut node = Node::new();
    node.settings.cgroup_v2 = true;
    node.settings.allocatable = [("memory".into(), keelet_model::Quantity::from_bytes(3000))].into();
    node.settings.memory_qos = Some(MemoryQos { throttling_factor: Some(0.5), is_tiered: true });
    let files = |node: &Node, own| {
        let unified = node.resources(json!({}), own).unified;
        ["min", "low", "high"].map(|name| unified.get(&format!("memory.{name}")).cloned().unwrap_or_default())
    };
    let (small, large) = (json!({"cpu": "1", "memory": "1000"}), json!({"memory": "2000"}));
    assert_eq!(files(&node, json!({"requests": small, "limits": small})), ["1000", "0", "max"]);
    assert_eq!(files(&node, json!({"requests": small, "limits": large})), ["0", "1000", "1500"]);
    assert_eq!(files(&node, json!({"requests": small})), ["0", "1000", "2000"]);
    node.settings.memory_qos = Some(MemoryQos { throttling_factor: None, is_tiered: false });
    assert_eq!(files(&node, json!({"requests": small, "limits": large})), [""; 3]);
}

#[test]
fn apparmor_is_enforced_or_refused() {
    let mut node = Node::new();
    let shared = json!({"appArmorProfile": {"type": "Localhost", "localhostProfile": "strict"}});
    let unconfined = json!({"appArmorProfile": {"type": "Unconfined"}});
    assert!(node.security(shared.clone(), json!({})).unwrap_err().contains("AppArmor is not enabled"));
    assert_eq!(node.security(shared.clone(), unconfined).unwrap().apparmor_profile, "unconfined");
    node.settings.apparmor_enabled = true;
    let context = node.security(shared, json!({})).unwrap();
    assert_eq!((&*context.apparmor_profile, &*context.apparmor.unwrap().localhost_ref), ("localhost/strict", "strict"));
}

#[test]
fn the_containers_context_wins_over_the_pods() {
    let mut node = Node::new();
    node.launch.target = Some(ContainerId::new("t"));
    let shared = json!({"runAsUser": 1, "runAsGroup": 2, "fsGroup": 3, "seLinuxOptions": {"level": "s0:c1"},
                        "seccompProfile": {"type": "Localhost", "localhostProfile": "a/b.json"}});
    let context = node.security(shared.clone(), json!({})).unwrap();
    assert_eq!(context.selinux_options.unwrap().level, "s0:c1");
    assert_eq!(context.seccomp.unwrap().localhost_ref, "/var/lib/kubelet/seccomp/a/b.json");
    assert!(context.masked_paths.contains(&"/proc/kcore".into()));
    let own = json!({"runAsUser": 9, "seLinuxOptions": {"type": "spc_t"}, "procMount": "Unmasked"});
    let context = node.security(shared, own).unwrap();
    assert_eq!([context.run_as_user, context.run_as_group].map(|id| id.unwrap().value), [9, 2]);
    assert_eq!(context.selinux_options, Some(cri::SeLinuxOption { r#type: "spc_t".into(), ..Default::default() }));
    assert_eq!((context.supplemental_groups, context.masked_paths), (vec![3], vec![]));
    assert_eq!(context.namespace_options.unwrap().pid(), NamespaceMode::Target);
}

#[test]
fn an_ephemeral_container_joins_its_target_only_if_that_has_a_pid_namespace_of_its_own() {
    let mut node = Node::new();
    node.launch.target = Some(ContainerId::new("t"));
    for (spec, mode, target) in [
        (json!({}), NamespaceMode::Target, "t"),
        (json!({"hostPID": true}), NamespaceMode::Node, ""),
        (json!({"shareProcessNamespace": true}), NamespaceMode::Pod, ""),
    ] {
        let context = node.config(spec, json!({})).unwrap().linux.unwrap().security_context.unwrap();
        let options = context.namespace_options.unwrap();
        assert_eq!((options.pid(), options.target_id.as_str()), (mode, target));
    }
}

#[test]
fn a_sidecars_host_port_stays_closed() {
    let sidecar = json!({"name": "proxy", "restartPolicy": "Always", "ports": [{"containerPort": 1, "hostPort": 1}]});
    assert_eq!(Node::new().sandbox(json!({"initContainers": [sidecar]})).unwrap().port_mappings, []);
}

#[test]
fn non_root_must_be_provable() {
    let mut node = Node::new();
    for (uid, name, user, allowed) in [
        (None, "", None, false),
        (None, "nobody", None, false),
        (Some(1 << 32), "", None, false),
        (Some(5), "", Some(0), false),
        (Some(5), "", None, true),
        (Some(0), "", Some(5), true),
    ] {
        node.launch.image.uid = uid;
        node.launch.image.username = name.into();
        assert_eq!(node.security(json!({"runAsNonRoot": true}), json!({"runAsUser": user})).is_ok(), allowed);
    }
}

#[test]
fn mounts_carry_images_labels_and_id_mappings() {
    let mut node = Node::new();
    let range = IdRange { host_id: 65_536, length: 65_536 };
    node.launch.context.id_range = Some(range);
    node.settings.selinux_enabled = true;
    node.launch
        .volumes
        .insert("data".into(), Volume::Path { path: "/d".into(), read_only: false, relabel: true, group: None });
    node.launch.volumes.insert("model".into(), Volume::Image { id: "sha256:2".into() });
    let main = json!({"volumeMounts": [
        {"name": "data", "mountPath": "/data", "readOnly": true, "recursiveReadOnly": "Enabled"},
        {"name": "model", "mountPath": "/model", "subPath": "v1"}]});
    assert!(node.config(json!({}), main.clone()).unwrap_err().contains("recursive read-only"));
    node.support.recursive_read_only = true;
    let config = node.config(json!({}), main).unwrap();
    let (data, model) = (&config.mounts[0], &config.mounts[1]);
    assert!(data.selinux_relabel && data.recursive_read_only && data.gid_mappings == crate::userns::mappings(range));
    assert_eq!(
        (&*model.image.as_ref().unwrap().image, &*model.image_sub_path, model.readonly),
        ("sha256:2", "v1", true)
    );
    let users = config.linux.unwrap().security_context.unwrap().namespace_options.unwrap().userns_options.unwrap();
    assert_eq!((users.mode(), users.uids), (NamespaceMode::Pod, crate::userns::mappings(range)));
}

#[test]
fn what_the_runtime_would_ignore_is_refused() {
    for spec in [json!({"hostUsers": false}), json!({"securityContext": {"supplementalGroupsPolicy": "Strict"}})] {
        let (pod, able) = (pod(spec), Support { user_namespaces: true, strict_groups: true, ..Support::default() });
        assert!(Support::default().check(&pod, "").is_err() && able.check(&pod, "").is_ok());
    }
}

#[test]
fn a_burstable_container_gets_its_share_of_everything() {
    let mut node = Node::new();
    node.settings.cgroup_v2 = true;
    node.settings.swap = Swap::Limited { machine_bytes: 4096 };
    node.settings.hugepage_sizes = vec![2 << 20, GIB];
    let own = json!({"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": "500m", "hugepages-2Mi": "4Mi"}});
    let made = node.resources(json!({}), own.clone());
    assert_eq!((made.cpu_shares, made.cpu_quota, made.oom_score_adj), (256, 50_000, 750));
    assert_eq!((&*made.unified["memory.swap.max"], &*made.unified["memory.oom.group"]), ("1024", "1"));
    let pages: Vec<_> = made.hugepage_limits.iter().map(|it| (it.page_size.as_str(), it.limit)).collect();
    assert_eq!(pages, [("2MB", 4 << 20), ("1GB", 0)]);

    let made = node.resources(json!({"resources": {"requests": {"memory": "2Gi"}, "limits": {"memory": "3Gi"}}}), own);
    assert_eq!((made.memory_limit_in_bytes >> 30, made.oom_score_adj), (3, 500));
    node.launch.grants.placement = Placement { cpus: "1".into(), exclusive: true, ..Placement::default() };
    let whole = json!({"cpu": "1", "memory": "1Gi"});
    let made = node.resources(json!({}), json!({"requests": whole, "limits": whole}));
    assert_eq!((made.cpu_quota, made.oom_score_adj, &*made.unified["memory.swap.max"]), (-1, -997, "0"));
}
