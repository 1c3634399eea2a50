//! Which volumes are mounted with their pod's SELinux label, so that the runtime need not relabel every file.

use std::collections::BTreeSet;

use crate::{Failure, Pod, api, items};

/// What a node with SELinux does about `-o context=`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContextMounts {
    /// The policy's label for containers' files, such as `system_u:object_r:container_file_t:s0`.
    pub file_label: String,
    /// The gate `SELinuxMountReadWriteOncePod`.
    pub for_read_write_once_pod: bool,
    /// The gate `SELinuxMount`.
    pub for_every_access_mode: bool,
}

impl ContextMounts {
    /// The label to mount the pod's persistent volume of this name with. `None` if it is to be relabelled instead.
    pub fn label(&self, pod: &Pod, volume: &str, access_modes: &[String]) -> Result<Option<String>, Failure> {
        let of_pod = pod.spec().security_context.as_ref();
        let is_wanted = match of_pod.and_then(|context| context.se_linux_change_policy.as_deref()) {
            Some("Recursive") => false,
            Some(_) => true,
            None => {
                self.for_read_write_once_pod && (self.for_every_access_mode || access_modes == ["ReadWriteOncePod"])
            }
        };
        if !is_wanted {
            return Ok(None);
        }
        let mut labels = BTreeSet::new();
        for (_, container) in pod.containers() {
            if items(&container.volume_mounts).iter().any(|mount| mount.name == volume) {
                let own = container.security_context.as_ref().and_then(|context| context.se_linux_options.as_ref());
                labels.insert(self.for_options(own.or(of_pod.and_then(|context| context.se_linux_options.as_ref())))?);
            }
        }
        if labels.len() > 1 {
            let labels: Vec<_> = labels.iter().map(|label| label.as_deref().unwrap_or_default()).collect();
            return Err(Failure::failed(format_args!("multiple SELinux labels found: {labels:?}")));
        }
        Ok(labels.pop_first().flatten())
    }

    /// Without a level the runtime picks one, so the label is not known before the container exists.
    fn for_options(&self, options: Option<&api::SELinuxOptions>) -> Result<Option<String>, Failure> {
        let given = |part: &Option<String>| part.clone().filter(|part| !part.is_empty());
        let Some((options, level)) = options.and_then(|options| Some((options, given(&options.level)?))) else {
            return Ok(None);
        };
        let mut defaults = self.file_label.splitn(4, ':');
        let [user, role, kind] = std::array::from_fn(|_| defaults.next().unwrap_or_default());
        let label = format!("{}:{role}:{kind}:{level}", given(&options.user).as_deref().unwrap_or(user));
        // It becomes part of a list of mount options.
        if !label.chars().all(|each| each.is_ascii_alphanumeric() || "_:,.-".contains(each)) {
            return Err(Failure::failed(format_args!("seLinuxOptions: {label:?} is not an SELinux label")));
        }
        Ok(Some(label))
    }
}

/// The quotes keep the commas of a level from ending the option.
pub fn mount_option(label: &str) -> String {
    format!("context=\"{label}\"")
}

/// The label for a pod that `wanted` one, of a volume that other pods have mounted with `held`. A mount that has no
/// label can still be relabelled.
pub fn shared_label(volume: &str, held: Option<String>, wanted: Option<&str>) -> Result<Option<String>, Failure> {
    match held {
        Some(held) if Some(&*held) != wanted => Err(Failure::failed(format_args!(
            "conflicting SELinux labels of volume {volume}: {held:?} and {:?}",
            wanted.unwrap_or_default()
        ))),
        held => Ok(held),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::tests::try_pod;

    const LABEL: &str = "system_u:object_r:container_file_t:s0:c1,c2";

    fn label(
        for_every_access_mode: bool,
        mode: &str,
        of_pod: Value,
        of_second: Value,
    ) -> Result<Option<String>, Failure> {
        let file_label = "system_u:object_r:container_file_t:s0".into();
        let node = ContextMounts { file_label, for_read_write_once_pod: true, for_every_access_mode };
        let mounts = json!([{"name": "data", "mountPath": "/data"}]);
        let containers = json!([
            {"name": "first", "volumeMounts": mounts},
            {"name": "second", "volumeMounts": mounts, "securityContext": of_second},
            {"name": "other", "securityContext": {"seLinuxOptions": {"level": "s0:c9"}}},
        ]);
        node.label(
            &try_pod(json!({"securityContext": of_pod, "containers": containers})).unwrap(),
            "data",
            &[mode.into()],
        )
    }

    fn level(level: &str) -> Value {
        json!({"seLinuxOptions": {"level": level, "type": "container_t"}})
    }

    #[test]
    fn the_gates_the_access_mode_and_the_pods_policy_decide() {
        for (every_mode, mode, policy, is_mounted) in [
            (false, "ReadWriteOncePod", None, true),
            (false, "ReadWriteOnce", None, false),
            (false, "ReadWriteOnce", Some("MountOption"), true),
            (true, "ReadWriteMany", None, true),
            (true, "ReadWriteOncePod", Some("Recursive"), false),
        ] {
            let mut of_pod = level("s0:c1,c2");
            of_pod["seLinuxChangePolicy"] = json!(policy);
            let found = label(every_mode, mode, of_pod, Value::Null).unwrap();
            assert_eq!(found.as_deref(), is_mounted.then_some(LABEL), "{every_mode} {mode} {policy:?}");
        }
        assert_eq!(label(true, "ReadWriteOnce", json!({"seLinuxOptions": {"type": "spc_t"}}), Value::Null), Ok(None));
    }

    #[test]
    fn labels_must_agree_and_stay_one_option() {
        let refusal = |of_pod, of_second| label(true, "ReadWriteOnce", of_pod, of_second).unwrap_err().message;
        assert!(refusal(level("s0:c1"), level("s0:c2")).starts_with("multiple SELinux labels found"));
        assert!(refusal(level("s0\",suid,\""), Value::Null).ends_with("is not an SELinux label"));
        assert_eq!(shared_label("v", None, Some(LABEL)), Ok(None));
        assert_eq!(shared_label("v", Some(LABEL.into()), Some(LABEL)), Ok(Some(LABEL.into())));
        assert!(shared_label("v", Some(LABEL.into()), None).is_err());
    }
}
