//! A model world that drives the real core in virtual time, and a referee that holds it to keelet's promises. It is
//! never shipped, and has no tasks or channels: a run is one thread, and a function of its seed.
//!
//! `world` is what outlives an agent: the runtime, the API server and the host. `calls` gives each of the core's
//! operations its three moments (issued, applied, acknowledged), and `execute` says what applying it does. `script` is
//! what users and bad luck can do, and `random` does those things by seed. `referee` checks safety as things happen,
//! and `liveness` checks the end.

#![forbid(unsafe_code)]
#![allow(clippy::panic, clippy::expect_used, reason = "a mistake in a script should stop its test")]

mod agent;
mod calls;
mod execute;
mod liveness;
mod random;
mod referee;
mod script;
mod sim;
mod spec;
#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

pub use self::{
    calls::Fate,
    random::{replay, run_seed, run_seeds},
    referee::{Promise, Violation},
    sim::{Setup, Sim},
    world::runtime::Flavour,
};

const MIB: u64 = 1 << 20;
const GPU: &str = "example.com/gpu";

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
