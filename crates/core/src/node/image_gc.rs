//! Which images the node reports, and which it collects.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelet_model::{
    api,
    event::{Event, Severity},
    observation::Image,
    usage::Filesystem,
};

use super::NodeTask;
use crate::{Core, Effect, ImageSettings, Milestone, Moment, NodeAction, pod::PodRecord};

const LIST_PERIOD: Duration = Duration::from_secs(60);
/// The wait after a pull, which lets a burst of them share one listing.
const AFTER_PULL: Duration = Duration::from_secs(2);
const PRUNE_PERIOD: Duration = Duration::from_secs(3600);
const MOST_NAMES: usize = 5;

/// The ids of images to remove, last first, each with the reason: `age` or `space`.
type RemovalQueue = Vec<(String, &'static str)>;

#[derive(Default)]
pub(crate) struct Images {
    known: Option<BTreeMap<String, Known>>,
    list_at: Moment,
    prune_at: Moment,
    to_remove: RemovalQueue,
    /// The ids of images that containers were made from, perhaps too late for the next listing to show.
    just_used: BTreeSet<String>,
    reclaim: Reclaim,
    /// The node's status lists these.
    pub(super) reported: Vec<api::ContainerImage>,
}

/// The removal of every unused image, which disk pressure tries before it evicts a pod.
#[derive(Clone, Copy, Default, PartialEq)]
enum Reclaim {
    #[default]
    Idle,
    Listing,
    Removing,
}

#[derive(Clone, Copy)]
struct Known {
    /// `None` if it was there before this agent.
    appeared: Option<Moment>,
    last_used: Option<Moment>,
}

impl Images {
    pub(crate) fn expect_change(&mut self, now: Moment) {
        self.list_at = self.list_at.min(now + AFTER_PULL);
    }

    pub(crate) fn note_use(&mut self, id: &str) {
        self.to_remove.retain(|(each, _)| each != id);
        self.just_used.insert(id.to_owned());
    }

    pub(super) fn begin_reclaim(&mut self) {
        self.reclaim = Reclaim::Listing;
        self.list_at = Moment::default();
    }

    pub(super) fn give_up_reclaim(&mut self) {
        self.reclaim = Reclaim::Idle;
    }

    pub(super) fn is_reclaiming(&self) -> bool {
        self.reclaim == Reclaim::Listing || (self.reclaim == Reclaim::Removing && !self.to_remove.is_empty())
    }
}

impl Core {
    pub(super) fn garbage_collect_images(&mut self) {
        if self.health.runtime_problem().is_some() {
            return self.node.images.give_up_reclaim();
        }
        if self.settings.images.verification.is_some()
            && self.outbox.due_or_wake_at(self.node.images.prune_at)
            && self.want(NodeTask::PrunePullRecords, || NodeAction::PrunePullRecords)
        {
            self.node.images.prune_at = self.outbox.moment() + PRUNE_PERIOD;
        }
        // A pod may have come to need an image since it was chosen.
        if !self.node.images.to_remove.is_empty() {
            let reserved: BTreeSet<_> = self.records.iter().flat_map(PodRecord::reserved_images).collect();
            self.node.images.to_remove.retain(|(id, _)| !reserved.contains(id.as_str()));
        }
        if let Some((id, _)) = self.node.images.to_remove.last().cloned() {
            self.want(NodeTask::RemoveImage(id.clone()), || NodeAction::RemoveImage(id));
        } else if self.node.eviction.usage.is_some() && self.outbox.due_or_wake_at(self.node.images.list_at) {
            self.want(NodeTask::ListImages, || NodeAction::ListImages);
        }
    }

    pub(super) fn images_listed(&mut self, mut images: Vec<Image>, in_use: &BTreeSet<String>) {
        let (now, state) = (self.outbox.moment(), &mut self.node.images);
        let reserved: BTreeSet<_> = self.records.iter().flat_map(PodRecord::reserved_images).collect();
        let just_used = std::mem::take(&mut state.just_used);
        let is_used = |image: &Image| {
            reserved.contains(&*image.id)
                || just_used.contains(&image.id)
                || in_use.contains(&image.id)
                || image.names.iter().any(|name| in_use.contains(name))
        };
        let note = |image: &Image| {
            let new = Known { appeared: state.known.as_ref().map(|_| now), last_used: None };
            let known = state.known.as_ref().and_then(|known| known.get(&image.id)).copied().unwrap_or(new);
            (image.id.clone(), Known { last_used: if is_used(image) { Some(now) } else { known.last_used }, ..known })
        };
        let known: BTreeMap<_, _> = images.iter().map(note).collect();

        let unused = images.iter().filter(|image| !image.pinned && !is_used(image));
        let unused = unused.filter_map(|image| Some((image, *known.get(&image.id)?))).collect();
        let filesystem = self.node.eviction.usage.as_ref().and_then(|usage| usage.image_fs);
        let excess = filesystem.map_or(0, |filesystem| excess(filesystem, &self.settings.images));
        let wanted = if state.reclaim == Reclaim::Listing { u64::MAX } else { excess };
        let (to_remove, freed) = choose(unused, wanted, &self.settings.images, now);
        if freed < excess {
            let message = format!(
                "Failed to garbage collect required amount of images. Attempted to free {excess} bytes, but only found {freed} bytes eligible to free."
            );
            self.outbox.event(Event::about_node(Severity::Warning, "FreeDiskSpaceFailed", message));
        }
        state.reclaim = if state.reclaim == Reclaim::Listing { Reclaim::Removing } else { Reclaim::Idle };
        state.known = Some(known);
        state.to_remove = to_remove;
        state.list_at = now + LIST_PERIOD;

        images.sort_by_key(|image| (Reverse(image.size_bytes), image.id.clone()));
        let listed = images.into_iter().take(self.settings.images.reported).map(|image| api::ContainerImage {
            names: Some(image.names.into_iter().take(MOST_NAMES).collect()),
            size_bytes: image.size_bytes.try_into().ok(),
        });
        state.reported = listed.collect();
    }

    /// One that could not be removed is considered again at the next listing.
    pub(super) fn image_removed(&mut self, id: &str, succeeded: bool) {
        let removed = self.node.images.to_remove.pop_if(|(each, _)| each == id);
        if let Some((_, reason)) = removed
            && succeeded
        {
            tracing::info!(image = id, reason, "removed an unused image");
            self.outbox.push(Effect::Milestone(Milestone::ImageCollected { reason }));
            self.node.images.expect_change(self.outbox.moment());
            self.node.eviction.measure_soon();
        }
    }
}

/// The bytes to free, if the filesystem is past the high threshold.
fn excess(filesystem: Filesystem, settings: &ImageSettings) -> u64 {
    let (available, capacity) = (u128::from(filesystem.bytes.available), u128::from(filesystem.bytes.capacity));
    let free_at = |percent: u64| capacity * u128::from(100_u64.saturating_sub(percent)) / 100;
    if settings.high_percent >= 100 || available > free_at(settings.high_percent) {
        return 0;
    }
    free_at(settings.low_percent).saturating_sub(available).try_into().unwrap_or(u64::MAX)
}

/// The images past their maximum age, then the least recently used until `wanted` bytes are freed.
fn choose(mut unused: Vec<(&Image, Known)>, wanted: u64, settings: &ImageSettings, now: Moment) -> (RemovalQueue, u64) {
    unused.sort_by_key(|(_, known)| (known.last_used, known.appeared));
    let (mut to_remove, mut freed) = (Vec::new(), 0_u64);
    for (image, known) in unused {
        let idle = now.since(known.last_used.or(known.appeared).unwrap_or_default());
        let expired = settings.max_age.is_some_and(|most| idle > most);
        let mature = known.appeared.is_none_or(|appeared| now.since(appeared) >= settings.min_age);
        if expired || (mature && freed < wanted) {
            to_remove.insert(0, (image.id.clone(), if expired { "age" } else { "space" }));
            freed = freed.saturating_add(image.size_bytes);
        }
    }
    (to_remove, freed)
}

#[cfg(test)]
mod tests {
    use keelet_model::usage::Supply;

    use super::*;
    use crate::{CoreSettings, time::seconds};

    #[test]
    fn collection_starts_at_the_high_threshold_and_aims_for_the_low_one() {
        let full = |available| Filesystem { bytes: Supply { available, capacity: 1000 }, ..Default::default() };
        assert_eq!(
            [151, 150, 0].map(|available| excess(full(available), &CoreSettings::default().images)),
            [0, 50, 200]
        );
    }

    #[test]
    fn the_least_recently_used_go_first_and_young_ones_stay() {
        let image = |id: &str| Image { id: id.into(), size_bytes: 10, ..Default::default() };
        let (recent, old, never, young) = (image("recent"), image("old"), image("never"), image("young"));
        let at = |second: i32| Some(Moment(seconds(second)));
        let unused = vec![
            (&recent, Known { appeared: None, last_used: at(900) }),
            (&old, Known { appeared: None, last_used: at(100) }),
            (&never, Known { appeared: at(1), last_used: None }),
            (&young, Known { appeared: at(990), last_used: None }),
        ];
        let mut settings = CoreSettings::default().images;
        let now = Moment(seconds(1000));
        assert_eq!(
            choose(unused.clone(), 15, &settings, now),
            (vec![("old".into(), "space"), ("never".into(), "space")], 20)
        );
        assert_eq!(choose(unused.clone(), u64::MAX, &settings, now).1, 30);
        settings.max_age = Some(seconds(950));
        assert_eq!(choose(unused, 0, &settings, now).0, [("never".to_owned(), "age")]);
    }
}
