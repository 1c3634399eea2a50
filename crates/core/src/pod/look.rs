//! When to inspect a pod in the runtime, and how a record takes in what was found.

use std::time::Duration;

use keelet_model::{
    Role,
    launch::Placement,
    observation::{Observation, Outline, Run, RunState, Stage},
};

use super::{
    Origin, Pass, Record,
    life::Life,
    slot::{Created, Slot, Start, exit_of, runs_once, unknown_exit},
    step::Step,
    stray,
};
use crate::{Moment, Now, PodAction};

/// A call that changes the pod causes hints, and is followed by an inspection anyway. Hints wait this long for it.
const HINT_PATIENCE: Duration = Duration::from_millis(500);
const QUIET_PATIENCE: Duration = Duration::from_secs(10);
/// After a restart, all but the first few of the pods that were left running are inspected one by one, so that a new
/// pod does not queue behind them in the runtime.
const FIRST_FEW: u64 = 12;
const FIRST_TURN: Duration = Duration::from_millis(600);
const TURN: Duration = Duration::from_millis(8);

/// How far the record's observation can be trusted.
#[derive(Default)]
pub(crate) struct Sight {
    /// There has been one.
    pub(crate) seen: bool,
    /// It was taken after the last change that the core made.
    pub(crate) current: bool,
    /// The inspection under way began before that change ended.
    overtaken: bool,
    /// When something first suggested that it is out of date.
    hinted: Option<Moment>,
    /// Before the first inspection: whether a listing showed the pod, and if so whether anything of it may run.
    pub(crate) listed_live: Option<bool>,
    /// When the first inspection is due, if nothing calls for it sooner.
    turn: Moment,
}

impl Sight {
    /// For the agent's `serial`-th record.
    pub(super) fn new(serial: u64) -> Self {
        let place = serial.checked_sub(FIRST_FEW).map(|place| place.try_into().unwrap_or(u32::MAX));
        Self { turn: Moment(place.map_or(Duration::ZERO, |place| FIRST_TURN + TURN * place)), ..Self::default() }
    }

    pub(crate) fn hint(&mut self, now: Moment) {
        self.hinted.get_or_insert(now);
    }

    /// No observation taken so far can justify another change.
    pub(crate) fn void(&mut self) {
        (self.current, self.overtaken) = (false, true);
    }
}

impl Pass<'_> {
    pub(super) fn look(&mut self) {
        if self.record.tasks.carry_on(|step| *step == Step::Inspect) {
            return;
        }
        let Sight { current, hinted, .. } = self.record.sight;
        let brief = |step: &Step| step.changes_runtime() && !matches!(step, Step::Stop(..));
        let patience = match self.record.tasks.any_running(brief) {
            false => Duration::ZERO,
            // Nothing runs, so no exit can be missed.
            true if self.record.life == Life::Active && self.record.live_runs().next().is_none() => QUIET_PATIENCE,
            true => HINT_PATIENCE,
        };
        if current && !hinted.is_some_and(|since| self.agenda.reached(since + patience)) {
            return;
        }
        if self.record.can_wait_for_first_look() && !self.agenda.reached(self.record.sight.turn) {
            return;
        }
        let known = self.record.observation.clone();
        if self.want(Step::Inspect, || PodAction::Inspect { known }) {
            (self.record.sight.overtaken, self.record.sight.hinted) = (false, None);
        }
    }
}

impl Record {
    fn can_wait_for_first_look(&self) -> bool {
        let Sight { seen, hinted, listed_live, .. } = self.sight;
        let left_alone = matches!(self.life, Life::Unclaimed | Life::Active) && !self.pod.is_static();
        !seen && hinted.is_none() && listed_live != Some(false) && left_alone
    }

    /// Says whether the listing gives reason to look again.
    pub(crate) fn compare_with(&mut self, listed: Option<&Outline>, now: Moment) -> bool {
        if !self.sight.seen {
            self.sight.listed_live = listed.map(|outline| outline.runs.values().any(|stage| *stage != Stage::Exited));
            return true;
        }
        let differs = listed.map_or(!self.observation.is_empty(), |outline| *outline != self.observation.outline());
        if differs {
            self.sight.hint(now);
        }
        differs
    }

    pub(crate) fn observe(&mut self, mut observation: Observation, now: Now) {
        if self.sight.overtaken {
            return;
        }
        observation.runs.sort_by_key(|run| run.attempt);
        observation.runs.shrink_to_fit();
        observation.sandboxes.shrink_to_fit();
        let first = !self.sight.seen;
        (self.sight.seen, self.sight.current) = (true, true);

        self.follow_sandboxes(&observation.sandboxes);
        self.kills.retain(|id, _| observation.runs.iter().any(|run| run.id == *id && exit_of(run).is_none()));
        self.observation = observation;

        if self.origin == Origin::Nameless
            && let Some(pod) = stray::from_observation(self.uid(), &self.observation)
        {
            self.origin = Origin::Found;
            self.set_pod(pod);
        }
        self.fill_slots(first, now);
    }

    /// Brings the slots in line with the observation. `inherited` says that an earlier agent made what it shows.
    pub(crate) fn fill_slots(&mut self, inherited: bool, now: Now) {
        let mut slots = std::mem::take(&mut self.slots);
        for slot in &mut slots {
            let before = slot.latest.as_ref().map(|run| (run.id.clone(), run.state.stage()));
            self.fill_started(slot, inherited);
            self.fill_created(slot, inherited);
            let is_new = slot.latest.as_ref().map(|run| &run.id) != before.as_ref().map(|(id, _)| id);
            if inherited || (is_new && !slot.size_is_sure) {
                self.confirm_size(slot);
            }
            if let Some(run) = &slot.latest
                && let Some(exit) = exit_of(run)
                && before != Some((run.id.clone(), Stage::Exited))
            {
                let at = exit.finished_at.unwrap_or(now.wall);
                self.history.incident(at, &slot.name, format!("exited with code {} ({})", exit.code, exit.reason));
            }
        }
        self.slots = slots;
    }

    fn runs_of<'a>(&'a self, name: &'a str) -> impl DoubleEndedIterator<Item = &'a Run> {
        self.observation.runs.iter().filter(move |run| run.name == name)
    }

    fn fill_started(&self, slot: &mut Slot, inherited: bool) {
        let name = slot.name.clone();
        let started = || self.runs_of(&name).filter(|run| run.state != RunState::Created);
        // Live runs go last, so that one of them ends up as the latest whatever its attempt number.
        for run in started().filter(|run| !self.is_live(run)).chain(started().filter(|run| self.is_live(run))) {
            let mut run = run.clone();
            if !self.is_live(&run) && exit_of(&run).is_none() {
                run.state = RunState::Exited(unknown_exit());
            }
            slot.note(run);
        }
        let Some(latest) = &mut slot.latest else { return };
        match self.runs_of(&name).find(|run| run.id == latest.id) {
            // The memo names a run as soon as it is about to be started.
            Some(run) if run.state == RunState::Created && exit_of(latest).is_none() => {
                slot.latest = slot.previous.take();
            }
            Some(run) if inherited => {
                let applied = run.resources.clone().unwrap_or_default();
                slot.placement =
                    Some(Placement { cpus: applied.cpus, memory_nodes: applied.memory_nodes, exclusive: false });
            }
            Some(_) => {}
            None => {
                if exit_of(latest).is_none() {
                    latest.state = RunState::Exited(unknown_exit());
                }
                // The API does not say which sandbox a run was in, but a first sandbox has had no rival.
                if let (true, "", [only]) = (inherited, latest.sandbox.as_str(), self.observation.sandboxes.as_slice())
                    && only.attempt == 0
                {
                    latest.sandbox = only.id.clone();
                }
            }
        }
    }

    fn fill_created(&self, slot: &mut Slot, inherited: bool) {
        let name = slot.name.clone();
        let role = self.pod.container(&name).map(|(role, _)| role);
        let once = role.is_some_and(|role| runs_once(role, self.pod.restart_policy()));
        let is_next = |run: &&Run| slot.latest.as_ref().is_none_or(|latest| latest.attempt < run.attempt);
        let found = self.runs_of(&name).filter(|run| run.state == RunState::Created).rfind(is_next);
        if slot.created.as_ref().map(|created| &created.id) == found.map(|run| &run.id) {
            return;
        }
        if once && slot.created.as_ref().is_some_and(|created| created.start != Start::NotAsked) {
            return slot.write_off_created();
        }
        // An earlier agent meant the container to run again, whatever its last exit code.
        slot.replacing |= inherited && found.is_some() && slot.exit().is_some() && role == Some(Role::App);
        slot.created = found.map(|run| {
            // The memo is not synced, so it proves nothing once the sandbox has died: the machine may have too.
            let same_boot = self.sandbox().is_some_and(|sandbox| sandbox.id == run.sandbox);
            let unasked = same_boot && self.memo.as_ref().is_some_and(|memo| !memo.names_run(&name, run.attempt));
            let start = if inherited && !unasked { Start::InDoubt } else { Start::NotAsked };
            Created { id: run.id.clone(), sandbox: run.sandbox.clone(), attempt: run.attempt, start }
        });
    }
}
