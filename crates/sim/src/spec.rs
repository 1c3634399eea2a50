//! Pods from one line of text, such as `job restart=Never | init runs=1 | main cpu=500m runs=2 exit=1`.
//!
//! The first part is the pod, and each other part a container. A container whose name begins with `init`, `side` or
//! `debug` is an init container, a sidecar or an ephemeral one. Words that are not about the spec become its `args`,
//! which the model runtime reads as a [`Program`].

use std::time::Duration;

use keelet_model::{
    ApiQuantity, ContainerSpec, Pod, RestartPolicy, Role, Source, annotation, api, items,
    launch::RegistryLogin,
    meta::ObjectMeta,
    pull_access::{LoginSource, ObjectIdentity, PullSecret},
};

use crate::{GPU, MIB, seconds};

/// The exit code of a crash. It is the one that a container's `rule=ACTION` matches.
pub(crate) const CRASH: i32 = 1;
pub(crate) const RESTART_ALL: &str = "RestartAllContainers";
pub(crate) const WHOLE_POD: &str = "pod";
/// The registry gives this image only to a pod that has a `secret=`.
pub(crate) const PRIVATE_IMAGE: &str = "private";

/// What a container's process does.
#[derive(Clone, Copy, Default)]
pub(crate) struct Program {
    /// `runs=`: it ends by itself after so many seconds, with the code `exit=`.
    pub(crate) runs: Option<Duration>,
    pub(crate) exit: i32,
    /// `crashes=`: so many of its first runs fail after a second.
    pub(crate) crashes: u64,
    /// `oom=`: in so many of its first runs the kernel kills a child, which does not change the exit code.
    pub(crate) oom_kills: u64,
    /// `sick=`: so many of its first runs fail their probes and hooks.
    pub(crate) sick: u64,
    /// `lingers=`: it exits cleanly so many seconds after SIGTERM.
    pub(crate) lingers: Duration,
    /// `hook=`: the seconds that its hooks take.
    pub(crate) hook: Duration,
    /// `uses=` and `writes=`, in MiB.
    pub(crate) memory: u64,
    pub(crate) disk: u64,
}

impl Program {
    pub(crate) fn of(container: &ContainerSpec) -> Self {
        let mut program = Self::default();
        for (key, value) in items(&container.args).iter().map(|word| pair(word)) {
            match key {
                "runs" => program.runs = Some(seconds(number(value))),
                "exit" => program.exit = number(value),
                "crashes" => program.crashes = number(value),
                "oom" => program.oom_kills = number(value),
                "sick" => program.sick = number(value),
                "lingers" => program.lingers = seconds(number(value)),
                "hook" => program.hook = seconds(number(value)),
                "uses" => program.memory = number::<u64>(value) * MIB,
                "writes" => program.disk = number::<u64>(value) * MIB,
                _ => panic!("a container cannot have {key:?}"),
            }
        }
        program
    }
}

/// The restart policy that applies to a container. The referee works it out by itself, and does not trust the core's.
pub(crate) fn policy(pod: &Pod, role: Role, container: &ContainerSpec) -> RestartPolicy {
    match container.restart_policy.as_deref() {
        _ if role == Role::Ephemeral => RestartPolicy::Never,
        Some("Always") => RestartPolicy::Always,
        Some("OnFailure") => RestartPolicy::OnFailure,
        Some(_) => RestartPolicy::Never,
        None => pod.restart_policy(),
    }
}

/// The action of the container's rule, if it has one for this exit code.
pub(crate) fn action(container: &ContainerSpec, code: i32) -> Option<&str> {
    let rule = items(&container.restart_policy_rules).first()?;
    (code == CRASH).then_some(&rule.action)
}

/// Whether the container's own exit with this code calls for another run.
pub(crate) fn restarts(pod: &Pod, role: Role, container: &ContainerSpec, code: i32) -> bool {
    action(container, code).is_some()
        || match policy(pod, role, container) {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => code != 0,
            RestartPolicy::Never => false,
        }
}

fn is_steady(pod: &Pod) -> bool {
    let is_plain = |(role, each): (Role, &ContainerSpec)| {
        role == Role::Ephemeral
            || (policy(pod, role, each) == RestartPolicy::Always && each.restart_policy_rules.is_none())
    };
    pod.containers().all(is_plain)
}

/// Whether it can never have finished, and either is never replaced or says that it does not mind.
pub(crate) fn may_start_offline(pod: &Pod) -> bool {
    let asked = pod.annotation("keelet.io/offline-start");
    is_steady(pod) && asked != Some("never") && (asked.is_some() || pod.spec().tolerations.is_some())
}

/// Whether its apps and sidecars are to have its latest files, and its latest variables. `follow=` with `restart` is
/// given only to pods whose containers always restart.
pub(crate) fn follows(pod: &Pod) -> (bool, bool) {
    let reaction = pod.annotation("keelet.io/on-config-change");
    (reaction.is_some(), reaction.is_some_and(|reaction| reaction.contains("restart")))
}

/// The container's resources, with the pod's limits if it has none of its own.
pub(crate) fn size(pod: &Pod, container: &ContainerSpec) -> api::ResourceRequirements {
    let own = container.resources.clone().unwrap_or_default();
    api::ResourceRequirements { limits: own.limits.or_else(|| pod.spec().resources.as_ref()?.limits.clone()), ..own }
}

pub(crate) fn pull_secret(pod: &Pod) -> Option<&str> {
    items(&pod.spec().image_pull_secrets).first().map(|secret| secret.name.as_str())
}

/// Each Secret holds a login of its own.
pub(crate) fn login(name: &str) -> RegistryLogin {
    let secret = ObjectIdentity { name: name.into(), ..Default::default() };
    let source = LoginSource::Secret(PullSecret { secret, credential_hash: name.into() });
    RegistryLogin { source, ..Default::default() }
}

fn pair(word: &str) -> (&str, &str) {
    word.split_once('=').unwrap_or((word, ""))
}

fn number<T: std::str::FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| panic!("{text:?} is not a number"))
}

/// It has no UID yet.
pub(crate) fn parse(text: &str, source: Source) -> api::Pod {
    let mut parts = text.split('|');
    let mut words = parts.next().unwrap_or_default().split_whitespace();
    let mut metadata = ObjectMeta {
        name: words.next().map(Into::into),
        namespace: Some("default".into()),
        annotations: Some([(annotation::SOURCE.into(), source.as_str().into())].into()),
        ..Default::default()
    };
    let mut spec = api::PodSpec::default();
    for (key, value) in words.map(pair) {
        let mut opt_in = |name: &str, value: &str| {
            metadata.annotations.get_or_insert_default().insert(format!("keelet.io/{name}"), value.into());
        };
        match key {
            "backoff" => opt_in("crash-back-off-max", &format!("{value}s")),
            "follow" => {
                opt_in("on-config-change", value);
                opt_in("config-change-window", "3s");
            }
            "offline" => opt_in("offline-start", value),
            "tolerate" => {
                let anything = api::Toleration { operator: Some("Exists".into()), ..Default::default() };
                spec.tolerations = Some(vec![anything]);
            }
            "restart" => spec.restart_policy = Some(value.into()),
            "grace" => spec.termination_grace_period_seconds = Some(number(value)),
            "priority" => spec.priority = Some(number(value)),
            "critical" => spec.priority = Some(2_000_000_000),
            "deadline" => spec.active_deadline_seconds = Some(number(value)),
            "secret" => spec.image_pull_secrets = Some(vec![api::LocalObjectReference { name: value.into() }]),
            "hostnet" => spec.host_network = Some(true),
            "userns" => spec.host_users = Some(false),
            "class" => spec.runtime_class_name = Some(value.into()),
            "cpu" | "limit" => amend(&mut spec, &format!("{WHOLE_POD} {key}={value}")),
            "finalizer" => metadata.finalizers = Some(vec!["example.com/keep".into()]),
            "version" => metadata.labels = Some([(key.into(), value.into())].into()),
            "claim" => {
                spec.resource_claims = Some(vec![api::PodResourceClaim { name: key.into(), ..Default::default() }])
            }
            "volume" => {
                let name = if value.is_empty() { "data" } else { value };
                let config_map = Some(api::ConfigMapVolumeSource { name: name.into(), ..Default::default() });
                let volume = api::Volume { name: name.into(), config_map, ..Default::default() };
                spec.volumes.get_or_insert_default().push(volume);
            }
            _ => panic!("a pod cannot have {key:?}"),
        }
    }
    for part in parts {
        amend(&mut spec, part);
    }
    api::Pod { metadata, spec: Some(spec), status: None }
}

/// Changes the container that the text names, or adds it. [`WHOLE_POD`] names the pod's own resources.
pub(crate) fn amend(spec: &mut api::PodSpec, text: &str) {
    let mut words = text.split_whitespace();
    let name = words.next().expect("a container has a name");
    if name == WHOLE_POD {
        let mut whole = api::Container { resources: spec.resources.take(), ..Default::default() };
        words.for_each(|word| set(&mut whole, word));
        spec.resources = whole.resources;
        return;
    }
    let image = Some("app".to_owned());
    if name.starts_with("debug") {
        let args = Some(words.map(Into::into).collect());
        let container = api::EphemeralContainer { name: name.into(), image, args, ..Default::default() };
        return spec.ephemeral_containers.get_or_insert_default().push(container);
    }
    let restart_policy = name.starts_with("side").then(|| "Always".to_owned());
    let is_init = name.starts_with("init") || restart_policy.is_some();
    let mount = |volume: &api::Volume| api::VolumeMount {
        name: volume.name.clone(),
        mount_path: format!("/{}", volume.name),
        ..Default::default()
    };
    let volume_mounts = spec.volumes.as_ref().map(|volumes| volumes.iter().map(mount).collect());
    let list = if is_init { spec.init_containers.get_or_insert_default() } else { &mut spec.containers };
    if list.iter().all(|each| each.name != name) {
        list.reserve_exact(1);
        list.push(api::Container { name: name.into(), image, restart_policy, volume_mounts, ..Default::default() });
    }
    let container = list.iter_mut().find(|each| each.name == name).expect("it was just added");
    for word in words {
        set(container, word);
    }
}

fn set(container: &mut api::Container, word: &str) {
    let exec = || Some(api::ExecAction::default());
    let probe = || Some(api::Probe { exec: exec(), period_seconds: Some(3), ..Default::default() });
    let hook = || Some(api::LifecycleHandler { exec: exec(), ..Default::default() });
    let mut size = |resource: &str, amount: &str, limited: bool| {
        let api::ResourceRequirements { requests, limits, .. } = container.resources.get_or_insert_default();
        for list in [Some(requests), limited.then_some(limits)].into_iter().flatten() {
            list.get_or_insert_default().insert(resource.into(), ApiQuantity(amount.into()));
        }
    };
    match pair(word) {
        (resource @ ("cpu" | "memory"), amount) => size(resource, amount, false),
        ("limit", amount) => size("memory", amount, true),
        ("gpu", count) => size(GPU, count, true),
        ("storage", amount) => size("ephemeral-storage", amount, true),
        ("exclusive", cpus) => {
            size("cpu", cpus, true);
            size("memory", "64Mi", true);
        }
        ("image", image) => container.image = Some(image.into()),
        ("restart", policy) => container.restart_policy = Some(policy.into()),
        ("rule", action) => {
            let codes = api::ContainerRestartRuleOnExitCodes { operator: "In".into(), values: Some(vec![CRASH]) };
            let rule = api::ContainerRestartRule { action: action.into(), exit_codes: Some(codes) };
            container.restart_policy_rules = Some(vec![rule]);
        }
        ("port", port) => {
            let port = api::ContainerPort { host_port: Some(number(port)), ..Default::default() };
            container.ports = Some(vec![port]);
        }
        ("pull", policy) => container.image_pull_policy = Some(policy.into()),
        ("startup", _) => container.startup_probe = probe(),
        ("liveness", _) => container.liveness_probe = probe(),
        ("readiness", _) => container.readiness_probe = probe(),
        ("poststart", _) => container.lifecycle.get_or_insert_default().post_start = hook(),
        ("prestop", _) => container.lifecycle.get_or_insert_default().pre_stop = hook(),
        ("resize", policy) => {
            let policy = api::ContainerResizePolicy { resource_name: "cpu".into(), restart_policy: policy.into() };
            container.resize_policy = Some(vec![policy]);
        }
        _ => container.args.get_or_insert_default().push(word.into()),
    }
}
