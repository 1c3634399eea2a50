//! Container logs.

#![forbid(unsafe_code)]

mod record;
mod tail;

pub use record::Output;
pub use tail::tail_for_message;
