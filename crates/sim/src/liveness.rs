//! The liveness promises: once faults stop, the node gets to where it should be, and then leaves things alone.

use std::time::Duration;

use keelet_model::{
    ContainerSpec, Pod, PodUid, Role, Source, api, items,
    resources::{self, CPU},
};

use crate::{
    Promise, Sim,
    calls::describe_status,
    millis, seconds,
    world::api::{container_status, is_final, runs_as},
};

/// Longer than the longest back-off and the search for orphans together.
const CONVERGENCE_TIMEOUT: Duration = seconds(700);
/// Longer than the period of the runtime's listing, which can bring old news.
const QUIET: Duration = seconds(16);

type Check = Result<(), (Promise, String)>;

fn ensure(holds: bool, promise: Promise, uid: &PodUid, otherwise: &str) -> Check {
    if holds { Ok(()) } else { Err((promise, format!("{uid}: {otherwise}"))) }
}

impl Sim {
    /// Waits until every pod is as its source wants it, and nothing is under way.
    pub fn settle(&mut self) {
        self.await_rest(millis(300));
    }

    /// Ends all trouble, sees the node come to rest, deletes every pod, and sees that nothing is left.
    pub fn finish(&mut self) {
        self.heal();
        self.await_rest(QUIET);
        self.note(format_args!("every pod is deleted"));
        for pod in self.wanted() {
            self.release(pod.name());
            self.delete(pod.name());
        }
        self.settle();
    }

    fn await_rest(&mut self, quiet: Duration) {
        let (began, mut step) = (self.now, millis(500));
        while self.referee.violation.is_none() {
            self.pass(step);
            step = ((self.now - began) / 4).clamp(millis(500), seconds(5));
            let is_quiet = self.now >= self.calls.last_mutation + quiet && !self.calls.any_mutation_open();
            let is_late = self.now > began + CONVERGENCE_TIMEOUT;
            if !is_quiet && !is_late {
                continue;
            }
            match self.check_rest() {
                Ok(()) if is_quiet => return,
                Ok(()) => self.broke(Promise::GoesQuiet, "the core keeps changing things".into()),
                Err((promise, how)) if is_late => self.broke(promise, how),
                Err(_) => {}
            }
        }
    }

    pub(crate) fn wanted(&self) -> Vec<Pod> {
        let own = self.api.objects.iter().map(|object| &object.pod).filter(|pod| pod.mirror_of().is_none());
        own.chain(&self.host.manifests).cloned().collect()
    }

    fn check_rest(&self) -> Check {
        let Some(agent) = &self.agent else { return Err((Promise::Converges, "no agent runs".into())) };
        let wanted = self.wanted();
        wanted.iter().try_for_each(|pod| self.check_pod(pod))?;
        let gone =
            |what, uid: &PodUid| ensure(wanted.iter().any(|it| it.uid() == uid), Promise::NothingIsLeft, uid, what);
        self.runtime.sandboxes.iter().try_for_each(|each| gone("its sandbox is left", each.pod.uid()))?;
        self.host.orphans().iter().try_for_each(|uid| gone("its directory, cgroup or claim is left", uid))?;
        agent.core.placer().pods().iter().try_for_each(|uid| gone("it holds CPUs or devices", uid))?;
        self.host.sizes.0.keys().try_for_each(|uid| gone("its size is in the checkpoint", uid))?;
        agent.core.summaries(self.clock()).iter().try_for_each(|each| gone("its record is left", &each.uid))?;
        self.api.objects.iter().try_for_each(|object| {
            let is_wanted = wanted.iter().any(|pod| pod.uid().as_str() == runs_as(&object.pod));
            ensure(is_wanted, Promise::NothingIsLeft, object.pod.uid(), "the mirror is left")
        })
    }

    fn check_pod(&self, pod: &Pod) -> Check {
        let uid = pod.uid();
        let expect = |holds, otherwise: &str| ensure(holds, Promise::Converges, uid, otherwise);
        let Some(view) = self.core().view(uid) else { return expect(false, "it has no record") };
        let status = &*view.status;
        if self.setup.settings.sources.contains(&Source::Api) {
            let Some(object) = self.api.showing(uid) else { return expect(false, "it has no mirror") };
            if *object.status != *status {
                let (theirs, ours) = (describe_status(&object.status), describe_status(status));
                return expect(false, &format!("the API server has \"{theirs}\" and the node \"{ours}\""));
            }
            let meta = object.pod.meta();
            let released = meta.deletion_grace_period_seconds == Some(0) && is_final(status);
            expect(meta.deletion_timestamp.is_none() || released, "it is still terminating")?;
        }
        let sandboxes = || self.runtime.sandboxes.iter().filter(|each| each.pod.uid() == uid && each.networked);
        if is_final(status) {
            let held = [&self.host.mounts, &self.host.cgroups, &self.host.claims].iter().any(|set| set.contains(uid));
            let holds = held || sandboxes().next().is_some() || self.core().placer().holds(uid);
            return ensure(!holds, Promise::FinishedPodsHoldNothing, uid, "it has finished and holds something");
        }
        // Without its checkpoint a node can have promised more than it has. And a static pod that was ended
        // is taken for admitted by the next agent, though its devices may have gone to others.
        let may_lack_room = self.referee.checkpoint_failed
            || self.referee.knows(uid, |case| case.reborn)
            || (self.referee.checkpoint_cut_off && !self.referee.knows(uid, |case| case.has_run()));
        let waits = || {
            self.core().summaries(self.clock()).into_iter().filter(|it| it.uid == *uid).flat_map(|it| it.waiting_for)
        };
        if may_lack_room && waits().any(|wait| wait.kind == "Placement") {
            return Ok(());
        }
        expect(sandboxes().map(|each| each.shown.ready).eq([true]), "it does not have exactly one sandbox")?;
        expect(self.runtime.processes_of(uid).next().is_some(), "nothing runs, and it has not finished")?;
        pod.containers().try_for_each(|(role, spec)| {
            self.check_container(pod, role, spec, status).or_else(|how| expect(false, &format!("{} {how}", spec.name)))
        })
    }

    fn check_container(
        &self,
        pod: &Pod,
        role: Role,
        spec: &ContainerSpec,
        status: &api::PodStatus,
    ) -> Result<(), &str> {
        let reported = container_status(status, &spec.name).ok_or("has no status")?;
        let Some(process) = self.runtime.processes_of(pod.uid()).find(|each| each.instance.name == spec.name) else {
            let ended = reported.state.as_ref().and_then(|state| state.terminated.as_ref()).ok_or("does not run")?;
            let is_done = role == Role::Init || !crate::spec::restarts(pod, role, spec, ended.exit_code);
            return if is_done { Ok(()) } else { Err("is not restarted") };
        };
        let is_deferred = items(&status.conditions).iter().any(|each| each.type_ == "PodResizePending");
        let amounts = |size| (resources::request(size, CPU), resources::limit(size, resources::MEMORY));
        let due_size = crate::spec::size(pod, spec);
        let due_cpus = self.core().placer().placement(pod.uid(), &spec.name).cpus;
        // The runtime sends no word of a change of resources, so one that lands late goes unseen.
        let in_order = !self.referee.knows(pod.uid(), |case| case.late_update);
        // The API server does not let a run-once container come back from a reported end.
        if reported.state.iter().any(|state| state.terminated.is_some())
            && self.referee.knows(pod.uid(), |case| case.written_off)
        {
            return Ok(());
        }
        let (config, (files, variables)) = (self.host.config_of(pod.uid()), crate::spec::follows(pod));
        let is_behind =
            (files && process.files != config.files) || (variables && process.variables != config.variables);
        // A container that was created without a digest is taken to be up to date.
        let is_followed = matches!(role, Role::App | Role::Sidecar) && process.instance.config.is_some();
        let flaws = [
            (is_behind && is_followed, "has an old configuration"),
            (process.program.runs.is_some() || process.sick, "has not ended yet"),
            (reported.container_id != Some(format!("sim://{}", process.instance.id)), "runs unreported"),
            (role != Role::Ephemeral && !reported.ready, "is not ready"),
            (spec.image.as_ref() != Some(&process.instance.image), "has an old image"),
            (amounts(process.size.as_ref()) != amounts(Some(&due_size)) && !is_deferred && in_order, "has an old size"),
            (process.placement.cpus != due_cpus && in_order, "is on the wrong CPUs"),
        ];
        flaws.into_iter().find(|(flawed, _)| *flawed).map_or(Ok(()), |(_, how)| Err(how))
    }
}
