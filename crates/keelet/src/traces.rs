//! Keeps each pod's trace in step with what the core says that the pod is going through.

use keelet_core::{Core, Op, Work};
use keelet_model::PodUid;
use keelet_traces::{Span, Tracer};

pub(crate) struct Traces(pub(crate) Tracer);

impl Traces {
    /// Call it whenever the pod may have begun or finished starting or stopping.
    pub(crate) fn follow(&mut self, core: &Core, uid: &PodUid) {
        match core.transition(uid) {
            Some((pod, transition)) => self.0.enter(pod, transition.into()),
            None => self.0.leave(uid),
        }
    }

    /// `None` if the operation is no part of a trace.
    pub(crate) fn span(&mut self, core: &Core, op: &Op) -> Option<Span> {
        let Work::Pod(pod, _) = &op.work else { return None };
        let (name, description) = core.step(pod.uid(), op.id)?;
        self.follow(core, pod.uid());
        self.0.span(pod, name, &description)
    }
}
