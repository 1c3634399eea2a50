//! Pull policies, pull back-off, and whether a pod may use an image that another has pulled.

use std::time::Duration;

use keelet_model::{
    Failure, WaitingReason,
    event::Severity,
    launch::{ImagePull, RegistryLogin},
    observation::Image,
    pull_access::{FoundImage, PullAccess},
    text::{duration, quote},
};

use super::{
    PodRecord, PodSync, Wait,
    step::{ImageUse, ImageUser, Step},
};
use crate::{Effect, Milestone, Moment, PodAction};

/// How often a pod that cannot pull its image looks whether someone else has put it on the node.
const RECHECK_PERIOD: Duration = Duration::from_secs(5);
/// How long a pull's own error stays in the status before `ImagePullBackOff` takes its place.
const ERROR_SHOWN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

/// How long an operation took.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) in_all: Duration,
    /// The part of it that was spent waiting for a turn.
    pub(super) queued: Duration,
}

/// What is known of whether an image is on the node.
pub(crate) enum Presence {
    /// It is not there for this pod. If it is there for some, it is `restricted` until the pod's logins have been read.
    Absent {
        checked: Moment,
        pull_failed: Option<Moment>,
        restricted: Option<Box<(Image, PullAccess)>>,
    },
    Present(Image),
}

impl PodRecord {
    fn presence(&self, image_use: &ImageUse) -> Option<&Presence> {
        self.provisions.images.iter().find(|(each, _)| each == image_use).map(|(_, presence)| presence)
    }

    fn set_presence(&mut self, image_use: ImageUse, presence: Presence) {
        self.provisions.images.retain(|(each, _)| each.user != image_use.user);
        self.provisions.images.push((image_use, presence));
    }

    /// The restricted image, if one of the logins has pulled it before. Otherwise it counts as absent from now on.
    fn unlock_image(&mut self, image_use: &ImageUse, logins: &[RegistryLogin]) -> Option<Image> {
        let (_, presence) = self.provisions.images.iter_mut().find(|(each, _)| each == image_use)?;
        let Presence::Absent { restricted, .. } = presence else { return None };
        let (image, access) = *restricted.take()?;
        logins.iter().any(|login| access.admits(&login.source)).then_some(image)
    }

    /// Whether the container's last run was of this very image. Its restart then needs no Secret from the API server.
    fn has_run_image(&self, image_use: &ImageUse, image: &Image) -> bool {
        let ImageUser::Container(name) = &image_use.user else { return false };
        let last = self.container_record(name).and_then(|container_record| container_record.latest.as_ref());
        last.is_some_and(|last| last.image_ref == image.id || image.names.contains(&last.image_ref))
    }

    /// Whether the latest try to find or pull the image failed.
    pub(super) fn has_failed_at(&self, image_use: &ImageUse) -> bool {
        match self.presence(image_use) {
            Some(Presence::Present(_)) => false,
            Some(Presence::Absent { pull_failed, .. }) => pull_failed.is_some(),
            None => self.tasks.failure(&Step::FindImage(image_use.clone())).is_some(),
        }
    }

    /// The next instance of the container resolves its image anew.
    pub(super) fn forget_image(&mut self, container: &str) {
        self.provisions
            .images
            .retain(|(image_use, _)| !matches!(&image_use.user, ImageUser::Container(name) if name == container));
        self.provisions.images.shrink_to_fit();
    }

    /// The ids of images that the pod has resolved and may not have a container of yet.
    pub(crate) fn reserved_images(&self) -> impl Iterator<Item = &str> {
        self.provisions.images.iter().filter_map(|(_, presence)| match presence {
            Presence::Present(image) if !self.lifecycle().is_stopped() => Some(image.id.as_str()),
            _ => None,
        })
    }

    pub(super) fn pull_policy(&self, image_use: &ImageUse) -> PullPolicy {
        let field = match &image_use.user {
            ImageUser::Container(name) => {
                self.pod.container(name).and_then(|(_, spec)| spec.image_pull_policy.as_deref())
            }
            ImageUser::Volume(name) => {
                let volume = self.pod.volumes().iter().find(|volume| volume.name == *name);
                volume.and_then(|volume| volume.image.as_ref()?.pull_policy.as_deref())
            }
        };
        match field {
            // The registry is likely to be as far away as the API server.
            Some("Always") if !self.runs_from_store() => PullPolicy::Always,
            Some("Never") => PullPolicy::Never,
            _ => PullPolicy::IfNotPresent,
        }
    }
}

impl PodSync<'_> {
    /// The image, once it is on the node as its policy demands. Trouble shows in the status of `container`.
    pub(super) fn ensure_image(&mut self, image_use: ImageUse, container: &str) -> Option<Image> {
        let policy = self.record.pull_policy(&image_use);
        let (find, pull) = (Step::FindImage(image_use.clone()), Step::PullImage(image_use.clone()));
        let reference = image_use.reference.clone();
        let (checked, pull_failed, is_restricted) = match self.record.presence(&image_use) {
            Some(Presence::Present(image)) => return Some(image.clone()),
            Some(Presence::Absent { checked, pull_failed, restricted }) => {
                (*checked, *pull_failed, restricted.is_some())
            }
            None => {
                if let Some(failure) = self.record.tasks.failure(&find).cloned() {
                    self.hold_container(
                        container,
                        failure.reason.unwrap_or(WaitingReason::ImageInspectError),
                        failure.message,
                    );
                }
                self.want(find, || PodAction::FindImage(reference));
                return None;
            }
        };
        let quoted = quote(&reference);
        let logins = if policy != PullPolicy::Never || is_restricted { self.take_logins(&image_use) } else { None };
        if let Some(image) = logins.as_ref().and_then(|logins| self.record.unlock_image(&image_use, logins)) {
            self.use_present_image(image_use, image.clone());
            return Some(image);
        }
        if policy == PullPolicy::Never {
            // A pod that may not use the image does not learn that it is there.
            let message = format!("Container image {quoted} is not present with pull policy of Never");
            let is_undecided = is_restricted && logins.is_none();
            if !is_undecided && self.hold_container(container, WaitingReason::ErrImageNeverPull, message.clone()) {
                self.container_event(container, Severity::Warning, "ErrImageNeverPull", message);
            }
            self.wait(Wait::Image(reference.clone()));
        } else if let Some(logins) = logins {
            let request = ImagePull { reference: reference.clone(), logins, context: self.record.sandbox_context() };
            self.want(pull.clone(), || PodAction::PullImage(Box::new(request)));
            self.container_event(container, Severity::Normal, "Pulling", format!("Pulling image {quoted}"));
        }
        if self.record.tasks.is_running(&pull) {
            return None;
        }
        if let (Some(failed), Some(failure)) = (pull_failed, self.record.tasks.failure(&pull).cloned()) {
            self.report_pull_failure(container, &quoted, failed, &failure);
        }
        if policy != PullPolicy::Always && self.outbox.due_or_wake_at(checked + RECHECK_PERIOD) {
            self.want(find, || PodAction::FindImage(reference));
        }
        None
    }

    fn report_pull_failure(&mut self, container: &str, quoted: &str, failed: Moment, failure: &Failure) {
        let reason = failure.reason.unwrap_or(WaitingReason::ErrImagePull);
        if !self.outbox.due_or_wake_at(failed + ERROR_SHOWN) {
            self.hold_container(container, reason, failure.message.clone());
        } else if self.hold_container(
            container,
            WaitingReason::ImagePullBackOff,
            format!("Back-off pulling image {quoted}: {reason}: {failure}"),
        ) {
            self.container_event(container, Severity::Normal, "BackOff", format!("Back-off pulling image {quoted}"));
        }
    }

    /// Gives the container a waiting reason. A new one also gets an event, and this says whether it was new.
    pub(super) fn hold_container(&mut self, container: &str, reason: WaitingReason, message: String) -> bool {
        let Some(container_record) =
            self.record.container_record_mut(container).filter(|container_record| !container_record.waits_with(reason))
        else {
            return false;
        };
        container_record.wait_with(reason, message);
        self.record.status_is_stale = true;
        if let Some((role, _)) = self.record.pod.container(container) {
            self.outbox.push(Effect::Milestone(Milestone::ImageUnavailable { role, reason }));
        }
        self.container_event(container, Severity::Warning, "Failed", format!("Error: {reason}"));
        true
    }

    pub(super) fn image_found(&mut self, image_use: ImageUse, found: Result<Option<FoundImage>, &Failure>) {
        let restricted = match found {
            Err(failure) => {
                let message = format!("Failed to inspect image {}: {failure}", quote(&image_use.reference));
                return self.image_event(&image_use, Severity::Warning, "InspectFailed", message);
            }
            Ok(Some(FoundImage { image, access })) if self.record.pull_policy(&image_use) != PullPolicy::Always => {
                let verification = self.node.settings.images.verification.as_ref();
                let is_open =
                    verification.is_none_or(|policy| policy.leaves_open(&image_use.reference, access.as_ref()));
                if is_open || self.record.has_run_image(&image_use, &image) {
                    return self.use_present_image(image_use, image);
                }
                access.map(|access| Box::new((image, access)))
            }
            Ok(_) => None,
        };
        let pull_failed = match self.record.presence(&image_use) {
            Some(Presence::Present(_)) => return,
            Some(Presence::Absent { pull_failed, .. }) => *pull_failed,
            None => None,
        };
        self.record
            .set_presence(image_use, Presence::Absent { checked: self.outbox.moment(), pull_failed, restricted });
    }

    fn use_present_image(&mut self, image_use: ImageUse, image: Image) {
        let mut message = format!("Container image {} already present on machine", quote(&image_use.reference));
        if self.node.settings.images.verification.is_some() {
            message += " and can be accessed by the pod";
        }
        self.image_event(&image_use, Severity::Normal, "Pulled", message);
        self.record.set_presence(image_use, Presence::Present(image));
    }

    pub(super) fn image_pulled(&mut self, image_use: ImageUse, pulled: Result<Image, &Failure>, took: Timing) {
        let (quoted, now) = (quote(&image_use.reference), self.outbox.moment());
        let history = &mut self.record.history;
        history.pulling += took.in_all.min(now.since(history.last_pull_ended));
        history.last_pull_ended = now;
        match pulled {
            Ok(image) => {
                let in_millis =
                    |time: Duration| duration(Duration::new(time.as_secs(), time.subsec_millis() * 1_000_000));
                let (pulling, in_all) = (in_millis(took.in_all.saturating_sub(took.queued)), in_millis(took.in_all));
                let size = image.size_bytes;
                let message = format!(
                    "Successfully pulled image {quoted} in {pulling} ({in_all} including waiting). Image size: {size} bytes."
                );
                self.image_event(&image_use, Severity::Normal, "Pulled", message);
                self.record.set_presence(image_use, Presence::Present(image));
            }
            Err(failure) => {
                self.image_event(
                    &image_use,
                    Severity::Warning,
                    "Failed",
                    format!("Failed to pull image {quoted}: {failure}"),
                );
                self.record.set_presence(
                    image_use,
                    Presence::Absent { checked: now, pull_failed: Some(now), restricted: None },
                );
            }
        }
    }

    fn image_event(&mut self, image_use: &ImageUse, severity: Severity, reason: &str, message: String) {
        match &image_use.user {
            ImageUser::Container(name) => self.container_event(name, severity, reason, message),
            ImageUser::Volume(_) => self.event(severity, reason, message),
        }
    }
}
