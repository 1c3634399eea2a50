//! The command line, in the syntax of Go's pflag.

use std::{ffi::OsString, path::Path};

use serde_json::Value;

use crate::{
    Error,
    kind::{self, Kind},
    table::Setting,
    values::{Origin, Values},
};

pub(crate) enum Request {
    Help,
    Version,
    Run(Flags),
}

/// One value for each flag that was given, however often.
#[derive(Default)]
pub(crate) struct Flags {
    given: Vec<(Setting, Value)>,
    sets_version: bool,
}

pub(crate) fn parse(args: Vec<OsString>, values: &Values) -> Result<Request, Error> {
    let not_text = |arg: OsString| Error::new(&arg.to_string_lossy(), "is not UTF-8");
    let mut args = args.into_iter().map(|arg| arg.into_string().map_err(not_text));
    let (mut flags, mut help, mut version) = (Flags::default(), false, false);
    while let Some(arg) = args.next().transpose()? {
        if arg == "--" && args.len() == 0 {
            break;
        }
        let (name, attached) = split(&arg)?;
        let fail = |cause: &str| Error::new(&format!("--{name}"), cause);
        let switch = || attached.map_or(Ok(true), kind::boolean).map_err(|cause| fail(&cause.to_string()));
        match (name.as_str(), attached) {
            ("help", _) => help = switch()?,
            ("version", Some("raw")) => version = true,
            ("version", Some(text)) if text.starts_with("v1.") => flags.sets_version = true,
            ("version", _) => version = switch()?,
            _ => {
                let known = values.slots.iter().find(|slot| !name.is_empty() && slot.setting.flag == name);
                let setting = known.ok_or_else(|| fail("unknown flag; see --help"))?.setting;
                let text = match attached {
                    Some(text) => text.to_owned(),
                    None if setting.kind == Kind::Bool => "true".to_owned(),
                    None => args.next().ok_or_else(|| fail("needs a value"))??,
                };
                // The kubelet takes an empty address for none, which suits a unit whose variable is not set.
                if setting.kind != Kind::Ip || !text.is_empty() {
                    flags.add(setting, setting.kind.read_flag(&text).map_err(|cause| fail(&cause.to_string()))?);
                }
            }
        }
    }
    Ok(match (help, version) {
        (true, _) => Request::Help,
        (_, true) => Request::Version,
        _ => Request::Run(flags),
    })
}

/// The flag's long name, and its value if that is in the same argument.
fn split(arg: &str) -> Result<(String, Option<&str>), Error> {
    if let Some(long) = arg.strip_prefix("--") {
        let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        return Ok((name.replace('_', "-"), value));
    }
    match (arg, arg.strip_prefix("-v")) {
        ("-h", _) => Ok(("help".into(), None)),
        (_, Some("")) => Ok(("v".into(), None)),
        (_, Some(level)) => Ok(("v".into(), Some(level.strip_prefix('=').unwrap_or(level)))),
        _ if arg.starts_with('-') => {
            Err(Error::new(arg.split('=').next().unwrap_or(arg), "unknown flag; long flags take two dashes"))
        }
        _ => Err(Error::new(&format!("{arg:?}"), "unknown command; a switch takes its value as --name=false")),
    }
}

impl Flags {
    fn add(&mut self, setting: Setting, value: Value) {
        match self.given.iter_mut().find(|(earlier, _)| earlier.flag == setting.flag) {
            Some((_, earlier)) if setting.kind == Kind::Taints => *earlier = value,
            Some((_, earlier)) => kind::accumulate(earlier, value),
            None => self.given.push((setting, value)),
        }
    }

    pub(crate) fn path(&self, flag: &str) -> Option<&Path> {
        let (_, value) = self.given.iter().find(|(setting, _)| setting.flag == flag)?;
        value.as_str().filter(|text| !text.is_empty()).map(Path::new)
    }

    /// A flag replaces the whole of the files' value, except that feature gates merge.
    pub(crate) fn apply(self, values: &mut Values) {
        if self.sets_version {
            values.warn_at("--version", "is ignored. keelet reports the version that it is set to.");
        }
        for (setting, value) in self.given {
            let Some(slot) = values.slot_mut(setting.key()) else { continue };
            if setting.kind != Kind::Gates {
                slot.clear();
            }
            kind::accumulate(&mut slot.value, value);
            slot.origins.push(Origin::Flag);
        }
    }
}
