//! Finding and pulling the images of a new pod while its sandbox is made and its init containers run.
//!
//! Until a container's turn has come, nothing of this shows in its status, and nothing is tried twice.

use std::time::Duration;

use keelet_model::{ContainerSpec, Role};

use super::{
    PodSync,
    container_record::ContainerRecord,
    images::PullPolicy,
    step::{ImageUse, Step},
};
use crate::Moment;

/// A tag can move. What was resolved longer than this before a container's turn is resolved again.
const SHELF_LIFE: Duration = Duration::from_secs(30);

/// Whether a container's image is being fetched ahead of its turn.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PullAhead {
    #[default]
    NotBegun,
    Since(Moment),
    /// The container's turn has come.
    Over,
}

impl PodSync<'_> {
    pub(super) fn pull_ahead(&mut self) {
        let record = &*self.record;
        let awaits_turn = |each: &ContainerRecord| each.pull_ahead != PullAhead::Over && each.latest.is_none();
        if !record.container_records.iter().any(awaits_turn) {
            return;
        }
        let has_begun = record.container_records.iter().any(|each| each.pull_ahead != PullAhead::NotBegun);
        let passed = match record.sandbox() {
            Some(sandbox) => record.passed_in(sandbox),
            None if has_begun || record.tasks.is_running(&Step::RunSandbox) => 0,
            None => return,
        };
        let mut uses: Vec<(String, ImageUse)> = Vec::new();
        for (_, container) in record.pod.containers().skip(passed).filter(|(role, _)| *role != Role::Ephemeral) {
            let image_use = ImageUse::by(container);
            let is_covered = uses.iter().any(|(_, earlier)| earlier.reference == image_use.reference);
            if !is_covered || record.pull_policy(&image_use) == PullPolicy::Always {
                uses.push((container.name.clone(), image_use));
            }
        }
        // With few pulls at a time, one pod's later images must not queue ahead of another pod's first.
        uses.truncate(self.node.settings.images.parallel_pulls);
        uses.retain(|(name, image_use)| {
            record.container_record(name).is_some_and(awaits_turn)
                && record.pull_policy(image_use) != PullPolicy::Never
                && !record.has_failed_at(image_use)
        });
        for (name, image_use) in uses {
            if let Some(container_record) = self.record.container_record_mut(&name)
                && container_record.pull_ahead == PullAhead::NotBegun
            {
                container_record.pull_ahead = PullAhead::Since(self.outbox.moment());
            }
            self.ensure_image(image_use, &name);
        }
    }

    /// The container's turn has come. Forgets what may no longer be true of its image.
    pub(super) fn end_pull_ahead(&mut self, container: &ContainerSpec) {
        let Some(container_record) = self.record.container_record_mut(&container.name) else { return };
        let PullAhead::Since(began) = std::mem::replace(&mut container_record.pull_ahead, PullAhead::Over) else {
            return;
        };
        let image_use = ImageUse::by(container);
        let (find, pull) = (Step::FindImage(image_use.clone()), Step::PullImage(image_use.clone()));
        // An init container may have been what loads the image, or opens the way to its registry.
        let follows_init = self
            .record
            .pod
            .containers()
            .next()
            .is_some_and(|(role, first)| role != Role::App && first.name != container.name);
        let is_outdated =
            self.outbox.moment().since(began) > SHELF_LIFE || (follows_init && self.record.has_failed_at(&image_use));
        if is_outdated && !self.record.tasks.is_running(&pull) {
            self.record.forget_image(&container.name);
            self.record.tasks.abort(&find, self.outbox);
            self.record.tasks.abort(&pull, self.outbox);
        }
    }
}
