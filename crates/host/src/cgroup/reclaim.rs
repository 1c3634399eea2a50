//! Has the kernel drop page cache, through cgroup v2's `memory.reclaim`.

use std::io::ErrorKind;

use keelet_model::Failure;

use super::{Cgroups, MemoryScope};
use crate::{blocking_io, kernel};

impl Cgroups {
    /// Frees up to `bytes`. It is no failure if there is less to free.
    pub async fn reclaim_cache(&self, scope: MemoryScope, bytes: u64) -> Result<(), Failure> {
        let file = self.of_scope(scope).and_then(|cgroup| cgroup.file("memory.reclaim"));
        let file = file.ok_or_else(|| Failure::failed("there is no cgroup to reclaim from"))?;
        blocking_io(move || {
            // Linux before 6.11 cannot be told to leave swap alone.
            let written = kernel::write(&file, format_args!("{bytes} swappiness=0")).or_else(|error| {
                if error.kind() == ErrorKind::InvalidInput { kernel::write(&file, bytes) } else { Err(error) }
            });
            written.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
        })
        .await
    }
}
