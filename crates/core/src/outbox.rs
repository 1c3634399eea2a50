//! Where decisions go: the queue of effects, and the time at which to decide again.

use std::{collections::VecDeque, time::Duration};

use keelet_model::event::Event;

use crate::{Effect, Moment, Now, Op, OpId, Work};

#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) now: Now,
    effects: VecDeque<Effect>,
    started: u64,
    wake_at: Option<Moment>,
}

impl Outbox {
    pub(crate) fn moment(&self) -> Moment {
        self.now.moment
    }

    pub(crate) fn push(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub(crate) fn pop(&mut self) -> Option<Effect> {
        let effect = self.effects.pop_front();
        if effect.is_none() {
            self.effects.shrink_to(8);
        }
        effect
    }

    pub(crate) fn event(&mut self, event: Event) {
        self.push(Effect::Event(event));
    }

    pub(crate) fn start(&mut self, work: Work, timeout: Duration) -> OpId {
        self.started += 1;
        let id = OpId(self.started);
        self.push(Effect::Start(Box::new(Op { id, timeout, work })));
        id
    }

    /// Has the pod that is being synced, or the node, synced again at `moment` at the latest.
    pub(crate) fn wake_at(&mut self, moment: Moment) {
        self.wake_at = Some(self.wake_at.map_or(moment, |earlier| earlier.min(moment)));
    }

    /// Whether `moment` has come. If it has not, this calls [`Self::wake_at`], so that no wait can lack its timer.
    #[must_use]
    pub(crate) fn due_or_wake_at(&mut self, moment: Moment) -> bool {
        let is_due = moment <= self.now.moment;
        if !is_due {
            self.wake_at(moment);
        }
        is_due
    }

    /// The earliest wake-up that was asked for since the last call.
    pub(crate) fn take_wake(&mut self) -> Option<Moment> {
        self.wake_at.take()
    }
}
