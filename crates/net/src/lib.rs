//! What keelet's clients and servers have in common: URLs, DNS, TCP, TLS, a small HTTP client, gRPC and rate limits.
//!
//! It owns no channel, file or lasting task: an HTTP/2 exchange has helper tasks, and a lookup has a thread. It may not know
//! about pods or the API server.

#![forbid(unsafe_code)]

pub mod authorities;
mod batched;
pub mod fetch;
pub mod grpc;
mod limiter;
mod resolver;
mod shares;
mod status_line;
pub mod tcp;
pub mod tls;
mod trace_parent;
mod url;
mod version1;

pub use batched::Batched;
pub use limiter::Limiter;
pub use resolver::Resolver;
pub use shares::Shares;
pub use trace_parent::TraceParent;
pub use url::{Url, UrlError};
