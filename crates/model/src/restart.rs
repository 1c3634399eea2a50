//! What follows a container's exit: its own rules decide first, then its own restart policy, and then its pod's.

use crate::{ContainerSpec, Pod, Role, api, items, observation::Exit};

/// When a container that has exited is started again, unless a rule says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartPolicy {
    Always,
    OnFailure,
    Never,
}

/// What an exit leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterExit {
    /// The container stays as it is.
    Nothing,
    /// The container is started again.
    Restart,
    /// The pod starts again from its first init container, in the same sandbox.
    RestartAll,
}

/// The restart policy and rules that apply to one container.
#[derive(Clone, Copy, Debug)]
pub struct RestartRules<'a> {
    role: Role,
    policy: RestartPolicy,
    rules: &'a [api::ContainerRestartRule],
}

impl RestartPolicy {
    pub(crate) fn parse(text: Option<&str>) -> Option<Self> {
        match text? {
            "Always" => Some(Self::Always),
            "OnFailure" => Some(Self::OnFailure),
            "Never" => Some(Self::Never),
            _ => None,
        }
    }
}

impl Pod {
    /// The rules for one of the pod's [`containers`](Self::containers).
    pub fn restart_rules<'a>(&self, role: Role, container: &'a ContainerSpec) -> RestartRules<'a> {
        if role == Role::Ephemeral {
            return RestartRules { role, policy: RestartPolicy::Never, rules: &[] };
        }
        let policy = RestartPolicy::parse(container.restart_policy.as_deref()).unwrap_or_else(|| self.restart_policy());
        RestartRules { role, policy, rules: items(&container.restart_policy_rules) }
    }

    /// Whether any container has a rule with the action `RestartAllContainers`.
    pub fn may_restart_all(&self) -> bool {
        let mut rules = self.containers().flat_map(|(_, container)| items(&container.restart_policy_rules));
        rules.any(|rule| action(rule) == Some(AfterExit::RestartAll))
    }

    /// Whether some exit of one of its containers would not be followed by a plain restart.
    pub fn can_finish(&self) -> bool {
        let mut lasting = self.containers().filter(|(role, _)| *role != Role::Ephemeral);
        lasting.any(|(role, container)| !self.restart_rules(role, container).always_restarts())
    }

    /// Whether the pod ends with its sandbox, because nothing in it asks to be restarted.
    pub fn ends_with_sandbox(&self) -> bool {
        let mut apps = self.spec().containers.iter().map(|container| self.restart_rules(Role::App, container));
        self.restart_policy() == RestartPolicy::Never
            && apps.all(|rules| rules.runs_once() && rules.rules.is_empty())
            && !self.may_restart_all()
    }
}

impl RestartRules<'_> {
    /// Whether the policy is `Never`, so that only a rule can ask for another run.
    pub fn runs_once(self) -> bool {
        self.policy == RestartPolicy::Never
    }

    /// Whether the policy is `Always`, and no rule says otherwise.
    pub fn always_restarts(self) -> bool {
        self.policy == RestartPolicy::Always && self.rules.is_empty()
    }

    /// What the exit leads to. An init container is over once it has succeeded, which after an OOM kill it has not.
    pub fn after(self, exit: &Exit) -> AfterExit {
        let by_code = self.after_code(exit.code);
        if self.role != Role::Init || exit.code != 0 || by_code == AfterExit::RestartAll {
            by_code
        } else if !exit.is_oom_kill() {
            AfterExit::Nothing
        } else if self.runs_once() {
            by_code
        } else {
            AfterExit::Restart
        }
    }

    /// What the API server expects to follow. It goes by the exit code alone.
    pub fn after_code(self, code: i32) -> AfterExit {
        let by_rule = self.rules.iter().find(|rule| covers(rule, code)).and_then(action);
        by_rule.unwrap_or(match self.policy {
            RestartPolicy::Always => AfterExit::Restart,
            RestartPolicy::OnFailure if code != 0 => AfterExit::Restart,
            RestartPolicy::OnFailure | RestartPolicy::Never => AfterExit::Nothing,
        })
    }
}

fn covers(rule: &api::ContainerRestartRule, code: i32) -> bool {
    rule.exit_codes.as_ref().is_some_and(|codes| match codes.operator.as_str() {
        "In" => items(&codes.values).contains(&code),
        "NotIn" => !items(&codes.values).contains(&code),
        _ => false,
    })
}

fn action(rule: &api::ContainerRestartRule) -> Option<AfterExit> {
    match rule.action.as_str() {
        "Restart" => Some(AfterExit::Restart),
        "RestartAllContainers" => Some(AfterExit::RestartAll),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{AfterExit::*, *};
    use crate::pod::tests::try_pod;

    fn rule(action: &str, operator: &str, values: &[i32]) -> Value {
        json!({"action": action, "exitCodes": {"operator": operator, "values": values}})
    }

    fn after(pod: &Pod, name: &str, code: i32, reason: &str) -> AfterExit {
        let (role, container) = pod.container(name).unwrap();
        let exit = Exit { code, reason: reason.into(), message: String::new(), finished_at: None };
        pod.restart_rules(role, container).after(&exit)
    }

    #[test]
    fn the_first_rule_that_matches_wins_then_the_containers_policy_then_the_pods() {
        let rules = [rule("Restart", "In", &[42]), rule("RestartAllContainers", "NotIn", &[0, 1])];
        let pod = try_pod(json!({"restartPolicy": "OnFailure", "containers": [
            {"name": "ruled", "restartPolicy": "Never", "restartPolicyRules": rules},
            {"name": "own", "restartPolicy": "Always"},
            {"name": "plain"},
        ]}))
        .unwrap();
        let outcomes = |name| [0, 1, 42, 43].map(|code| after(&pod, name, code, ""));
        assert_eq!(outcomes("ruled"), [Nothing, Nothing, Restart, RestartAll]);
        assert_eq!(outcomes("own"), [Restart; 4]);
        assert_eq!(outcomes("plain"), [Nothing, Restart, Restart, Restart]);
        assert!(pod.may_restart_all());
    }

    #[test]
    fn an_oom_kill_fails_an_init_container_and_no_other() {
        let spec =
            json!({"restartPolicy": "OnFailure", "initContainers": [{"name": "i"}], "containers": [{"name": "a"}]});
        let pod = try_pod(spec).unwrap();
        assert_eq!(["Completed", "OOMKilled"].map(|reason| after(&pod, "i", 0, reason)), [Nothing, Restart]);
        assert_eq!(after(&pod, "a", 0, "OOMKilled"), Nothing);
    }

    #[test]
    fn one_app_that_restarts_makes_a_run_once_pod_outlast_its_sandbox() {
        let ends =
            |app: Value| try_pod(json!({"restartPolicy": "Never", "containers": [app]})).unwrap().ends_with_sandbox();
        assert!(ends(json!({"name": "a"})));
        assert!(!ends(json!({"name": "a", "restartPolicy": "OnFailure"})));
        assert!(!ends(
            json!({"name": "a", "restartPolicy": "Never", "restartPolicyRules": [rule("Restart", "In", &[1])]})
        ));
    }
}
