//! What a pod asks of keelet by its `keelet.io/` annotations. A bad one counts as absent, and is reported.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::{
    Pod, Role,
    event::Severity,
    reload::ReloadSignal,
    request::{READ_ROTATED_LOGS, reads_rotated_logs},
    text::{duration, duration_within, printable, quote, truncate},
};

use super::{
    PodRecord, PodSync,
    container_record::{self, BackOff},
};
use crate::CoreSettings;

const PREFIX: &str = "keelet.io/";
const FIRST_BACK_OFF: &str = "keelet.io/crash-back-off-initial";
const LONGEST_BACK_OFF: &str = "keelet.io/crash-back-off-max";
/// With `.NAME` after it, it is for that container alone.
const ON_CONFIG_CHANGE: &str = "keelet.io/on-config-change";
const CONFIG_CHANGE_WINDOW: &str = "keelet.io/config-change-window";
const OFFLINE_START: &str = "keelet.io/offline-start";

const DAY: Duration = Duration::from_secs(24 * 3600);
const LONGEST_QUOTE: usize = 64;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct OptIns {
    first_back_off: Option<Duration>,
    longest_back_off: Option<Duration>,
    /// By container name.
    pub(super) reactions: BTreeMap<String, Reaction>,
    pub(super) change_window: Option<Duration>,
    pub(crate) offline_start: OfflineStart,
    /// A message for each bad annotation.
    problems: Vec<String>,
}

/// What a change of its ConfigMaps or Secrets does to a container. With both, it restarts only if a signal cannot help.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reaction {
    pub(super) signal: Option<ReloadSignal>,
    pub(super) restart: bool,
}

/// Whether the pod starts from the offline store.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum OfflineStart {
    #[default]
    IfSafe,
    Always,
    Never,
}

impl OptIns {
    pub(crate) fn of(pod: &Pod) -> Self {
        let mut opt_ins = Self::default();
        // In the order of their keys, so that a container's own annotation comes after the pod's.
        for (key, value) in pod.meta().annotations.iter().flatten().filter(|(key, _)| key.starts_with(PREFIX)) {
            if let Err(cause) = opt_ins.read(pod, key, value) {
                let (key, value) = (printable(key), quote(truncate(value, LONGEST_QUOTE)));
                opt_ins.problems.push(format!("The annotation {key} is ignored: {value} is {cause}"));
            }
        }
        opt_ins.reactions.retain(|_, reaction| *reaction != Reaction::default());
        opt_ins
    }

    /// The error completes "the value is …".
    fn read(&mut self, pod: &Pod, key: &str, value: &str) -> Result<(), String> {
        let from = |least| duration_within(value, least..=DAY).map(Some);
        match key {
            FIRST_BACK_OFF => self.first_back_off = from(Duration::ZERO)?,
            LONGEST_BACK_OFF => self.longest_back_off = from(self.first_back_off.unwrap_or_default())?,
            CONFIG_CHANGE_WINDOW => self.change_window = from(Duration::ZERO)?,
            ON_CONFIG_CHANGE => self.react(pod, None, value)?,
            OFFLINE_START if value == "never" => self.offline_start = OfflineStart::Never,
            OFFLINE_START if value != "always" => return Err(r#"neither "always" nor "never""#.into()),
            OFFLINE_START if pod.can_finish() => return Err("only for a pod whose containers always restart".into()),
            OFFLINE_START => self.offline_start = OfflineStart::Always,
            READ_ROTATED_LOGS if reads_rotated_logs(pod).is_none() => {
                return Err(r#"neither "true" nor "false""#.into());
            }
            READ_ROTATED_LOGS => {}
            _ => match key.strip_prefix(ON_CONFIG_CHANGE).and_then(|rest| rest.strip_prefix('.')) {
                Some(container) => self.react(pod, Some(container), value)?,
                None => return Err("set under a name that keelet does not know".into()),
            },
        }
        Ok(())
    }

    fn react(&mut self, pod: &Pod, only: Option<&str>, value: &str) -> Result<(), String> {
        let reaction = Reaction::parse(value).ok_or(
            r#"not "restart", "SIGHUP", "SIGUSR1", "SIGUSR2", one of those signals with ",restart", or "none""#,
        )?;
        let lasting = pod.containers().filter(|(role, _)| matches!(role, Role::App | Role::Sidecar));
        let chosen: Vec<_> = lasting.filter(|(_, container)| only.is_none_or(|name| name == container.name)).collect();
        if chosen.is_empty() {
            return Err("for a container that is no app or sidecar of this pod".into());
        }
        for (role, container) in &chosen {
            if reaction.restart && !pod.restart_rules(*role, container).always_restarts() {
                return Err(format!("only for containers that always restart, and {} does not", container.name));
            }
        }
        self.reactions.extend(chosen.into_iter().map(|(_, container)| (container.name.clone(), reaction)));
        Ok(())
    }

    pub(super) fn back_off(&self, settings: &CoreSettings) -> BackOff {
        let usual = BackOff { first: container_record::FIRST_BACK_OFF, longest: settings.longest_crash_back_off };
        let raised = |asked: Duration| asked.max(floor(settings));
        let first = self.first_back_off.map(raised);
        let longest = self.longest_back_off.map(raised).unwrap_or(usual.longest.max(first.unwrap_or_default()));
        BackOff { first: first.unwrap_or(usual.first), longest }
    }

    /// What the pod asks for and this node does not give.
    fn unmet(&self, settings: &CoreSettings) -> Vec<String> {
        let mut messages = Vec::new();
        for (key, asked) in [(FIRST_BACK_OFF, self.first_back_off), (LONGEST_BACK_OFF, self.longest_back_off)] {
            if asked.is_some_and(|asked| asked < floor(settings)) {
                let floor = duration(floor(settings));
                messages.push(format!("The annotation {key} is raised to this node's floor of {floor}"));
            }
        }
        if self.offline_start == OfflineStart::Always && settings.offline.is_none() {
            messages.push(format!("The annotation {OFFLINE_START} is ignored: this node has no offline store"));
        }
        messages
    }
}

/// No pod has to wait longer for asking than it would without.
fn floor(settings: &CoreSettings) -> Duration {
    settings.crash_back_off_floor.min(settings.longest_crash_back_off)
}

impl Reaction {
    fn parse(text: &str) -> Option<Self> {
        let mut reaction = Self::default();
        if text.trim() == "none" {
            return Some(reaction);
        }
        for word in text.split(',').map(str::trim) {
            match ReloadSignal::ALL.into_iter().find(|signal| signal.name() == word) {
                Some(signal) if reaction.signal.is_none() => reaction.signal = Some(signal),
                None if word == "restart" => reaction.restart = true,
                _ => return None,
            }
        }
        Some(reaction)
    }
}

impl PodRecord {
    /// Call it after each change of the pod.
    pub(super) fn read_opt_ins(&mut self) {
        let opt_ins = OptIns::of(&self.pod);
        if opt_ins == self.opt_ins {
            return;
        }
        self.opt_ins = opt_ins;
        self.history.has_new_opt_ins = true;
        self.config.invalidate();
        for container_record in &mut self.container_records {
            container_record.restart_at = None;
        }
    }
}

impl PodSync<'_> {
    pub(super) fn report_bad_annotations(&mut self) {
        if self.record.lifecycle().is_active() && std::mem::take(&mut self.record.history.has_new_opt_ins) {
            let opt_ins = &self.record.opt_ins;
            for message in [opt_ins.problems.clone(), opt_ins.unmet(self.node.settings)].concat() {
                self.event(Severity::Warning, "InvalidAnnotation", message);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;
    use crate::time::seconds;

    fn read(annotations: &[(&str, &str)]) -> OptIns {
        let annotations: BTreeMap<_, _> =
            annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value)).collect();
        let metadata = json!({"name": "p", "namespace": "n", "uid": "u", "annotations": annotations});
        let containers = json!([{"name": "web"}, {"name": "once", "restartPolicy": "Never"}]);
        let object = json!({"metadata": metadata, "spec": {"containers": containers}});
        OptIns::of(&Pod::new(serde_json::from_slice(object.to_string().as_bytes()).unwrap()).unwrap())
    }

    #[test]
    fn a_bad_annotation_is_named_with_its_cause_and_changes_nothing() {
        for (key, value, cause) in [
            ("crash-back-off-max", "30", r#""30" is not a duration such as 500ms, 10s or 1h30m"#),
            ("config-change-window", "-1s", r#""-1s" is not from 0s to 24h0m0s"#),
            ("on-config-change", "restart", "always restart, and once does not"),
            ("on-config-change", "SIGKILL\n", r#""SIGKILL\n" is not "restart""#),
            ("on-config-change.db", "restart", "no app or sidecar"),
            ("offline-start", "always", "only for a pod whose containers always restart"),
            ("read-rotated-logs", "yes", r#"neither "true" nor "false""#),
            ("crash-backoff", "1s", "a name that keelet does not know"),
        ] {
            let mut opt_ins = read(&[(key, value)]);
            let problem = opt_ins.problems.remove(0);
            assert!(problem.contains(key) && problem.contains(cause), "{problem}");
            assert_eq!(opt_ins, OptIns::default());
        }
    }

    #[test]
    fn a_containers_own_reaction_wins() {
        let opt_ins = read(&[
            ("on-config-change", "SIGUSR1"),
            ("on-config-change.once", "none"),
            ("on-config-change.web", "SIGHUP, restart"),
        ]);
        assert_eq!(
            opt_ins.reactions,
            [("web".into(), Reaction { signal: Some(ReloadSignal::Hup), restart: true })].into()
        );
    }

    #[test]
    fn back_off_is_the_pods_own_above_the_floor() {
        let settings = CoreSettings { crash_back_off_floor: seconds(2), ..CoreSettings::default() };
        let bounds = |annotations: &[_]| {
            let BackOff { first, longest } = read(annotations).back_off(&settings);
            (first.as_secs(), longest.as_secs())
        };
        assert_eq!(bounds(&[]), (10, 300));
        assert_eq!(bounds(&[("crash-back-off-initial", "0"), ("crash-back-off-max", "5s")]), (2, 5));
        assert_eq!(bounds(&[("crash-back-off-initial", "1h")]), (3600, 3600));
        assert_eq!(bounds(&[("crash-back-off-initial", "20s"), ("crash-back-off-max", "5s")]), (20, 300));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_value_panics_or_reaches_a_terminal(
            key in "crash-back-off-max|on-config-change(.web)?|offline-start",
            value in "[0-9.hms-]{0,30}|(?s).*",
        ) {
            prop_assert!(read(&[(&key, &value)]).problems.iter().all(|problem| !problem.contains(char::is_control)));
        }
    }
}
