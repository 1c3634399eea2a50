//! How a record takes in the end of an operation.

use keelet_model::{Failure, FailureKind, Pod, event::Severity, observation::RunState, text::quote};

use super::{
    Pass,
    life::{Cause, Verdict},
    slot::Start,
    step::Step,
};
use crate::{OpId, Outcome, PodAction, tasks::Finished};

impl Pass<'_> {
    /// `pod` is the spec that the operation was given, which the record may have moved on from.
    pub(crate) fn finish(mut self, op: OpId, pod: &Pod, action: PodAction, result: Result<Outcome, Failure>) {
        let now = self.agenda.moment();
        let Some(Finished { key: step, started, is_news }) = self.record.tasks.finish(op, now, result.as_ref().err())
        else {
            return;
        };
        if step.changes_runtime() {
            self.record.sight.void();
        }
        self.record.status_is_stale |= !matches!(step, Step::Probe(..));
        self.record.note_span(&step, started, now, result.is_ok());
        match result {
            Ok(outcome) => self.succeeded(step, pod, action, outcome, now.since(started)),
            Err(failure) => {
                // An absent runtime or API server is logged once for the node, not once for each pod.
                if is_news && failure.kind != FailureKind::Unavailable {
                    tracing::warn!(pod = %pod.full_name(), error = failure.message, "cannot {step}");
                }
                self.failed(step, action, &failure, now.since(started));
            }
        }
    }

    fn succeeded(&mut self, step: Step, pod: &Pod, action: PodAction, outcome: Outcome, took: std::time::Duration) {
        let record = &mut *self.record;
        match (step, action, outcome) {
            (_, PodAction::Inspect { .. }, Outcome::Observed(observation)) => {
                record.observe(observation, self.agenda.now)
            }
            (_, PodAction::EnsureCgroup(limits), _) => record.provisions.cgroup = Some(limits),
            (_, PodAction::SetUpVolume { name }, Outcome::Volume(volume)) => {
                record.provisions.volumes.insert(name, volume);
            }
            (_, PodAction::PrepareClaims(_), Outcome::Claims(claims)) => record.provisions.claims = Some(claims),
            (_, PodAction::ChooseDevices(holder, _), Outcome::Preferred(devices)) => {
                self.placer.prefer(&holder, &devices);
                record.provisions.chosen.insert(holder);
            }
            (_, PodAction::AllocateDevices(holder, _), Outcome::Granted(grants)) => {
                self.placer.allocated(&holder, *grants)
            }
            (Step::FindImage(need), _, Outcome::Image(image)) => self.image_found(need, Ok(image)),
            (Step::PullImage(need), _, Outcome::Image(Some(image))) => self.image_pulled(need, Ok(image), took),
            (Step::PullImage(need), ..) => {
                self.image_pulled(
                    need,
                    Err(&Failure::failed("the runtime does not have the image that it pulled")),
                    took,
                );
            }
            (_, PodAction::CreateContainer { launch, .. }, _) => {
                record.forget_image(&launch.name);
                record.actuated(pod, &launch.name, launch.grants.placement);
                self.container_event(
                    &launch.name,
                    Severity::Normal,
                    "Created",
                    format!("Created container: {}", launch.name),
                );
            }
            (_, PodAction::StartContainer { name, .. }, _) => {
                self.container_event(&name, Severity::Normal, "Started", format!("Started container {name}"));
            }
            (_, PodAction::ResizeContainer { name, placement, .. }, _) => record.actuated(pod, &name, placement),
            (Step::Move(name), PodAction::MoveContainer { placement, .. }, _) => {
                record.slot_mut(&name).into_iter().for_each(|slot| slot.placement = Some(placement.clone()));
            }
            (Step::PostStart(name, _), ..) => {
                record.slot_mut(&name).into_iter().for_each(|slot| slot.post_start = None)
            }
            (Step::PreStop(_, id), ..) => record.kills.get_mut(&id).into_iter().for_each(|kill| kill.hook_done = true),
            (Step::Stop(_, id), ..) => record.kills.get_mut(&id).into_iter().for_each(|kill| kill.confirmed = true),
            (_, PodAction::Probe { target, kind }, Outcome::Probed(result)) => self.probed(&target, kind, Ok(result)),
            (Step::StopSandbox(id), ..) => {
                record.stopped_sandboxes.insert(id);
            }
            (Step::TearDownVolumes, ..) => record.released.volumes = true,
            (Step::UnprepareClaims, ..) => record.released.claims = true,
            (Step::RemoveCgroup, ..) => record.released.cgroup.succeed(),
            (Step::RemoveFiles, ..) => record.released.files.succeed(),
            (_, PodAction::Remember(memo), _) => record.memo = Some(memo),
            (_, PodAction::WriteStatus { object, new, .. }, outcome) => record.status_written(&object, new, outcome),
            (_, PodAction::DeleteObject(object), _) => record.object_deleted(&object),
            // The next inspection, or the watch, shows what these did.
            (Step::RunSandbox | Step::RemoveSandbox(_) | Step::Remove(..) | Step::CreateMirror, ..) => {}
            (step, ..) => tracing::error!(pod = %pod.full_name(), "a bug: the wrong kind of outcome came of: {step}"),
        }
    }

    fn failed(&mut self, step: Step, action: PodAction, failure: &Failure, took: std::time::Duration) {
        let away = failure.kind == FailureKind::Unavailable;
        match (step, action) {
            (Step::Inspect, _) => self.record.sight.hint(self.agenda.moment()),
            (_, PodAction::Probe { target, kind }) => self.probed(&target, kind, Err(failure)),
            (Step::SetUpVolume(name), _) => {
                let message = format!("MountVolume.SetUp failed for volume {} : {failure}", quote(&name));
                self.event(Severity::Warning, failure.reason.unwrap_or("FailedMount"), message);
                self.record.provisions.stale_volumes.insert(name);
            }
            // The plugin's preference is advice.
            (_, PodAction::ChooseDevices(holder, _)) => {
                self.record.provisions.chosen.insert(holder);
            }
            (Step::Start(name, _), _) if away => {
                let created = self.record.slot_mut(&name).and_then(|slot| slot.created.as_mut());
                created.into_iter().for_each(|created| created.start = Start::InDoubt);
            }
            (Step::PreStop(name, id), _) => {
                self.record.kills.get_mut(&id).into_iter().for_each(|kill| kill.hook_done = !away);
                self.container_event(&name, Severity::Warning, "FailedPreStopHook", "PreStopHook failed");
            }
            (Step::RunSandbox, _) => {
                self.event(
                    Severity::Warning,
                    "FailedCreatePodSandBox",
                    format!("Failed to create pod sandbox: {failure}"),
                );
            }
            (Step::PrepareClaims, _) => {
                let message = format!("Failed to prepare dynamic resources: {failure}");
                self.event(Severity::Warning, "FailedPrepareDynamicResources", message);
            }
            (Step::FindImage(need), _) if !away => self.image_found(need, Err(failure)),
            (Step::PullImage(need), _) => self.image_pulled(need, Err(failure), took),
            _ if away => {}
            (Step::EnsureCgroup, _) => {
                let message = format!("unable to ensure pod container exists: {failure}");
                self.event(Severity::Warning, "FailedCreatePodContainer", message);
            }
            (Step::AllocateDevices(_), _) => self.devices_refused(failure),
            (Step::Create(name, _), _) => {
                let reason = failure.reason.unwrap_or("CreateContainerError");
                if reason != "CreateContainerConfigError" {
                    // The image may have been removed since it was resolved.
                    self.record.forget_image(&name);
                }
                self.launch_failed(&name, reason, failure);
            }
            (Step::Start(name, _), _) => self.launch_failed(&name, "RunContainerError", failure),
            (Step::PostStart(name, id), _) => {
                self.container_event(&name, Severity::Warning, "FailedPostStartHook", "PostStartHook failed");
                self.record.history.incident(self.agenda.now.wall, &name, format!("postStart hook failed: {failure}"));
                let run = self.record.live_runs().find(|run| run.id == id && run.state == RunState::Running).cloned();
                if let Some(run) = run {
                    self.kill(&run, self.record.pod.termination_grace(), false, "FailedPostStartHook".into());
                    self.record
                        .slot_mut(&name)
                        .into_iter()
                        .for_each(|slot| slot.wait_with("PostStartHookError", &failure.message));
                }
            }
            (step @ (Step::Stop(..) | Step::StopSandbox(_)), _) => {
                self.event(Severity::Warning, "FailedKillPod", format!("error killing pod: cannot {step}: {failure}"));
            }
            (Step::Resize(_), _) => {
                self.event(Severity::Warning, "ResizeError", format!("Pod resize error: {failure}"))
            }
            _ => {}
        }
    }

    fn launch_failed(&mut self, container: &str, reason: &str, failure: &Failure) {
        self.record.slot_mut(container).into_iter().for_each(|slot| slot.wait_with(reason, &failure.message));
        self.container_event(container, Severity::Warning, "Failed", format!("Error: {failure}"));
    }

    /// A plugin's refusal fails a new pod, so that its controller tries elsewhere. A pod that has run keeps asking.
    fn devices_refused(&mut self, failure: &Failure) {
        if failure.kind == FailureKind::Failed && self.record.slots.iter().all(|slot| slot.latest.is_none()) {
            let message = format!("Allocate failed due to {failure}, which is unexpected");
            self.event(Severity::Warning, "UnexpectedAdmissionError", message.clone());
            let verdict = Verdict::new("UnexpectedAdmissionError", format!("Pod was rejected: {message}"));
            self.record.end(Cause::Rejected(verdict), std::time::Duration::ZERO, self.agenda.moment());
        }
    }
}
