//! When to inspect a pod in the runtime, and how a record takes in what was found.

use std::time::Duration;

use keelet_model::{
    ContainerId, Pod, Role,
    hash::container_hash,
    launch::{ContainerLaunch, Placement},
    observation::{ContainerInstance, InstanceState, Observation, PodListing, Stage},
};

use super::{
    Origin, PodRecord, PodSync,
    container_record::{ContainerRecord, Created, Start, exit_of, recovered_instance, unknown_exit},
    lifecycle::Lifecycle,
    orphan,
    step::Step,
};
use crate::{Moment, Now, PodAction};

/// A call that changes the pod causes hints, and is followed by an inspection anyway. Hints wait this long for it.
const HINT_DELAY: Duration = Duration::from_millis(500);
const IDLE_HINT_DELAY: Duration = Duration::from_secs(10);
/// While this many changes to a pod are under way, an inspection would be overtaken by the end of one of them. So a pod
/// of many containers is then inspected at intervals, and not after each.
const MANY_CHANGES: usize = 4;
const BUSY_PERIOD: Duration = Duration::from_millis(500);
/// After a restart, all but the first few of the pods that were left running are inspected one by one, so that a new
/// pod does not queue behind them in the runtime.
const FIRST_FEW: u64 = 12;
const FIRST_TURN: Duration = Duration::from_millis(600);
const TURN: Duration = Duration::from_millis(8);

/// How far the record's observation can be trusted.
#[derive(Default)]
pub(crate) struct Freshness {
    /// The pod has been inspected at least once.
    pub(crate) seen: bool,
    /// The observation was taken after the last change that the core made.
    pub(crate) current: bool,
    /// The inspection under way began before that change ended.
    overtaken: bool,
    /// When a runtime event or a relist first suggested that the observation is out of date.
    hinted: Option<Moment>,
    /// Before the first inspection: whether a listing showed the pod, and if so whether anything of it may run.
    pub(crate) listed_live: Option<bool>,
    /// When the first inspection is due, if nothing calls for it sooner.
    turn: Moment,
    /// When the last inspection ended.
    inspected_at: Moment,
    /// What an overtaken inspection found. It justifies nothing, but the next need not read all of it again.
    discarded: Option<Box<Observation>>,
}

impl Freshness {
    /// For the agent's `serial`-th record.
    pub(super) fn new(serial: u64) -> Self {
        let place = serial.checked_sub(FIRST_FEW).map(|place| place.try_into().unwrap_or(u32::MAX));
        Self { turn: Moment(place.map_or(Duration::ZERO, |place| FIRST_TURN + TURN * place)), ..Self::default() }
    }

    pub(crate) fn hint(&mut self, now: Moment) {
        self.hinted.get_or_insert(now);
    }

    /// The runtime has changed, so nothing more is done to the pod until an inspection that begins from now on has ended.
    pub(crate) fn invalidate(&mut self) {
        self.current = false;
        self.overtaken = true;
    }
}

impl PodSync<'_> {
    pub(super) fn inspect(&mut self) {
        if self.record.tasks.carry_on(|step| *step == Step::Inspect) {
            return;
        }
        let Freshness { current, hinted, .. } = self.record.freshness;
        let brief = |step: &Step| step.changes_runtime() && !matches!(step, Step::Stop(..));
        let delay = match self.record.tasks.any_running(brief) {
            false => Duration::ZERO,
            // Nothing runs, so no exit can be missed.
            true if self.record.lifecycle().is_active() && self.record.live_instances().next().is_none() => {
                IDLE_HINT_DELAY
            }
            true => HINT_DELAY,
        };
        if current && !hinted.is_some_and(|since| self.outbox.due_or_wake_at(since + delay)) {
            return;
        }
        if self.record.can_defer_first_inspection() && !self.outbox.due_or_wake_at(self.record.freshness.turn) {
            return;
        }
        let changes =
            self.record.tasks.iter().filter(|(step, task)| step.changes_runtime() && task.running_since().is_some());
        let is_busy = changes.count() >= MANY_CHANGES;
        if is_busy && !self.outbox.due_or_wake_at(self.record.freshness.inspected_at + BUSY_PERIOD) {
            return;
        }
        let known = self.record.freshness.discarded.as_deref().unwrap_or(&self.record.observation).clone();
        if self.want(Step::Inspect, || PodAction::Inspect { known }) {
            self.record.freshness.overtaken = false;
            self.record.freshness.hinted = None;
        }
    }
}

impl PodRecord {
    fn can_defer_first_inspection(&self) -> bool {
        let Freshness { seen, hinted, listed_live, .. } = self.freshness;
        let left_alone = matches!(self.lifecycle(), Lifecycle::Unclaimed | Lifecycle::Active) && !self.pod.is_static();
        !seen && hinted.is_none() && listed_live != Some(false) && left_alone
    }

    /// Says whether the listing gives reason to inspect the pod again.
    pub(crate) fn compare_with(&mut self, listed: Option<&PodListing>, now: Moment) -> bool {
        if !self.freshness.seen {
            self.freshness.listed_live =
                listed.map(|listing| listing.instances.values().any(|stage| *stage != Stage::Exited));
            return true;
        }
        let differs = listed.map_or(!self.observation.is_empty(), |listing| !self.observation.agrees_with(listing));
        if differs {
            self.freshness.hint(now);
        }
        differs
    }

    pub(crate) fn observe(&mut self, mut observation: Observation, now: Now) {
        self.freshness.inspected_at = now.moment;
        if self.freshness.overtaken {
            self.freshness.discarded = Some(Box::new(observation));
            return;
        }
        self.freshness.discarded = None;
        observation.instances.sort_by_key(|instance| instance.attempt);
        observation.instances.shrink_to_fit();
        observation.sandboxes.shrink_to_fit();
        let first = !self.freshness.seen;
        self.freshness.seen = true;
        self.freshness.current = true;

        self.follow_sandboxes(&observation.sandboxes);
        self.kills.retain(|id, _| {
            observation.instances.iter().any(|instance| instance.id == *id && exit_of(instance).is_none())
        });
        self.observation = observation;

        if self.origin == Origin::Nameless
            && let Some(pod) = orphan::from_observation(self.uid(), &self.observation)
        {
            self.origin = Origin::Found;
            self.set_pod(pod);
        }
        self.update_container_records(first, now);
    }

    /// Adds a container that the runtime has just made of `pod` to the observation, so that it starts without another
    /// inspection. That is not risked after a slow call, or for a container that gets no second try.
    pub(super) fn observe_creation(
        &mut self,
        pod: &Pod,
        launch: &ContainerLaunch,
        id: &ContainerId,
        asked: Moment,
        now: Now,
    ) {
        let is_recent = self.freshness.current && now.moment.since(asked) < HINT_DELAY;
        let spec = pod.container(&launch.name).filter(|(role, spec)| !pod.restart_rules(*role, spec).runs_once());
        let Some((_, spec)) = spec.filter(|_| is_recent) else { return self.freshness.invalidate() };
        // An inspection that is under way may miss it, and the next one brings the details.
        self.freshness.overtaken = true;
        self.freshness.hint(now.moment);
        if self.observation.instances.iter().all(|instance| instance.id != *id) {
            let (id, sandbox) = (id.clone(), launch.sandbox.clone());
            let instance = recovered_instance(&launch.name, id, sandbox, launch.attempt, InstanceState::Created);
            self.observation.instances.push(ContainerInstance { hash: Some(container_hash(spec)), ..instance });
            self.update_container_records(false, now);
        }
    }

    /// Brings the container records in line with the observation. `inherited` says that an earlier agent made what it shows.
    pub(crate) fn update_container_records(&mut self, inherited: bool, now: Now) {
        let mut container_records = std::mem::take(&mut self.container_records);
        #[cfg(test)]
        crate::isolation::tests::fail_point("inspection", &self.pod);
        for container_record in &mut container_records {
            let before = container_record.latest.as_ref().map(|instance| instance.id.clone());
            self.fill_started(container_record, inherited);
            self.fill_created(container_record, inherited);
            if inherited {
                self.note_interruption(container_record);
            }
            let is_new = container_record.latest.as_ref().map(|instance| &instance.id) != before.as_ref();
            if inherited || (is_new && !container_record.resources_confirmed) {
                self.confirm_resources(container_record);
            }
            if let Some(instance) = &container_record.latest
                && let Some(exit) = exit_of(instance)
                && container_record.noted_exit.replace(instance.attempt) != Some(instance.attempt)
            {
                self.note_exit(&container_record.name, exit, !inherited, now);
            }
        }
        self.container_records = container_records;
    }

    /// An exit that an earlier agent saw is in the checkpoint, and keeps its back-off.
    fn note_interruption(&self, container_record: &mut ContainerRecord) {
        let Some(latest) = container_record.latest.as_ref().filter(|latest| exit_of(latest).is_some()) else { return };
        let checkpointed = self.checkpoint.as_ref().and_then(|it| it.instance_of(&container_record.name));
        let was_seen = checkpointed.is_some_and(|it| it.id == latest.id && exit_of(&it).is_some());
        let sandbox_lives = self.observation.sandboxes.iter().any(|it| it.ready && it.id == latest.sandbox);
        if !was_seen && !sandbox_lives {
            container_record.interrupted = Some(latest.attempt);
        }
    }

    fn instances_of<'a>(&'a self, name: &'a str) -> impl DoubleEndedIterator<Item = &'a ContainerInstance> {
        self.observation.instances.iter().filter(move |instance| instance.name == name)
    }

    fn fill_started(&self, container_record: &mut ContainerRecord, inherited: bool) {
        let name = container_record.name.clone();
        let before = container_record.latest.as_ref().map(|instance| instance.id.clone());
        let started = || self.instances_of(&name).filter(|instance| instance.state != InstanceState::Created);
        // Live instances go last, so that one of them ends up as the latest whatever its attempt number.
        for instance in started()
            .filter(|instance| !self.is_live(instance))
            .chain(started().filter(|instance| self.is_live(instance)))
        {
            let mut instance = instance.clone();
            if !self.is_live(&instance) && exit_of(&instance).is_none() {
                instance.state = InstanceState::Exited(unknown_exit());
            }
            container_record.note(instance);
        }
        let Some(latest) = &mut container_record.latest else { return };
        match self.instances_of(&name).find(|instance| instance.id == latest.id) {
            // The checkpoint names an instance as soon as it is about to be started.
            Some(instance) if instance.state == InstanceState::Created && exit_of(latest).is_none() => {
                container_record.latest = container_record.previous.take();
            }
            // A new instance may have been made by an earlier agent, or by a call whose answer never came.
            Some(instance) if inherited || (Some(&instance.id) != before.as_ref() && instance.resources.is_some()) => {
                let applied = instance.resources.clone().unwrap_or_default();
                container_record.placement =
                    Some(Placement { cpus: applied.cpus, memory_nodes: applied.memory_nodes, exclusive: false });
            }
            Some(_) => {}
            None => {
                if exit_of(latest).is_none() {
                    latest.state = InstanceState::Exited(unknown_exit());
                }
                // The API does not say which sandbox an instance was in, but if the pod has only ever had one, it was that.
                if inherited
                    && latest.sandbox.as_str().is_empty()
                    && let [only] = self.observation.sandboxes.as_slice()
                    && only.attempt == 0
                {
                    latest.sandbox = only.id.clone();
                }
            }
        }
    }

    fn fill_created(&self, container_record: &mut ContainerRecord, inherited: bool) {
        let name = container_record.name.clone();
        let spec = self.pod.container(&name);
        let role = spec.map(|(role, _)| role);
        let once = spec.is_some_and(|(role, container)| self.pod.restart_rules(role, container).runs_once());
        let is_next = |instance: &&ContainerInstance| {
            container_record.latest.as_ref().is_none_or(|latest| latest.attempt < instance.attempt)
        };
        let found = self.instances_of(&name).filter(|instance| instance.state == InstanceState::Created).rfind(is_next);
        if container_record.created.as_ref().map(|created| &created.id) == found.map(|instance| &instance.id) {
            return;
        }
        if once && container_record.created.as_ref().is_some_and(|created| created.start != Start::NotAsked) {
            return container_record.write_off_created();
        }
        // An earlier agent meant the container to run again, whatever its last exit code.
        container_record.replacing |=
            inherited && found.is_some() && container_record.exit().is_some() && role == Some(Role::App);
        container_record.created = found.map(|instance| {
            // A power cut can lose the checkpoint, so its silence is proof only while the sandbox shows there was none.
            let same_boot = self.sandbox().is_some_and(|sandbox| sandbox.id == instance.sandbox);
            let unasked = same_boot
                && self
                    .checkpoint
                    .as_ref()
                    .is_some_and(|checkpoint| !checkpoint.names_instance(&name, instance.attempt));
            let start = if inherited && !unasked { Start::InDoubt } else { Start::NotAsked };
            Created { id: instance.id.clone(), sandbox: instance.sandbox.clone(), attempt: instance.attempt, start }
        });
    }
}
