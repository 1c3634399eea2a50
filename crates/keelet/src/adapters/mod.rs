//! The executors do not know one another. Each names what it needs in a trait, and these join them up.

mod cluster;
mod core;
mod runtime;

pub(crate) use self::{
    cluster::ApiReviews,
    core::Reports,
    runtime::{Disks, Streams},
};
