//! What the node says of itself: its capacity and allocatable, and the rest of the Node's status.
//!
//! It owns no task, channel or file, and may not do I/O. The agent and `keeletctl doctor` give it the configuration
//! and what they have read of the machine, and the API client writes the result.

#![forbid(unsafe_code)]

mod capacity;
mod report;

pub use self::{capacity::Capacity, report::NodeStatus};
