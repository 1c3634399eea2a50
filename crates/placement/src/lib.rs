//! Decides which CPUs, memory and devices each container gets.

#![forbid(unsafe_code)]

pub mod cpu_list;
mod settings;

pub use settings::{Alignment, CpuOptions, ReservedCpus, Scope, Settings, StaticCpus, TopologyPolicy};
