//! The promises of the features that the kubelet does not have.

use std::collections::{BTreeMap, BTreeSet};

use keelet_core::PodAction;
use keelet_model::{
    ContainerId, Pod, Source,
    event::{Event, Subject},
};

use super::Promise;
use crate::{
    Fate, Sim, spec,
    world::{api::is_final, runtime::Container},
};

/// What has happened to one pod, as far as these promises go.
#[derive(Default)]
pub(crate) struct ExtensionCase {
    /// How often its ConfigMaps have changed.
    pub(crate) changes: usize,
    /// The instances that were stopped for a change, and how many signals were sent, by container name.
    restarted: BTreeMap<String, BTreeSet<ContainerId>>,
    signals: BTreeMap<ContainerId, usize>,
    /// Its objects could not be read or written, or a signal's fate was unknown. A change can then be acted on twice.
    pub(crate) config_troubled: bool,
    /// Its removal from the offline store has met with trouble.
    pub(super) unstore_troubled: bool,
    /// The last agent under which the runtime has shown it as running.
    pub(super) ran_under: u32,
}

impl Sim {
    /// An agent has started.
    pub(crate) fn note_running_pods(&mut self) {
        for container in self.runtime.containers.iter().filter(|it| it.alive || it.instance.state.may_be_running()) {
            self.referee.case(container.pod.uid()).extensions.ran_under = self.agents;
        }
    }

    pub(super) fn judge_extension_request(&mut self, pod: &Pod, action: &PodAction, fate: Fate) {
        let (is_stored, agents) = (self.host.store.contains_key(pod.uid()), self.agents);
        let is_offline = || !pod.is_static() && self.core().unsynced_sources().contains(&Source::Api);
        let starts_offline =
            matches!(action, PodAction::RunSandbox { .. } | PodAction::CreateContainer { .. }) && is_offline();
        let case = &mut self.referee.case(pod.uid()).extensions;
        let announces_end = match action {
            PodAction::WriteStatus { new, .. } => is_final(new),
            action => matches!(action, PodAction::DeleteObject(_)),
        };
        if fate != Fate::Normal {
            use PodAction::*;
            case.config_troubled |= matches!(action, DigestConfig { .. } | SetUpVolume { .. } | SignalContainer { .. });
            case.unstore_troubled |= matches!(action, Unstore);
        }
        let (has_left, was_running) = (!is_stored || case.unstore_troubled, case.ran_under == agents);
        if let PodAction::SignalContainer { id, .. } = action
            && self.runtime.processes().any(|it| it.instance.id == *id)
        {
            let signals = case.signals.entry(id.clone()).or_default();
            *signals += 1;
            // An agent that dies just after a signal has not written that down.
            let is_due = *signals < case.changes + agents as usize || case.config_troubled;
            self.require(is_due, Promise::ChangesApplyOnce, pod, format_args!("{id} is signalled again"));
        }
        self.require(!announces_end || has_left, Promise::EndedPodsLeaveTheStore, pod, "it ends, and is still stored");
        let may_start = was_running || spec::may_start_offline(pod);
        self.require(!starts_offline || may_start, Promise::ReplacedPodsStayDown, pod, "it starts from the store");
    }

    pub(super) fn judge_restart_for_change(&mut self, event: &Event) {
        let Subject::Pod { uid, .. } = &event.subject else { return };
        let is_named = |it: &&Container| {
            event.message == format!("Container {} configuration changed, will be restarted", it.instance.name)
        };
        let Some(Container { pod, instance, .. }) = self.runtime.processes_of(uid).find(is_named) else { return };
        let (pod, case) = (pod.clone(), self.referee.case(uid));
        case.may_be_stopped = true;
        let restarted = case.extensions.restarted.entry(instance.name.clone()).or_default();
        restarted.insert(instance.id.clone());
        let is_due = restarted.len() <= case.extensions.changes || case.extensions.config_troubled;
        self.require(is_due, Promise::ChangesApplyOnce, &pod, "a container is restarted again");
    }

    pub(super) fn judge_memory_eviction(&mut self, pod: &Pod, signal: &str) {
        if self.setup.settings.eviction.stalls.is_some() && signal.starts_with("memory") {
            self.require(self.host.memory_was_short, Promise::CacheEvictsNobody, pod, "it is evicted for page cache");
        }
    }
}
