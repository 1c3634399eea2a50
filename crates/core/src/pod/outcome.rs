//! How a record takes in the end of an operation.

use keelet_model::{
    Failure, FailureKind, Peer, Pod, WaitingReason, event::Severity, observation::InstanceState, release::Releases,
    text::quote,
};

use super::{
    PodSync,
    container_record::Start,
    images::Timing,
    lifecycle::{Cause, Termination},
    step::Step,
};
use crate::{OpId, Outcome, PodAction, tasks::Finished};

/// The releases whose `Created` and `Started` events leave the container's name to their field path.
const TERSE_EVENTS: Releases = Releases::since(35);

impl PodSync<'_> {
    /// `pod` is the spec that the operation was given, which the record may have moved on from.
    pub(crate) fn finish(mut self, op: OpId, pod: &Pod, action: PodAction, result: Result<Outcome, Failure>) {
        let now = self.outbox.moment();
        let result = result.and_then(|outcome| self.record.check_memory_limit(&action, outcome));
        let Some(Finished { key: step, started, queued_for, is_new_failure }) =
            self.record.tasks.finish(op, now, result.as_ref().err())
        else {
            return;
        };
        if let (PodAction::CreateContainer { launch, .. }, Ok(Outcome::Created(id))) = (&action, &result) {
            self.record.observe_creation(pod, launch, id, started, self.outbox.now);
        } else if step.changes_runtime() {
            self.record.freshness.invalidate();
        }
        self.record.status_is_stale |= match step {
            Step::Probe(..)
            | Step::WriteCheckpoint
            | Step::WatchObjects
            | Step::DigestConfig
            | Step::Store
            | Step::Unstore => false,
            // These show in the status only by their failure, or through the inspection that follows.
            Step::RunSandbox | Step::Start(..) | Step::Remove(..) | Step::RemoveSandbox(_) => result.is_err(),
            Step::SetUpVolume(_) | Step::ReadEnvSources(_) | Step::FindLogins(_) => result.is_err(),
            Step::TearDownVolumes | Step::RemoveCgroup | Step::RemoveFiles | Step::DeleteObject => false,
            _ => true,
        };
        self.record.note_span(&step, started, now, result.is_ok());
        let took = Timing { in_all: now.since(started), queued: queued_for };
        match result {
            Ok(outcome) => self.succeeded(step, pod, action, outcome, took),
            Err(failure) => {
                // An absent runtime or API server is logged once for the node, not once for each pod.
                let is_outage = failure.is_away(Peer::Runtime) || failure.is_away(Peer::ApiServer);
                if is_new_failure && !is_outage {
                    tracing::warn!(pod = %pod.full_name(), error = failure.message, "cannot {step}");
                }
                self.failed(step, action, &failure, took);
            }
        }
    }

    fn succeeded(&mut self, step: Step, pod: &Pod, action: PodAction, outcome: Outcome, took: Timing) {
        let is_terse = TERSE_EVENTS.contains(self.node.settings.release);
        let record = &mut *self.record;
        match (step, action, outcome) {
            (_, PodAction::Inspect { .. }, Outcome::Observed(observation)) => {
                record.observe(observation, self.outbox.now)
            }
            (_, PodAction::EnsureCgroup(limits), _) => {
                let was_resized = record.provisions.cgroup.replace(limits).is_some();
                record.provisions.resize_unannounced |= was_resized;
            }
            (Step::AllocateUserIds, _, Outcome::UserIds(range)) => record.provisions.id_range = Some(range),
            (Step::ReleaseUserIds, ..) => record.released.user_ids = true,
            (Step::ReadRuntimeClass, _, Outcome::RuntimeHandler(handler)) => {
                record.provisions.runtime_handler = Some(handler)
            }
            (Step::WatchObjects, ..) => record.provisions.objects_watched = true,
            (read @ Step::ReadEnvSources(_), _, outcome @ Outcome::EnvSources(_))
            | (read @ Step::MeasureMemory(_), _, outcome @ Outcome::WorkingSet(_))
            | (read @ Step::FindLogins(_), _, outcome @ Outcome::Logins(_)) => {
                record.finish_read(read, outcome, self.outbox.moment());
            }
            (Step::DigestConfig, _, Outcome::ConfigDigests(digests)) => self.config_read(digests),
            (Step::Signal(name, _), PodAction::SignalContainer { attempt, signal, config, .. }, _) => {
                record.config.note_applied(&name, attempt, config);
                let message = format!("Container {name} configuration changed, sent {}", signal.name());
                self.container_event(&name, Severity::Normal, "Signalled", message);
            }
            (Step::Unstore, ..) => record.offline.note_removed(),
            (Step::ResizeSandbox | Step::Store, ..) => {}
            (_, PodAction::SetUpVolume { name }, Outcome::Volume(volume)) => {
                record.provisions.set_volume(name, volume);
            }
            (_, PodAction::PrepareClaims { .. }, Outcome::Claims(claims)) => record.provisions.claims = Some(claims),
            (_, PodAction::ChooseDevices(holder, _), Outcome::Preferred(devices)) => {
                self.placer.prefer(&holder, &devices);
                record.provisions.chosen.insert(holder);
            }
            (_, PodAction::AllocateDevices(holder, _), Outcome::Granted(grants)) => {
                self.placer.allocated(&holder, *grants)
            }
            (Step::FindImage(image_use), _, Outcome::FoundImage(found)) => self.image_found(image_use, Ok(found)),
            (Step::PullImage(image_use), _, Outcome::Image(image)) => self.image_pulled(image_use, Ok(image), took),
            (_, PodAction::CreateContainer { launch, .. }, _) => {
                record.forget_image(&launch.name);
                record.actuated(pod, &launch.name, launch.grants.placement);
                let name = &launch.name;
                let message = if is_terse { "Container created".into() } else { format!("Created container: {name}") };
                self.container_event(name, Severity::Normal, "Created", message);
            }
            (_, PodAction::StartContainer { name, .. }, _) => {
                let message = if is_terse { "Container started".into() } else { format!("Started container {name}") };
                self.container_event(&name, Severity::Normal, "Started", message);
            }
            (_, PodAction::ResizeContainer { name, placement, .. }, _) => record.actuated(pod, &name, placement),
            (Step::Move(name), PodAction::MoveContainer { placement, .. }, _) => {
                if let Some(container_record) = record.container_record_mut(&name) {
                    container_record.placement = Some(placement);
                }
            }
            (Step::PostStart(name, _), ..) => {
                if let Some(container_record) = record.container_record_mut(&name) {
                    container_record.post_start = None;
                }
            }
            (Step::PreStop(_, id), ..) => {
                if let Some(kill) = record.kills.get_mut(&id) {
                    kill.hook_done = true;
                }
            }
            (Step::Stop(_, id), ..) => {
                if let Some(kill) = record.kills.get_mut(&id) {
                    kill.confirmed = true;
                }
            }
            (_, PodAction::Probe { target, kind }, Outcome::Probed(result)) => self.probed(&target, kind, Ok(result)),
            (Step::StopSandbox(id), ..) => {
                record.stopped_sandboxes.insert(id);
            }
            (Step::TearDownVolumes, ..) => record.released.volumes = true,
            (Step::UnprepareClaims, ..) => record.released.claims = true,
            (Step::RemoveCgroup, ..) => record.released.cgroup.succeed(),
            (Step::RemoveFiles, ..) => record.released.files.succeed(),
            (_, PodAction::WriteCheckpoint(checkpoint), _) => record.checkpoint = Some(checkpoint),
            (_, PodAction::WriteStatus { object, new, .. }, outcome) => record.status_written(&object, new, outcome),
            (_, PodAction::DeleteObject(object), _) => record.object_deleted(&object, self.outbox.moment()),
            // The next inspection, or the watch, shows what these did.
            (Step::RunSandbox | Step::RemoveSandbox(_) | Step::Remove(..) | Step::CreateMirror, ..) => {}
            (step, ..) => tracing::error!(pod = %pod.full_name(), "a bug: the wrong kind of outcome came of: {step}"),
        }
    }

    fn failed(&mut self, step: Step, action: PodAction, failure: &Failure, took: Timing) {
        let away = failure.kind == FailureKind::Unavailable;
        match (step, action) {
            (Step::Inspect, _) => self.record.freshness.hint(self.outbox.moment()),
            (_, PodAction::Probe { target, kind }) => self.probed(&target, kind, Err(failure)),
            (Step::DigestConfig, _) => self.record.config.invalidate(),
            (Step::Store | Step::Unstore, _) => self.record.offline.note_doubt(),
            (step @ Step::Signal(..), _) => {
                self.event(Severity::Warning, "FailedSignal", format!("Cannot {step}: {failure}"))
            }
            (Step::SetUpVolume(name), _) => {
                let message = format!("MountVolume.SetUp failed for volume {} : {failure}", quote(&name));
                self.event(Severity::Warning, "FailedMount", message);
                self.record.provisions.stale_volumes.insert(name);
                if let Some(reason @ WaitingReason::VolumeAttachmentLimitExceeded) = failure.reason {
                    self.reject_if_new(&reason.to_string(), failure.message.clone());
                }
            }
            // The plugin's preference is only advice, so the pod goes on without it.
            (_, PodAction::ChooseDevices(holder, _)) => {
                self.record.provisions.chosen.insert(holder);
            }
            (Step::Start(name, _), _) if away => {
                let created = self
                    .record
                    .container_record_mut(&name)
                    .and_then(|container_record| container_record.created.as_mut());
                if let Some(created) = created {
                    created.start = Start::InDoubt;
                }
            }
            (Step::PreStop(name, id), _) => {
                // A hook that could not be run is tried again. One that ran and failed is not.
                if let Some(kill) = self.record.kills.get_mut(&id) {
                    kill.hook_done = !away;
                }
                self.container_event(&name, Severity::Warning, "FailedPreStopHook", "PreStopHook failed");
            }
            (Step::ReadEnvSources(name), _) => {
                self.launch_failed(&name, WaitingReason::CreateContainerConfigError, failure);
            }
            (Step::RunSandbox | Step::ReadRuntimeClass | Step::AllocateUserIds, _) => {
                // The RuntimeClass may have been made anew, with a handler that works.
                self.record.provisions.runtime_handler = None;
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
            (Step::FindImage(image_use), _) if !away => self.image_found(image_use, Err(failure)),
            (Step::PullImage(image_use), _) => self.image_pulled(image_use, Err(failure), took),
            _ if away => {}
            (Step::EnsureCgroup, _) => {
                let message = format!("unable to ensure pod container exists: {failure}");
                self.event(Severity::Warning, "FailedCreatePodContainer", message);
            }
            (Step::AllocateDevices(_), _) if failure.kind == FailureKind::Failed => {
                let message = format!("Allocate failed due to {failure}, which is unexpected");
                self.reject_if_new("UnexpectedAdmissionError", message);
            }
            (Step::Create(name, _), _) => {
                let reason = failure.reason.unwrap_or(WaitingReason::CreateContainerError);
                if reason != WaitingReason::CreateContainerConfigError {
                    // The image may have been removed since it was resolved.
                    self.record.forget_image(&name);
                }
                self.launch_failed(&name, reason, failure);
            }
            (Step::Start(name, _), _) => self.launch_failed(&name, WaitingReason::RunContainerError, failure),
            (Step::PostStart(name, id), _) => {
                self.container_event(&name, Severity::Warning, "FailedPostStartHook", "PostStartHook failed");
                self.record.history.incident(self.outbox.now.wall, &name, format!("postStart hook failed: {failure}"));
                let instance = self
                    .record
                    .live_instances()
                    .find(|instance| instance.id == id && instance.state == InstanceState::Running)
                    .cloned();
                if let Some(instance) = instance {
                    self.kill(&instance, self.record.pod.termination_grace(), false, "FailedPostStartHook".into());
                    if let Some(container_record) = self.record.container_record_mut(&name) {
                        container_record.wait_with(WaitingReason::PostStartHookError, &failure.message);
                    }
                }
            }
            (step @ (Step::Stop(..) | Step::StopSandbox(_)), _) => {
                self.event(Severity::Warning, "FailedKillPod", format!("error killing pod: cannot {step}: {failure}"));
            }
            (Step::Resize(_) | Step::MeasureMemory(_), _) => {
                self.event(Severity::Warning, "ResizeError", format!("Pod resize error: {failure}"))
            }
            _ => {}
        }
    }

    fn launch_failed(&mut self, container: &str, reason: WaitingReason, failure: &Failure) {
        if let Some(container_record) = self.record.container_record_mut(container) {
            container_record.wait_with(reason, &failure.message);
        }
        self.container_event(container, Severity::Warning, "Failed", format!("Error: {failure}"));
    }

    /// A plugin's refusal fails a new pod, so that its controller tries elsewhere. A pod that has run keeps asking.
    fn reject_if_new(&mut self, reason: &str, message: String) {
        if self.record.container_records.iter().all(|container_record| container_record.latest.is_none()) {
            let termination = Termination::rejection(reason, format!("Pod was rejected: {message}"));
            self.event(Severity::Warning, reason, message);
            self.record.end(Cause::Rejected(termination), std::time::Duration::ZERO, self.outbox.moment());
        }
    }
}
