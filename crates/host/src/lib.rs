//! The machine under keelet: files, mounts, cgroups, hardware, the process itself, and logind.

pub mod fs;
