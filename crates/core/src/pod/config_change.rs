//! Restarting or signalling a container when its ConfigMaps or Secrets have changed, for pods that ask.
//!
//! An instance carries the digest of what it was created with. It is brought up to date whenever that differs from the
//! current digest, so no change is missed or acted on twice, whichever agent sees it.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::{
    ContainerSpec, event::Severity, hash::fnv1a, items, observation::ContainerInstance, references,
    reload::ConfigDigest,
};
use serde::{Deserialize, Serialize};

use super::{PodRecord, PodSync, Wait, step::Step};
use crate::PodAction;

const DEFAULT_WINDOW: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct ConfigWatch {
    /// The last that were read, by container name.
    digests: BTreeMap<String, ConfigDigest>,
    /// They have been asked for since the objects last may have changed.
    is_requested: bool,
    /// By container name, where it is not what the instance carries.
    pub(super) applied: BTreeMap<String, AppliedConfig>,
}

/// What an instance has been brought up to since its creation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct AppliedConfig {
    attempt: u32,
    digest: ConfigDigest,
}

/// How far the last digest can be taken for what a container would get now.
#[derive(Clone, Copy, PartialEq)]
enum Currency {
    Current,
    /// The objects are being read, or their volumes written.
    Pending,
    /// That has failed.
    Unknown,
}

impl ConfigWatch {
    pub(super) fn invalidate(&mut self) {
        self.is_requested = false;
    }

    pub(super) fn note_applied(&mut self, container: &str, attempt: u32, digest: ConfigDigest) {
        self.applied.insert(container.to_owned(), AppliedConfig { attempt, digest });
    }

    fn applied_to(&self, instance: &ContainerInstance) -> Option<ConfigDigest> {
        let since_creation = self.applied.get(&instance.name).filter(|applied| applied.attempt == instance.attempt);
        since_creation.map(|applied| applied.digest).or(instance.config)
    }
}

impl PodRecord {
    fn currency(&self, container: &ContainerSpec) -> Currency {
        let is_mounted = |name: &String| items(&container.volume_mounts).iter().any(|mount| mount.name == *name);
        let volumes =
            self.pod.volumes().iter().filter(|it| is_mounted(&it.name) && !references::of_volume(it).is_empty());
        let refreshes = volumes.map(|it| (Step::SetUpVolume(it.name.clone()), self.is_due(it)));
        let mut currency = Currency::Current;
        for (step, is_due) in refreshes.chain([(Step::DigestConfig, !self.config.is_requested)]) {
            let is_open = is_due || self.tasks.is_running(&step);
            if is_open && self.tasks.failure(&step).is_some() {
                return Currency::Unknown;
            } else if is_open {
                currency = Currency::Pending;
            }
        }
        currency
    }

    fn last_applied(&self, container: &str) -> Option<ConfigDigest> {
        self.config.applied_to(self.container_record(container)?.latest.as_ref()?)
    }

    /// Whether its next instance gets other values than its last had. That one's end is then no crash to back off from.
    pub(super) fn has_new_config(&self, container: &ContainerSpec) -> bool {
        let name = &container.name;
        self.opt_ins.reactions.contains_key(name)
            && self.currency(container) == Currency::Current
            && self.last_applied(name).zip(self.config.digests.get(name)).is_some_and(|(old, new)| old != *new)
    }

    /// Whether the container's creation has to wait for its digest, or for its volumes to match that.
    pub(super) fn awaits_config(&self, container: &ContainerSpec) -> bool {
        self.opt_ins.reactions.contains_key(&container.name) && self.currency(container) == Currency::Pending
    }

    /// The digest that a new instance is to carry. In doubt it is the old one, so that a change is still acted on.
    pub(super) fn config_for_launch(&self, container: &ContainerSpec) -> Option<ConfigDigest> {
        self.opt_ins.reactions.get(&container.name)?;
        match self.currency(container) {
            Currency::Current => self.config.digests.get(&container.name).copied(),
            Currency::Pending | Currency::Unknown => self.last_applied(&container.name),
        }
    }

    /// The pod's place in its window. Replicas have random UIDs, and so spread out without knowing of each other.
    fn change_delay(&self) -> Duration {
        let place = f64::from(fnv1a(self.uid().as_str().as_bytes()) % 1000) / 1000.0;
        self.opt_ins.change_window.unwrap_or(DEFAULT_WINDOW).mul_f64(place)
    }
}

impl PodSync<'_> {
    pub(super) fn read_config(&mut self) {
        let record = &mut *self.record;
        if record.opt_ins.reactions.is_empty() || !record.lifecycle().is_active() {
            return;
        }
        if !record.tasks.carry_on(|step| *step == Step::DigestConfig) && !record.config.is_requested {
            let containers = record.opt_ins.reactions.keys().cloned().collect();
            self.record.config.is_requested = self.want(Step::DigestConfig, || PodAction::DigestConfig { containers });
        }
    }

    pub(super) fn config_read(&mut self, digests: BTreeMap<String, ConfigDigest>) {
        // Variables that were read earlier may be older than the digest that their container would carry.
        for name in digests.keys() {
            self.forget_read(&Step::ReadEnvSources(name.clone()));
        }
        self.record.config.digests = digests;
    }

    /// Brings a running instance up to date, once the pod's turn has come.
    pub(super) fn follow_config(&mut self, container: &ContainerSpec, instance: &ContainerInstance) {
        let (record, name) = (&mut *self.record, &container.name);
        let (Some(&reaction), Some(&current)) = (record.opt_ins.reactions.get(name), record.config.digests.get(name))
        else {
            return;
        };
        let step = Step::Signal(name.clone(), instance.id.clone());
        if record.tasks.carry_on(|each| *each == step) || record.runs_from_store() {
            return;
        }
        let is_current = record.currency(container) == Currency::Current;
        // One that was started before the pod asked, or by the kubelet, is taken to be up to date.
        let Some(applied) = record.config.applied_to(instance) else {
            if is_current {
                record.config.note_applied(name, instance.attempt, current);
            }
            return;
        };
        let (delay, grace) = (record.change_delay(), record.pod.termination_grace());
        if applied == current || !self.wait_at_least(Wait::ConfigChange(name.clone()), delay) || !is_current {
            return;
        }
        let needs_new_instance = applied.fixed != current.fixed;
        match reaction.signal {
            Some(_) if needs_new_instance && !reaction.restart => {
                let message = "A variable or a subPath file has changed, which takes effect at the next restart";
                self.container_event(name, Severity::Warning, "ConfigNotApplied", message);
                self.record.config.note_applied(
                    name,
                    instance.attempt,
                    ConfigDigest { fixed: current.fixed, ..applied },
                );
                self.decide_again();
            }
            // A program that is still starting may have no handler yet, and die of the signal.
            Some(signal) if !needs_new_instance => {
                if self.record.container_record(name).is_some_and(|it| it.is_started(container)) {
                    let (id, attempt) = (instance.id.clone(), instance.attempt);
                    self.want(step, || PodAction::SignalContainer { id, attempt, signal, config: current });
                }
            }
            _ => {
                // No objects have this digest, so the end is no crash even if the change is undone meanwhile.
                self.record.config.note_applied(name, instance.attempt, ConfigDigest::default());
                self.kill(instance, grace, true, format!("Container {name} configuration changed, will be restarted"));
            }
        }
    }
}
