//! How a container is brought up to date with its ConfigMaps and Secrets.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Stands for all that one container takes from ConfigMaps and Secrets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigDigest {
    /// Its variables and `subPath` files, which only a new instance gets anew.
    pub fixed: u64,
    /// The files of the volumes that it mounts whole, which change under it.
    pub files: u64,
}

/// A signal by which programs are told to read their configuration again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReloadSignal {
    Hup,
    Usr1,
    Usr2,
}

impl ReloadSignal {
    pub const ALL: [Self; 3] = [Self::Hup, Self::Usr1, Self::Usr2];

    /// Such as `SIGHUP`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hup => "SIGHUP",
            Self::Usr1 => "SIGUSR1",
            Self::Usr2 => "SIGUSR2",
        }
    }
}

impl fmt::Display for ConfigDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.fixed, self.files)
    }
}

impl FromStr for ConfigDigest {
    type Err = std::num::ParseIntError;

    fn from_str(hex: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(hex, 16).map(|both| Self { fixed: (both >> 64) as u64, files: both as u64 })
    }
}
