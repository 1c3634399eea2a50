//! Feature gates. `gates.txt` has upstream's gates and their defaults in each release, and `gate_support.txt` says what
//! keelet does about them.

use std::collections::BTreeMap;

use keelet_model::release::Release;

use crate::{Error, table, values::Values};

const KEY: &str = "featureGates";
const UPSTREAM: &str = include_str!("gates.txt");
const SUPPORT: &str = include_str!("gate_support.txt");
/// These switch every gate of a stage that is not itself named.
const WHOLE_STAGES: [(&str, Stage); 2] = [("AllAlpha", Stage::Alpha), ("AllBeta", Stage::Beta)];
/// The features of `status.declaredFeatures` that keelet implements, sorted. Each has the name of its gate.
const DECLARED: [&str; 4] = [
    "ExtendWebSocketsToKubelet",
    "InPlacePodLevelResourcesVerticalScaling",
    "InPlacePodVerticalScalingInitContainers",
    "RestartAllContainersOnContainerExits",
];

/// The state of every feature gate: as it was given, or else as it is by default in the release.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gates {
    release: Release,
    given: BTreeMap<String, bool>,
}

/// One gate, as `kubernetes_feature_enabled` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GateState {
    pub name: &'static str,
    /// `ALPHA`, `BETA`, or empty.
    pub stage: &'static str,
    pub is_in_effect: bool,
}

impl Gates {
    pub(crate) fn new(values: &Values) -> Self {
        let given = values.entries(KEY).filter_map(|(name, value)| Some((name.to_owned(), value.as_bool()?)));
        Self { release: values.release, given: given.collect() }
    }

    /// Whether the gate is on. One that the release does not have yet is off, and one that it has dropped keeps its
    /// last default.
    pub fn is_on(&self, name: &str) -> bool {
        debug_assert!(Gate::find(name).is_some(), "{name} is not in gates.txt");
        let spec = Gate::find(name).and_then(|gate| gate.in_release(self.release));
        let whole_stage = WHOLE_STAGES.iter().find(|(_, stage)| spec.is_some_and(|spec| spec.stage == *stage));
        let given = self.given.get(name).or_else(|| self.given.get(whole_stage?.0));
        given.copied().unwrap_or(spec.is_some_and(|spec| spec.is_on))
    }

    /// Each gate of the release that keelet has classified, and what keelet makes of it.
    pub fn states(&self) -> Vec<GateState> {
        let state = |row: SupportRow| {
            let stage = match Gate::find(row.name)?.in_release(self.release)?.stage {
                Stage::Alpha => "ALPHA",
                Stage::Beta => "BETA",
                Stage::Settled => "",
            };
            let is_in_effect = match row.support {
                GateSupport::Honoured => self.is_on(row.name),
                GateSupport::Always => true,
            };
            Some(GateState { name: row.name, stage, is_in_effect })
        };
        supports().filter_map(state).collect()
    }

    /// The value of the Node's `status.declaredFeatures`.
    pub fn declared_features(&self) -> Vec<&'static str> {
        if !self.is_on("NodeDeclaredFeatures") {
            return Vec::new();
        }
        DECLARED.into_iter().filter(|name| self.is_on(name)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Alpha,
    Beta,
    /// GA or deprecated.
    Settled,
}

/// A gate's stage and default in one release.
#[derive(Clone, Copy)]
pub(crate) struct Spec {
    stage: Stage,
    pub(crate) is_on: bool,
}

/// A row of `gates.txt`.
#[derive(Clone, Copy)]
pub(crate) struct Gate {
    pub(crate) name: &'static str,
    /// A code for each release, from the oldest on, and then the mark `node`.
    pub(crate) cells: &'static str,
}

impl Gate {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        table::rows(UPSTREAM).filter_map(|(_, row)| row.split_once(' ')).map(|(name, cells)| Self { name, cells })
    }

    pub(crate) fn find(name: &str) -> Option<Self> {
        Self::all().find(|gate| gate.name == name)
    }

    /// As in the latest release, up to this one, that has the gate.
    pub(crate) fn in_release(self, release: Release) -> Option<Spec> {
        let columns = Release::supported().zip(self.cells.split(' '));
        let (_, code) = columns.filter(|(column, code)| *column <= release && *code != "-").last()?;
        let stage = match code {
            "a" | "A" => Stage::Alpha,
            "b" | "B" => Stage::Beta,
            _ => Stage::Settled,
        };
        Some(Spec { stage, is_on: code.contains(char::is_uppercase) })
    }

    pub(crate) fn is_on_by_default(self, release: Release) -> bool {
        self.in_release(release).is_some_and(|spec| spec.is_on)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GateSupport {
    Honoured,
    Always,
}

/// A row of `gate_support.txt`.
pub(crate) struct SupportRow {
    pub(crate) name: &'static str,
    pub(crate) support: GateSupport,
    #[cfg(test)]
    pub(crate) about: &'static str,
}

pub(crate) fn supports() -> impl Iterator<Item = SupportRow> {
    table::rows(SUPPORT).filter_map(|(_, row)| {
        let mut cells = row.split(" | ");
        let name = cells.next()?;
        let support = match cells.next()? {
            "honoured" => GateSupport::Honoured,
            "always" => GateSupport::Always,
            _ => return None,
        };
        Some(SupportRow {
            name,
            support,
            #[cfg(test)]
            about: cells.next()?,
        })
    })
}

fn support(name: &str) -> Option<GateSupport> {
    supports().find(|row| row.name == name).map(|row| row.support)
}

/// Refuses the setting `key` if it is `used` while its gate is off. A gate that a later release turns on counts as on
/// unless it is switched off by name, so that a file written for that release is taken.
pub(crate) fn allow(values: &Values, used: bool, key: &str, gate: &str) -> Result<(), Error> {
    let gates = Gates::new(values);
    let is_on_later = Gate::find(gate)
        .is_some_and(|gate| !gate.is_on_by_default(values.release) && gate.is_on_by_default(Release::NEWEST));
    let allowed = gates.is_on(gate) || (is_on_later && !gates.given.contains_key(gate));
    values.require(!used || allowed, key, format_args!("needs the feature gate {gate}"))
}

/// Refuses a name that no release knows, and warns about each given value that has no effect.
pub(crate) fn check(values: &Values) -> Result<(), Error> {
    for (name, value) in Gates::new(values).given {
        if WHOLE_STAGES.iter().any(|(whole_stage, _)| *whole_stage == name) {
            values.warn(KEY, format_args!("{name}={value} switches only the gates that keelet honours."));
            continue;
        }
        let gate =
            Gate::find(&name).ok_or_else(|| values.error(KEY, format_args!("unrecognized feature gate {name}")))?;
        let behaviour = match support(&name) {
            Some(GateSupport::Honoured) => value,
            Some(GateSupport::Always) => true,
            None => gate.is_on_by_default(values.release),
        };
        if value != behaviour {
            values.warn(KEY, format_args!("{name}={value} is ignored. keelet behaves as with {behaviour}."));
        }
    }
    Ok(())
}
