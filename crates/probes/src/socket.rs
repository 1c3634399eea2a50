//! The TCP probe.

use std::time::Duration;

use keelet_model::{Failure, probe::ProbeResult};
use keelet_net::tcp::{Address, Dialer};
use tokio::io::AsyncWriteExt;

use crate::unless_exhausted;

pub(crate) async fn probe(dialer: Dialer<'_>, address: &Address, timeout: Duration) -> Result<ProbeResult, Failure> {
    Ok(match tokio::time::timeout(timeout, dialer.connect(address)).await {
        Ok(Ok(mut stream)) => {
            // With a FIN ahead of the reset, the application reads a plain end of file and logs no error.
            let _ = stream.shutdown().await;
            ProbeResult::Passed
        }
        Ok(Err(error)) => ProbeResult::Failed(unless_exhausted(error)?.to_string()),
        Err(_) => ProbeResult::Failed(format!("dial tcp {address}: i/o timeout")),
    })
}
