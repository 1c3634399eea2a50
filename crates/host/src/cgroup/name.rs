//! How each driver spells a cgroup's name.

use keelet_model::{Failure, PodUid};

use super::CgroupDriver;

const SLICE: &str = ".slice";

/// The steps from the root, such as `kubepods`, `burstable`, `pod<uid>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Name(Vec<String>);

impl Name {
    /// Under systemd, `/a/b` and `/a.slice/a-b.slice` are the same.
    pub(super) fn parse(text: &str, driver: CgroupDriver) -> Result<Self, Failure> {
        let steps: Vec<String> = match last(text).strip_suffix(SLICE) {
            Some(slice) if driver == CgroupDriver::Systemd => slice.split_terminator('-').map(unescape).collect(),
            _ => text.split('/').map(str::to_owned).collect(),
        };
        if steps.iter().any(|step| step == "." || step == ".." || step.contains(char::is_control)) {
            return Err(Failure::failed(format!("{text:?} is not the path of a cgroup")));
        }
        Ok(Self(steps.into_iter().filter(|step| !step.is_empty()).collect()))
    }

    pub(super) fn child(&self, step: &str) -> Self {
        Self(self.0.iter().cloned().chain([step.to_owned()]).collect())
    }

    pub(super) fn path(&self, driver: CgroupDriver) -> String {
        match driver {
            CgroupDriver::Systemd if !self.0.is_empty() => {
                (1..=self.0.len()).map(|depth| format!("/{}{SLICE}", self.stem(depth))).collect()
            }
            _ => format!("/{}", self.0.join("/")),
        }
    }

    /// The name of its directory.
    pub(super) fn last_step(&self, driver: CgroupDriver) -> String {
        match driver {
            CgroupDriver::Systemd => self.stem(self.0.len()) + SLICE,
            CgroupDriver::Cgroupfs => self.0.last().cloned().unwrap_or_default(),
        }
    }

    /// Matches the slices of the pods directly in this cgroup.
    pub(super) fn pod_slice_pattern(&self) -> String {
        format!("{}-pod*{SLICE}", self.stem(self.0.len()))
    }

    /// The pod that a child of this cgroup belongs to.
    pub(super) fn pod_uid(&self, child: &str, driver: CgroupDriver) -> Option<PodUid> {
        match driver {
            CgroupDriver::Cgroupfs => PodUid::new(child.strip_prefix("pod")?).ok(),
            CgroupDriver::Systemd => {
                let uid = child.strip_prefix(&self.stem(self.0.len()))?.strip_prefix("-pod")?.strip_suffix(SLICE)?;
                // A dash would make it a slice within the pod's.
                if uid.contains('-') { None } else { PodUid::new(&unescape(uid)).ok() }
            }
        }
    }

    fn stem(&self, depth: usize) -> String {
        self.0.iter().take(depth).map(|step| escape(step)).collect::<Vec<_>>().join("-")
    }
}

/// The last step of a path, which under systemd is the unit's name.
pub(super) fn last(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// Under systemd a reserved cgroup goes by its unit's name, and `.slice` may be left out.
pub(super) fn reserved_path(text: &str, driver: CgroupDriver) -> Result<String, Failure> {
    if driver == CgroupDriver::Cgroupfs || text.ends_with(".service") || text.ends_with(".scope") {
        return Ok(Name::parse(text, CgroupDriver::Cgroupfs)?.path(CgroupDriver::Cgroupfs));
    }
    Ok(Name::parse(&format!("{}{SLICE}", last(text).trim_end_matches(SLICE)), driver)?.path(driver))
}

/// A dash would start another level. The kubelet takes no underscore; here one is escaped, so that a slice's name
/// leads back to the pod that owns it.
fn escape(step: &str) -> String {
    step.replace('_', r"\x5f").replace('-', "_")
}

fn unescape(step: &str) -> String {
    step.replace('_', "-").replace(r"\x5f", "_")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_root_is_spelled_as_each_driver_has_it() {
        let kubepods = |root, driver| Name::parse(root, driver).unwrap().child("kubepods").path(driver);
        for root in ["", "/", "-.slice"] {
            assert_eq!(kubepods(root, CgroupDriver::Systemd), "/kubepods.slice");
        }
        for root in ["/kubelet", "/kubelet.slice"] {
            assert_eq!(kubepods(root, CgroupDriver::Systemd), "/kubelet.slice/kubelet-kubepods.slice");
        }
        assert_eq!(kubepods("/my-root/", CgroupDriver::Cgroupfs), "/my-root/kubepods");
        assert!(Name::parse("/a/../b", CgroupDriver::Cgroupfs).is_err());
    }

    #[test]
    fn reserved_cgroups_go_by_their_units() {
        let path = |text| reserved_path(text, CgroupDriver::Systemd).unwrap();
        assert_eq!(path("/system"), "/system.slice");
        assert_eq!(path("/kube-reserved.slice"), "/kube.slice/kube-reserved.slice");
        assert_eq!(path("/system.slice/kubelet.service"), "/system.slice/kubelet.service");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_pods_cgroup_leads_back_to_it(uid in "[a-f0-9_-][a-fx0-9_.-]{0,40}", systemd: bool) {
            let driver = if systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs };
            let class = Name::parse("/a-b/kubepods", driver).unwrap();
            let path = class.child(&format!("pod{uid}")).path(driver);
            prop_assert_eq!(class.pod_uid(last(&path), driver), PodUid::new(&uid).ok());
        }
    }
}
