//! Reads the kubelet's flags and `KubeletConfiguration` files into a typed [`Config`]. It runs once, at start, with
//! blocking reads, and has no tasks or channels.
//!
//! `settings.txt` lists every setting. [`values`] holds one value for each, and knows where it came from: the default,
//! then [`files`], then [`flags`]. [`build`] checks them against each other and gives them their types.

#![forbid(unsafe_code)]

mod build;
mod config;
mod duration;
mod files;
mod flags;
mod gates;
mod help;
mod kind;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;

pub use config::*;
use keelet_model::{KUBERNETES_VERSION, text::printable};

use crate::{flags::Request, values::Values};

/// What the command line asks for.
#[derive(Debug)]
pub enum Invocation {
    /// Print this to standard output and exit. It ends in a newline.
    Help(String),
    /// The same.
    Version(String),
    Run(Box<Loaded>),
}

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
    fn new(place: &str, cause: &str) -> Self {
        Self(printable(&format!("{place}: {cause}")).into_owned())
    }
}

/// `args` excludes the program's name. Relative paths in it start at the working directory.
pub fn from_args(args: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Invocation, Error> {
    load(args.into_iter().map(Into::into).collect())
}

fn load(args: Vec<OsString>) -> Result<Invocation, Error> {
    let mut values = Values::defaults()?;
    let flags = match flags::parse(args, &values)? {
        Request::Help => return Ok(Invocation::Help(help::usage())),
        Request::Version => return Ok(Invocation::Version(format!("Kubernetes {KUBERNETES_VERSION}\n"))),
        Request::Run(flags) => flags,
    };
    files::apply(&mut values, flags.path("config"), flags.path("config-dir"))?;
    flags.apply(&mut values);
    values.check()?;
    let config = build::config(&values)?;
    Ok(Invocation::Run(Box::new(Loaded { config, warnings: values.into_warnings() })))
}
