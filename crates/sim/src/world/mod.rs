//! Everything that outlives an agent. None of it knows of the core's decisions, or of the queue of events.

pub(crate) mod api;
pub(crate) mod host;
pub(crate) mod runtime;
