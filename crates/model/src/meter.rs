//! What volumes and plugins tell the metrics.

use std::{sync::Arc, time::Duration};

/// Takes measurements, from any thread. The default drops them.
#[derive(Clone, Default)]
pub struct Meter(Option<Arc<Sink>>);

type Sink = dyn Fn(Measurement<'_>) + Send + Sync;

/// One fact. Its texts become labels, so a driver or a resource is named only if its plugin has registered.
#[derive(Clone, Copy, Debug)]
pub enum Measurement<'a> {
    /// An operation on a volume has ended.
    Storage {
        /// Such as `kubernetes.io/configmap`, or `kubernetes.io/csi:DRIVER`.
        plugin: &'a str,
        operation: StorageOperation,
        /// It is an in-tree volume that a CSI driver serves.
        migrated: bool,
        failed: bool,
        took: Duration,
    },
    /// A call to a CSI driver has ended.
    CsiCall { call: Call<'a>, migrated: bool },
    /// A call to a DRA driver has ended.
    DraCall(Call<'a>),
    /// All of a pod's claims have been seen to. `operation` is `PrepareResources` or `UnprepareResources`.
    DraOperation { operation: &'static str, failed: bool, took: Duration },
    /// How many claims are prepared, and how many of them have devices of each driver.
    ClaimsInUse { total: usize, by_driver: &'a [(&'a str, usize)] },
    /// A device plugin has registered.
    DevicePluginRegistered { resource: &'a str },
    /// A device plugin's `Allocate` has ended.
    DevicesAllocated { resource: &'a str, took: Duration },
    /// The pod-resources API has answered a request. `version` is `v1` or `v1alpha1`.
    PodResourcesRequest { version: &'static str, method: PodResourcesMethod, failed: bool },
}

/// A gRPC call to a driver.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub driver: &'a str,
    /// In full, such as `/csi.v1.Node/NodeStageVolume`.
    pub method: &'a str,
    /// As Go spells it, such as `OK` or `NotFound`.
    pub code: &'a str,
    pub took: Duration,
}

/// What was done to a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageOperation {
    /// Setting it up for a pod, or refreshing it.
    Mount,
    /// Taking it from a pod.
    Unmount,
    /// Unstaging it, after its last pod.
    UnmountDevice,
    /// Growing it.
    Resize,
}

/// A method of the pod-resources API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodResourcesMethod {
    List,
    Get,
    GetAllocatable,
}

impl Meter {
    /// `sink` must not block.
    pub fn new(sink: impl Fn(Measurement<'_>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(sink)))
    }

    /// Hands the measurement to the sink, if there is one.
    pub fn record(&self, measurement: Measurement<'_>) {
        if let Some(sink) = &self.0 {
            sink(measurement);
        }
    }
}
