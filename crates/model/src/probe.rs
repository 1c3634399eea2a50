//! Probes and their results.

use serde::{Deserialize, Serialize};

use crate::{ContainerSpec, api};

/// Which of a container's three probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ProbeKind {
    Startup,
    Liveness,
    Readiness,
}

/// What the application answered. A probe that could not be run is a [`Failure`](crate::Failure) instead, and says
/// nothing about the application.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeResult {
    Passed,
    /// It counts as passed, with something for the user to read.
    Warning(String),
    Failed(String),
}

impl ProbeKind {
    /// The startup probe first, since the others wait for it.
    pub const ALL: [Self; 3] = [Self::Startup, Self::Liveness, Self::Readiness];

    /// The container's probe of this kind, if it has one.
    pub fn of(self, container: &ContainerSpec) -> Option<&api::Probe> {
        match self {
            Self::Startup => container.startup_probe.as_deref(),
            Self::Liveness => container.liveness_probe.as_deref(),
            Self::Readiness => container.readiness_probe.as_deref(),
        }
    }

    /// As events spell it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Startup => "Startup",
            Self::Liveness => "Liveness",
            Self::Readiness => "Readiness",
        }
    }
}
