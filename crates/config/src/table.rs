//! The rows of `settings.txt`. The table stays text, which costs no relocations and no memory after start.

use keelet_model::release::{Release, Releases};

use crate::kind::Kind;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting {
    pub(crate) section: &'static str,
    /// The dotted path in a `KubeletConfiguration`, or empty.
    pub(crate) field: &'static str,
    /// Without its dashes, or empty.
    pub(crate) flag: &'static str,
    pub(crate) kind: Kind,
    /// The kind as the table spells it.
    pub(crate) kind_name: &'static str,
    /// `least..most` for a number or duration; the words for a choice; a name that an address may be.
    pub(crate) limits: &'static str,
    /// In a file, zero is a value of its own rather than a request for the default.
    pub(crate) keeps_zero: bool,
    /// In the release that the row was read for.
    pub(crate) default: &'static str,
    /// The releases whose kubelet has the setting. keelet takes it in all.
    pub(crate) releases: Releases,
    pub(crate) support: Support,
    pub(crate) about: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Support {
    Honoured,
    Ignored,
    Refused,
}

/// What the defaults are without `--config`, for the sake of command lines older than that flag.
pub(crate) const LEGACY_DEFAULTS: [(&str, &str); 4] = [
    ("authentication.anonymous.enabled", "true"),
    ("authentication.webhook.enabled", "false"),
    ("authorization.mode", "AlwaysAllow"),
    ("readOnlyPort", "10255"),
];

pub(crate) const TEXT: &str = include_str!("settings.txt");

pub(crate) fn settings(release: Release) -> impl Iterator<Item = Setting> {
    rows(TEXT).filter_map(move |(section, row)| Setting::parse(section, row, release))
}

/// Each line of a table, with the `= heading` above it.
pub(crate) fn rows(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let mut section = "";
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(move |line| {
        let Some(heading) = line.strip_prefix("= ") else { return Some((section, line)) };
        section = heading;
        None
    })
}

/// Picks from a cell such as `false; 1.35: true`.
fn default_in(defaults: &'static str, release: Release) -> Option<&'static str> {
    let mut parts = defaults.split(';');
    let mut default = parts.next()?;
    for change in parts {
        let (since, value) = change.split_once(':')?;
        if since.trim().parse::<Release>().ok()? <= release {
            default = value.trim();
        }
    }
    Some(default)
}

impl Setting {
    fn parse(section: &'static str, row: &'static str, release: Release) -> Option<Self> {
        let mut cells = row.split('|').map(str::trim);
        let (field, flag, kind, defaults) = (cells.next()?, cells.next()?, cells.next()?, cells.next()?);
        let support = match cells.next()? {
            "yes" => Support::Honoured,
            "ignored" => Support::Ignored,
            "refused" => Support::Refused,
            _ => return None,
        };
        let (kind, limits) = kind.split_once(' ').unwrap_or((kind, ""));
        let kind_name = kind.trim_end_matches('!');
        Some(Self {
            section,
            field,
            flag,
            kind: Kind::named(kind_name)?,
            kind_name,
            limits,
            keeps_zero: kind.ends_with('!'),
            default: default_in(defaults, release)?,
            support,
            about: cells.next()?,
            releases: cells.next().unwrap_or_default().parse().ok()?,
        })
    }

    /// The field, or for a setting that has none, the flag.
    pub(crate) fn key(&self) -> &'static str {
        if self.field.is_empty() { self.flag } else { self.field }
    }
}
