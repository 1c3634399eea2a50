//! What a swap would do to the pods.

use keelet_core::pod_fields::{self, Unsupported};
use keelet_model::{Pod, Source, hash::container_hash, observation::Observation};

use super::{Check, Level, Report, node::Found, sources::Wanted};
use crate::units::count;

pub(super) fn features(wanted: &Wanted, report: &mut Report) {
    for pod in &wanted.pods {
        for (level, message) in unsupported(pod) {
            report.note(Check::Features, level, format_args!("{}: {message}", pod.full_name()));
        }
    }
    let (pods, caveat) = (count(wanted.pods.len(), "pod"), wanted.caveat());
    report.pass_if_silent(Check::Features, format_args!("nothing unsupported in {pods}{caveat}"));
}

/// Each field that keelet refuses or ignores, and each volume that it cannot mount.
pub(super) fn unsupported(pod: &Pod) -> Vec<(Level, String)> {
    let mut found = Vec::new();
    for Unsupported { field, refuse, why } in pod_fields::unsupported(pod) {
        found.push(if refuse {
            (Level::Blocker, format!("keelet refuses {field}: {why}"))
        } else {
            (Level::Warning, format!("keelet ignores {field}: {why}"))
        });
    }
    for volume in pod.volumes() {
        if let Some(kind) = keelet_volumes::unsupported_kind(volume) {
            found.push((Level::Blocker, format!("volume {}: keelet cannot mount {kind} volumes", volume.name)));
        }
    }
    found
}

pub(super) fn restarts(wanted: &Wanted, found: &Found, report: &mut Report) {
    let mut kept = 0;
    for pod in wanted.pods.iter().filter(|pod| pod.meta().deletion_timestamp.is_none()) {
        kept += found.get(pod.uid()).map_or(0, |seen| compare_hashes(pod, seen, report));
    }
    for (uid, seen) in found.iter().filter(|(uid, seen)| !wanted.has(uid) && is_running(seen)) {
        let Some((name, source)) = &seen.owner else { continue };
        if *source == Source::Api || !wanted.synced.contains(source) {
            continue;
        }
        match wanted.pods.iter().find(|pod| pod.is_static() && pod.full_name() == name).map(Pod::uid) {
            Some(new) => report.warn(
                Check::Restarts,
                format_args!(
                    "static pod {name} would restart: it runs as UID {uid}, and keelet derives {new} from its manifest"
                ),
            ),
            None => report.block(
                Check::Restarts,
                format_args!("static pod {name} would stop: keelet finds no usable manifest for it"),
            ),
        }
    }
    let (kept, caveat) = (count(kept, "running container"), wanted.caveat());
    report.pass_if_silent(Check::Restarts, format_args!("a swap would keep {kept} and restart none{caveat}"));
}

pub(super) fn is_running(seen: &Observation) -> bool {
    seen.instances.iter().any(|instance| instance.state.may_be_running())
}

/// Returns how many containers would keep running.
fn compare_hashes(pod: &Pod, seen: &Observation, report: &mut Report) -> usize {
    let mut kept = 0;
    for (_, container) in pod.containers() {
        let Some(instance) = seen.latest_instance(&container.name).filter(|instance| instance.state.may_be_running())
        else {
            continue;
        };
        let expected = container_hash(container);
        match instance.hash.filter(|hash| *hash != expected) {
            None => kept += 1,
            Some(hash) => {
                let subject = format!("{}: container {}", pod.full_name(), container.name);
                report.warn(
                    Check::Restarts,
                    format_args!("{subject} would restart: its hash is {hash:x}, and its spec's is {expected:x}"),
                );
            }
        }
    }
    kept
}
