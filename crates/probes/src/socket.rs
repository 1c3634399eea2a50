//! The TCP probe.

use std::time::Duration;

use keelet_model::probe::ProbeResult;
use keelet_net::tcp::{self, Address};
use tokio::io::AsyncWriteExt;

pub(crate) async fn probe(address: &Address, timeout: Duration) -> ProbeResult {
    match tokio::time::timeout(timeout, tcp::connect(address)).await {
        Ok(Ok(mut stream)) => {
            // With a FIN ahead of the reset, the application reads a plain end of file and logs no error.
            let _ = stream.shutdown().await;
            ProbeResult::Passed
        }
        Ok(Err(error)) => ProbeResult::Failed(error.to_string()),
        Err(_) => ProbeResult::Failed(format!("dial tcp {address}: i/o timeout")),
    }
}
