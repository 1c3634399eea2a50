//! What keelet's clients and servers have in common: TLS, gRPC and rate limits. There are no tasks and no channels.

#![forbid(unsafe_code)]

pub mod authorities;
mod batched;
pub mod grpc;
mod limiter;
pub mod tls;

pub use batched::Batched;
pub use limiter::Limiter;
