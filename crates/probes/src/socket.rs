//! The TCP probe.

use std::time::Duration;

use keelet_model::{Failure, probe::ProbeResult};
use keelet_net::tcp::{Address, Dialer};

use crate::unless_exhausted;

pub(crate) async fn probe(dialer: Dialer<'_>, address: &Address, timeout: Duration) -> Result<ProbeResult, Failure> {
    Ok(match tokio::time::timeout(timeout, dialer.connect(address)).await {
        Ok(Ok(_stream)) => ProbeResult::Passed,
        Ok(Err(error)) => ProbeResult::Failed(unless_exhausted(error)?.to_string()),
        Err(_) => ProbeResult::Failed(format!("dial tcp {address}: i/o timeout")),
    })
}
