//! The executors do not know one another. Each names what it needs in a trait, and these join them up.

mod core;
mod runtime;

pub(crate) use self::{
    core::{Reports, WatchedCore},
    runtime::{Disks, Streams},
};
