//! Namespaces, users and confinement.

use std::{fs, sync::LazyLock};

use keelet_model::{ContainerSpec, Failure, Pod, api, items, launch::ContainerLaunch, observation::Image};

use super::{Facts, path_text, text};
use crate::{
    RuntimeSettings,
    cri::{self, NamespaceMode, SecurityProfile, security_profile::ProfileType},
    userns,
};

const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];
const MASKED_PATHS: [&str; 12] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
/// These are masked too: they tell a container what its neighbours compute.
static THERMAL_PATHS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let cpus = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    cpus.map(|cpu| cpu.path().join("thermal_throttle")).filter(|path| path.exists()).map(|it| path_text(&it)).collect()
});

pub(super) fn for_sandbox(pod: &Pod, facts: &Facts) -> cri::LinuxSandboxSecurityContext {
    let context = pod.spec().security_context.as_ref();
    let privileged = |container: &ContainerSpec| container.security_context.as_ref()?.privileged;
    let run_as_user = context.and_then(|context| context.run_as_user);
    cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(pod, facts)),
        selinux_options: context.and_then(|context| context.se_linux_options.as_ref()).map(selinux),
        run_as_user: run_as_user.map(id),
        // Runtimes refuse a group without a user.
        run_as_group: run_as_user.and(context.and_then(|context| context.run_as_group)).map(id),
        supplemental_groups: groups(pod, facts),
        supplemental_groups_policy: groups_policy(pod).into(),
        privileged: pod.containers().any(|(_, container)| privileged(container) == Some(true)),
        seccomp: Some(profile(ProfileType::RuntimeDefault, "")),
    }
}

pub(super) fn for_container(
    settings: &RuntimeSettings,
    pod: &Pod,
    container: &ContainerSpec,
    launch: &ContainerLaunch,
    facts: &Facts,
) -> Result<cri::LinuxContainerSecurityContext, Failure> {
    let own = container.security_context.as_deref().cloned().unwrap_or_default();
    let shared = pod.spec().security_context.as_deref().cloned().unwrap_or_default();
    let user = own.run_as_user.or(shared.run_as_user);
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true)
        && let Some(problem) = may_be_root(user, &launch.image)
    {
        let (name, namespace, uid, container) = (pod.name(), pod.namespace(), pod.uid(), &container.name);
        return Err(Failure::failed(format_args!(
            "{problem} (pod: \"{name}_{namespace}({uid})\", container: {container})"
        )));
    }
    let uid = user.or(launch.image.uid).or(launch.image.username.is_empty().then_some(0));

    let mut namespace_options = namespaces(pod, facts);
    // Under `hostPID` or a shared namespace, the target has no namespace of its own to join.
    if let Some(target) = &launch.target
        && namespace_options.pid() == NamespaceMode::Container
    {
        namespace_options.set_pid(NamespaceMode::Target);
        namespace_options.target_id = target.to_string();
    }
    let annotated = pod.annotation(&format!("{APPARMOR_ANNOTATION}{}", container.name)).filter(|it| !it.is_empty());
    let apparmor = own.app_armor_profile.or(annotated.map(annotated_apparmor)).or(shared.app_armor_profile);
    let apparmor = apparmor.map(|wanted| self::apparmor(settings, &wanted)).transpose()?;
    let masked = text(&own.proc_mount) != "Unmasked";
    let masked_paths = MASKED_PATHS.map(String::from).into_iter().chain(THERMAL_PATHS.iter().cloned());
    Ok(cri::LinuxContainerSecurityContext {
        capabilities: own.capabilities.map(|capabilities| cri::Capability {
            add_capabilities: capabilities.add.unwrap_or_default(),
            drop_capabilities: capabilities.drop.unwrap_or_default(),
        }),
        privileged: own.privileged == Some(true),
        namespace_options: Some(namespace_options),
        selinux_options: own.se_linux_options.or(shared.se_linux_options).as_ref().map(selinux),
        run_as_user: uid.map(id),
        run_as_username: if uid.is_none() { launch.image.username.clone() } else { String::new() },
        run_as_group: own.run_as_group.or(shared.run_as_group).map(id),
        readonly_rootfs: own.read_only_root_filesystem == Some(true),
        supplemental_groups: groups(pod, facts),
        supplemental_groups_policy: groups_policy(pod).into(),
        no_new_privs: own.allow_privilege_escalation == Some(false),
        masked_paths: if masked { masked_paths.collect() } else { Vec::new() },
        readonly_paths: if masked { READ_ONLY_PATHS.map(String::from).into() } else { Vec::new() },
        seccomp: Some(seccomp(settings, own.seccomp_profile.or(shared.seccomp_profile))?),
        apparmor_profile: apparmor.as_ref().map(legacy_name).unwrap_or_default(),
        apparmor,
    })
}

pub(super) fn wants_strict_groups(pod: &Pod) -> bool {
    pod.spec().security_context.as_ref().is_some_and(|context| text(&context.supplemental_groups_policy) == "Strict")
}

fn groups_policy(pod: &Pod) -> cri::SupplementalGroupsPolicy {
    if wants_strict_groups(pod) { cri::SupplementalGroupsPolicy::Strict } else { cri::SupplementalGroupsPolicy::Merge }
}

fn groups(pod: &Pod, facts: &Facts) -> Vec<i64> {
    let context = pod.spec().security_context.iter();
    let own = context.flat_map(|context| context.fs_group.iter().chain(items(&context.supplemental_groups)));
    own.chain(&facts.context.volume_groups).copied().collect()
}

fn namespaces(pod: &Pod, facts: &Facts) -> cri::NamespaceOption {
    let spec = pod.spec();
    let node_or =
        |on_node: Option<bool>, mode| i32::from(if on_node == Some(true) { NamespaceMode::Node } else { mode });
    let pid = if spec.share_process_namespace == Some(true) { NamespaceMode::Pod } else { NamespaceMode::Container };
    let mappings = facts.context.id_range.map(userns::mappings).unwrap_or_default();
    cri::NamespaceOption {
        network: node_or(spec.host_network, NamespaceMode::Pod),
        pid: node_or(spec.host_pid, pid),
        ipc: node_or(spec.host_ipc, NamespaceMode::Pod),
        target_id: String::new(),
        userns_options: Some(cri::UserNamespace {
            mode: node_or(Some(mappings.is_empty()), NamespaceMode::Pod),
            uids: mappings.clone(),
            gids: mappings,
        }),
    }
}

fn may_be_root(user: Option<i64>, image: &Image) -> Option<String> {
    // Runtimes keep 32 bits of an id, so a larger one could wrap around to root.
    let unprivileged = |uid: i64| (1..=i32::MAX.into()).contains(&uid);
    match (user, image.uid, image.username.as_str()) {
        (Some(uid), ..) | (None, Some(uid), _) if unprivileged(uid) => None,
        (Some(_), ..) => Some("container's runAsUser breaks non-root policy".into()),
        (None, Some(_), _) | (None, None, "") => Some("container has runAsNonRoot and image will run as root".into()),
        (None, None, name) => Some(format!(
            "container has runAsNonRoot and image has non-numeric user ({name}), cannot verify user is non-root"
        )),
    }
}

fn seccomp(settings: &RuntimeSettings, wanted: Option<api::SeccompProfile>) -> Result<SecurityProfile, Failure> {
    let Some(wanted) = wanted else {
        return Ok(profile(
            if settings.seccomp_default { ProfileType::RuntimeDefault } else { ProfileType::Unconfined },
            "",
        ));
    };
    let mut made = named_profile("seccompProfile", &wanted.type_, text(&wanted.localhost_profile))?;
    if made.profile_type() == ProfileType::Localhost {
        made.localhost_ref = format!("{}/{}", settings.root_dir.seccomp_profiles().display(), made.localhost_ref);
    }
    Ok(made)
}

fn apparmor(settings: &RuntimeSettings, wanted: &api::AppArmorProfile) -> Result<SecurityProfile, Failure> {
    let made = named_profile("appArmorProfile", &wanted.type_, text(&wanted.localhost_profile))?;
    if made.profile_type() != ProfileType::Unconfined && !settings.apparmor_enabled {
        return Err(Failure::failed("Cannot enforce AppArmor: AppArmor is not enabled on the host"));
    }
    Ok(made)
}

fn annotated_apparmor(value: &str) -> api::AppArmorProfile {
    let localhost_profile = value.strip_prefix("localhost/").map(String::from);
    let kind = match value {
        "runtime/default" => "RuntimeDefault",
        "unconfined" => "Unconfined",
        _ if localhost_profile.is_some() => "Localhost",
        unknown => unknown,
    };
    api::AppArmorProfile { type_: kind.to_owned(), localhost_profile }
}

/// Older runtimes read only this form.
fn legacy_name(profile: &SecurityProfile) -> String {
    match profile.profile_type() {
        ProfileType::RuntimeDefault => "runtime/default".into(),
        ProfileType::Unconfined => "unconfined".into(),
        ProfileType::Localhost => format!("localhost/{}", profile.localhost_ref),
    }
}

fn named_profile(field: &str, kind: &str, name: &str) -> Result<SecurityProfile, Failure> {
    match ProfileType::from_str_name(kind) {
        Some(ProfileType::Localhost) if name.is_empty() || name.split('/').any(|part| part == "..") => {
            Err(Failure::failed(format_args!("{field}.localhostProfile must be set, and must not contain '..'")))
        }
        Some(ProfileType::Localhost) => Ok(profile(ProfileType::Localhost, name)),
        Some(kind) => Ok(profile(kind, "")),
        None => Err(Failure::failed(format_args!("{field}.type {kind:?} is unknown"))),
    }
}

fn profile(kind: ProfileType, name: &str) -> SecurityProfile {
    SecurityProfile { profile_type: kind.into(), localhost_ref: name.to_owned() }
}

fn selinux(options: &api::SELinuxOptions) -> cri::SeLinuxOption {
    let [user, role, r#type, level] =
        [&options.user, &options.role, &options.type_, &options.level].map(|part| text(part).to_owned());
    cri::SeLinuxOption { user, role, r#type, level }
}

fn id(value: i64) -> cri::Int64Value {
    cri::Int64Value { value }
}
