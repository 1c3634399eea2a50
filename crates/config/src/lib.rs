//! Reads the kubelet's flags and `KubeletConfiguration` files into a typed [`Config`]. It runs once, at start, with
//! blocking reads. It has no tasks or channels, writes no file, and may not look at the machine or the cluster.
//!
//! `settings.txt` lists every setting of every release. `values` holds one value for each, and knows where it came
//! from: the release's default, then `files`, then `flags`. `build` checks them against each other and gives them their
//! types.

#![forbid(unsafe_code)]

mod bad_value;
mod build;
mod config;
mod duration;
mod extensions;
mod files;
mod flags;
mod gates;
mod help;
mod kind;
mod release;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::{ffi::OsString, fmt::Display};

pub use config::*;
pub use extensions::{EXTENSIONS_FILE, Extensions, MemoryStalls, OfflineStart, StoreKey};
pub use gates::{GateState, Gates};
use keelet_model::{release::KubeletVersion, text::printable};
pub use release::{RELEASE_FILE, RELEASE_VARIABLE, chosen_version};

use crate::{flags::Request, values::Values};

/// What the command line asks for.
#[derive(Debug)]
pub enum Invocation {
    /// Print this to standard output and exit. It ends in a newline.
    Help(String),
    /// Print this, which is the answer to `--version`, and exit.
    Version(String),
    /// Run the agent.
    Run(Box<Loaded>),
}

/// The configuration, and what the operator should hear about it.
#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    /// One printable line for each setting that is unknown or has no effect.
    pub warnings: Vec<String>,
}

/// One printable line that names the file or flag, the field and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(place: &str, cause: impl Display) -> Self {
        Self(printable(&format!("{place}: {cause}")).into_owned())
    }
}

/// `args` excludes the program's name. Relative paths in it start at the working directory.
pub fn from_args(args: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Invocation, Error> {
    from_args_as(chosen_version()?, args)
}

/// As [`from_args`], for a given version in place of the [`chosen_version`].
pub fn from_args_as(
    version: KubeletVersion,
    args: impl IntoIterator<Item = impl Into<OsString>>,
) -> Result<Invocation, Error> {
    load(version, args.into_iter().map(Into::into).collect())
}

fn load(version: KubeletVersion, args: Vec<OsString>) -> Result<Invocation, Error> {
    let mut values = Values::defaults(version.release)?;
    let flags = match flags::parse(args, &values)? {
        Request::Help => return Ok(Invocation::Help(help::usage(version))),
        Request::Version => return Ok(Invocation::Version(format!("Kubernetes {version}\n"))),
        Request::Run(flags) => flags,
    };
    files::apply(&mut values, flags.path("config"), flags.path("config-dir"))?;
    flags.apply(&mut values);
    values.check()?;
    let config = build::config(version, &values)?;
    Ok(Invocation::Run(Box::new(Loaded { config, warnings: values.into_warnings() })))
}
