//! The little that a pod's next agent cannot learn from the runtime or the API server.

use std::collections::BTreeMap;

use keelet_model::{
    ContainerId, SandboxId, Timestamp,
    observation::{Exit, Run, RunState},
};
use serde::{Deserialize, Serialize};

use super::{
    Pass, Record,
    life::{Cause, Life, Verdict},
    slot::{Slot, Start, exit_of, recalled_run, runs_once},
    step::Step,
};
use crate::PodAction;

/// A run-once container is started only after the memo on disk names that run. So a memo that does not name a created
/// run proves that it was never started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memo {
    /// The latest run of each container, by name, if forgetting it would matter.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    runs: BTreeMap<String, PastRun>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) verdict: Option<Verdict>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PastRun {
    id: ContainerId,
    sandbox: SandboxId,
    attempt: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct End {
    code: i32,
    reason: String,
    crash_streak: u32,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

impl Memo {
    /// Whether it is worth a sync. The runs matter only while their sandbox lives, but a verdict outlasts a reboot.
    pub fn must_outlast_reboot(&self) -> bool {
        self.verdict.is_some()
    }

    pub(crate) fn names_run(&self, container: &str, attempt: u32) -> bool {
        self.runs.get(container).is_some_and(|run| run.attempt >= attempt)
    }

    pub(crate) fn run_of(&self, container: &str) -> Option<Run> {
        let PastRun { id, sandbox, attempt, end } = self.runs.get(container)?.clone();
        let run = recalled_run(container, id, sandbox, attempt, RunState::Running);
        let Some(End { code, reason, crash_streak, started_at, finished_at }) = end else { return Some(run) };
        let state = RunState::Exited(Exit { code, reason, message: String::new(), finished_at });
        Some(Run { state, crash_streak, started_at, ..run })
    }
}

impl PastRun {
    fn of(slot: &Slot, once: bool) -> Option<Self> {
        if let Some(created) = slot.created.as_ref().filter(|created| once && created.start != Start::NotAsked) {
            let (id, sandbox) = (created.id.clone(), created.sandbox.clone());
            return Some(Self { id, sandbox, attempt: created.attempt, end: None });
        }
        let run = slot.latest.as_ref()?;
        let end = exit_of(run).map(|exit| End {
            code: exit.code,
            reason: exit.reason.clone(),
            crash_streak: run.crash_streak,
            started_at: run.started_at,
            finished_at: exit.finished_at,
        });
        let matters = once || run.attempt > 0 || end.is_some();
        matters.then(|| Self { id: run.id.clone(), sandbox: run.sandbox.clone(), attempt: run.attempt, end })
    }
}

impl Record {
    /// `None` while the pod needs none.
    fn due_memo(&self) -> Option<Memo> {
        let policy = self.pod.restart_policy();
        let verdict = match &self.life {
            Life::Active => None,
            // A static pod is meant to come back with the node, whatever ended it.
            life => match life.cause()? {
                Cause::Condemned(verdict) if !self.pod.is_static() => Some(verdict.clone()),
                Cause::Finished => None,
                _ => return None,
            },
        };
        let past =
            |(role, _, slot): (_, _, &Slot)| Some((slot.name.clone(), PastRun::of(slot, runs_once(role, policy))?));
        let memo = Memo { runs: self.containers().filter_map(past).collect(), verdict };
        let has_run_once = self.pod.containers().any(|(role, _)| runs_once(role, policy));
        (has_run_once || memo != Memo::default()).then_some(memo)
    }
}

impl Pass<'_> {
    pub(super) fn remember(&mut self) {
        if self.record.tasks.carry_on(|step| *step == Step::Remember) || self.record.is_leaving() {
            return;
        }
        if let Some(memo) = self.record.due_memo().filter(|memo| self.record.memo.as_ref() != Some(memo)) {
            self.want(Step::Remember, || PodAction::Remember(memo));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a released agent wrote must stay readable.
    #[test]
    fn the_first_format_is_read() {
        let text = r#"{"runs":{"main":{"id":"c1","sandbox":"s1","attempt":2,"end":{"code":3,"reason":"Error",
            "crashStreak":1,"startedAt":"2026-01-01T00:00:00Z","finishedAt":null}}},
            "verdict":{"reason":"Evicted","message":"m","disruption":true}}"#;
        let memo: Memo = serde_json::from_str(text).unwrap();
        let run = memo.run_of("main").unwrap();
        assert_eq!((run.attempt, run.crash_streak, exit_of(&run).unwrap().code), (2, 1, 3));
        assert_eq!(memo.verdict, Some(Verdict::disruption("Evicted", "m")));
        assert_eq!(serde_json::from_str::<Memo>(&serde_json::to_string(&memo).unwrap()).unwrap(), memo);
    }
}
