//! W3C trace context: the span on whose behalf a task makes its calls.

use std::fmt;

tokio::task_local! {
    static CURRENT: Option<TraceParent>;
}

/// A span that is sampled. It displays as the value of the header `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace_id: u128,
    pub span_id: u64,
}

impl TraceParent {
    /// That of the innermost [`scope`](Self::scope).
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|parent| *parent).ok().flatten()
    }

    /// The tasks that `work` spawns are outside the scope.
    pub fn scope<F: Future>(parent: Option<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(parent, work)
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-01", self.trace_id, self.span_id)
    }
}
