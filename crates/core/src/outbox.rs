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

    /// Whether `moment` has come. If it has not, whoever is being decided for is woken when it does.
    pub(crate) fn due_or_wake_at(&mut self, moment: Moment) -> bool {
        let reached = moment <= self.now.moment;
        if !reached {
            self.wake_at = Some(self.wake_at.map_or(moment, |earlier| earlier.min(moment)));
        }
        reached
    }

    /// The earliest moment that was asked about in vain since the last call.
    pub(crate) fn take_wake(&mut self) -> Option<Moment> {
        self.wake_at.take()
    }
}
