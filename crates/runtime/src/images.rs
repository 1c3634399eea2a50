//! Finds, pulls, lists and removes images, and measures what they and containers take on the disk.

mod credentials;
mod docker_config;
mod providers;
mod pulls;
mod records;
mod reference;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use keelet_model::{
    ContainerId, Failure, Pod, WaitingReason,
    observation::Image,
    pull_access::FoundImage,
    usage::{ContainerStats, DiskUsage, RuntimeFilesystem, RuntimeFilesystems},
};

use self::reference::Reference;
pub(crate) use self::{providers::Providers, pulls::Pulls, records::PullRecords};
use crate::{
    Runtime, cri,
    rpc::{self, found},
};

impl Runtime {
    /// `image` is the name as the pod's spec has it. `None` if it is not on the node.
    pub async fn find_image(&self, pod: &Pod, image: &str) -> Result<Option<FoundImage>, Failure> {
        let spec = spec(pod, &Reference::parse(image)?, image);
        let found = async {
            let Some(found) = self.image_status(spec).await? else { return Ok(None) };
            let (reference, asked) = (image.to_owned(), found.clone());
            let access = self.with_pull_records(move |records| records.access(&reference, &asked)).await?;
            Ok(Some(FoundImage { image: found, access }))
        };
        found.await.map_err(|failure: Failure| {
            failure
                .context(format_args!("Failed to inspect image {image:?}"))
                .with_reason(WaitingReason::ImageInspectError)
        })
    }

    /// Every image on the node.
    pub async fn images(&self) -> Result<Vec<Image>, Failure> {
        let reply: cri::ListImagesResponse = self.0.images.call(rpc::LIST_IMAGES, &()).await?;
        Ok(reply.images.into_iter().map(image).collect())
    }

    /// Removes the records of images that are gone, and settles those of pulls whose end was never heard of.
    pub async fn prune_pull_records(&self) -> Result<(), Failure> {
        let listed_at = SystemTime::now();
        let images = self.images().await?;
        self.with_pull_records(move |records| records.prune(&images, listed_at, pulls::PULL_TIMEOUT)).await
    }

    /// One that is unknown has been removed.
    pub async fn remove_image(&self, id: &str) -> Result<(), Failure> {
        let request = cri::ImageRequest { image: Some(by_id(id)) };
        found::<()>(self.0.images.call(rpc::REMOVE_IMAGE, &request).await)?;
        Ok(())
    }

    /// The ids of the images that some container was made from, or mounts.
    pub async fn images_in_use(&self) -> Result<BTreeSet<String>, Failure> {
        let listing: cri::BriefImageUsers = self.0.runtime.call(rpc::LIST_CONTAINERS, &()).await?;
        let mut used = BTreeSet::new();
        let listed: BTreeSet<_> = listing.containers.iter().map(|container| container.id.as_str()).collect();
        self.0.mounted_images.lock().retain(|id, _| listed.contains(id.as_str()));
        for container in listing.containers {
            let id = ContainerId::new(&container.id);
            if !self.0.mounted_images.lock().contains_key(&id)
                && let Some(status) = self.container_status(&container.id).await?
            {
                self.note_mounted_images(&id, &status);
            }
            used.extend(self.0.mounted_images.lock().get(&id).into_iter().flatten().cloned());
            used.extend(container.image.map(|it| it.image));
            used.extend([container.image_id, container.image_ref]);
        }
        // Depending on the runtime, each of those fields holds an id or a name.
        let is_used = |image: &Image| used.contains(&image.id) || image.names.iter().any(|name| used.contains(name));
        Ok(self.images().await?.into_iter().filter(is_used).map(|image| image.id).collect())
    }

    pub(crate) fn note_mounted_images(&self, id: &ContainerId, status: &cri::ContainerStatus) {
        let images = status.mounts.iter().filter_map(|mount| Some(mount.image.as_ref()?.image.clone()));
        self.0.mounted_images.lock().insert(id.clone(), images.collect());
    }

    /// Where the runtime keeps images and writable layers, and how much they take.
    pub async fn image_filesystems(&self) -> Result<RuntimeFilesystems, Failure> {
        let reply: cri::ImageFsInfoResponse = self.0.images.call(rpc::IMAGE_FS_INFO, &()).await?;
        let first = |list: &[cri::FilesystemUsage]| {
            let filesystem = list.first()?;
            Some(RuntimeFilesystem {
                mount_point: filesystem.mountpoint.as_ref()?.value.clone().into(),
                used: usage(filesystem),
            })
        };
        let images = first(&reply.image_filesystems);
        let containers = first(&reply.container_filesystems).filter(|it| images.as_ref() != Some(it));
        Ok(RuntimeFilesystems { images, containers })
    }

    /// What each container uses, as the runtime last measured it.
    pub async fn container_stats(&self) -> Result<BTreeMap<ContainerId, ContainerStats>, Failure> {
        let request = cri::ListContainerStatsRequest { filter: Some(Default::default()) };
        let reply: cri::ListContainerStatsResponse = self.0.runtime.call(rpc::LIST_STATS, &request).await?;
        Ok(reply.stats.into_iter().filter_map(container_stats).collect())
    }

    /// The memory that one container uses and that the kernel cannot simply drop, in bytes.
    pub async fn working_set(&self, id: &ContainerId) -> Result<u64, Failure> {
        let filter = cri::ContainerStatsFilter { id: id.to_string() };
        let request = cri::ListContainerStatsRequest { filter: Some(filter) };
        let reply: cri::ListContainerStatsResponse = self.0.runtime.call(rpc::LIST_STATS, &request).await?;
        let own = reply.stats.into_iter().filter_map(container_stats).find(|(each, _)| each == id);
        own.and_then(|(_, stats)| stats.working_set_bytes)
            .ok_or_else(|| Failure::failed("the runtime does not say how much memory the container uses"))
    }

    /// Does nothing where pulls are not recorded.
    async fn with_pull_records<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut PullRecords) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let Some(records) = self.0.pull_records.clone() else { return Ok(T::default()) };
        self.on_disk_for_node("the records of image pulls", move |_| work(&mut records.lock())).await
    }

    async fn image_status(&self, spec: cri::ImageSpec) -> Result<Option<Image>, Failure> {
        let reply = found(self.0.images.call(rpc::IMAGE_STATUS, &cri::ImageRequest { image: Some(spec) }).await)?;
        Ok(reply.and_then(|reply: cri::ImageStatusResponse| reply.image).map(image))
    }
}

fn spec(pod: &Pod, reference: &Reference, written: &str) -> cri::ImageSpec {
    cri::ImageSpec {
        image: reference.tagged.clone(),
        annotations: pod.meta().annotations.clone().unwrap_or_default(),
        user_specified_image: written.to_owned(),
    }
}

fn sha256(text: &str) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

fn by_id(id: &str) -> cri::ImageSpec {
    cri::ImageSpec { image: id.to_owned(), ..Default::default() }
}

fn image(image: cri::Image) -> Image {
    Image {
        id: image.id,
        names: image.repo_digests.into_iter().chain(image.repo_tags).collect(),
        size_bytes: image.size,
        pinned: image.pinned,
        uid: image.uid.map(|uid| uid.value),
        username: image.username,
    }
}

fn container_stats(stats: cri::ContainerStats) -> Option<(ContainerId, ContainerStats)> {
    let (cpu, memory) = (stats.cpu.unwrap_or_default(), stats.memory.unwrap_or_default());
    let value = |figure: Option<cri::UInt64Value>| figure.map(|figure| figure.value);
    let measured_at = [cpu.timestamp, memory.timestamp].into_iter().find(|nanos| *nanos > 0);
    let figures = ContainerStats {
        writable_layer: stats.writable_layer.as_ref().map(usage),
        measured_at: measured_at.and_then(|nanos| keelet_model::Timestamp::from_nanosecond(nanos.into()).ok()),
        cpu_nanos: value(cpu.usage_core_nano_seconds),
        nano_cores: value(cpu.usage_nano_cores),
        working_set_bytes: value(memory.working_set_bytes),
        available_bytes: value(memory.available_bytes),
        usage_bytes: value(memory.usage_bytes),
        rss_bytes: value(memory.rss_bytes),
        page_faults: value(memory.page_faults),
        major_page_faults: value(memory.major_page_faults),
    };
    Some((ContainerId::new(&stats.attributes?.id), figures))
}

fn usage(filesystem: &cri::FilesystemUsage) -> DiskUsage {
    let [bytes, inodes] = [filesystem.used_bytes, filesystem.inodes_used].map(|count| count.unwrap_or_default().value);
    DiskUsage { bytes, inodes }
}
