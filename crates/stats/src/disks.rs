//! The node's filesystems.

use std::path::Path;

use keelet_host::fs;
use keelet_model::usage::Filesystem;

use crate::{RuntimeFilesystem, RuntimeFilesystems, Stats};

pub(crate) struct Disks {
    pub(crate) node: Option<Filesystem>,
    pub(crate) images: Option<Filesystem>,
    pub(crate) containers: Option<Filesystem>,
}

impl Stats {
    /// A filesystem that hangs costs only its own figures.
    pub(crate) async fn disks(&self, runtime: &RuntimeFilesystems) -> Disks {
        let of_runtime = async |place: &Option<RuntimeFilesystem>| self.filesystem(&place.as_ref()?.mount_point).await;
        let (node, images) = tokio::join!(self.filesystem(&self.0.settings.root_dir), of_runtime(&runtime.images));
        let containers =
            if runtime.containers == runtime.images { images } else { of_runtime(&runtime.containers).await };
        Disks { node, images, containers }
    }

    async fn filesystem(&self, path: &Path) -> Option<Filesystem> {
        let name = path.to_string_lossy();
        let path = path.to_owned();
        self.0.threads.filesystems.run(&name, &name, move || fs::filesystem(&path)).await.ok()?.ok()
    }
}
