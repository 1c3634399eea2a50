//! The model's half of the contract with real runtimes.

use keelet_model::{
    ContainerId, Failure, Pod, SandboxId, Source, Timestamp, launch::ContainerLaunch, observation::Observation,
};

use crate::{spec, world::runtime::Runtime};

struct Client {
    runtime: Runtime,
    pod: Pod,
    sandbox: SandboxId,
    container: ContainerId,
}

impl Client {
    fn new() -> Self {
        let mut object = spec::parse("pod | main", Source::Api);
        object.metadata.uid = Some("uid".into());
        let (sandbox, container) = (SandboxId::new(""), ContainerId::new(""));
        Self { runtime: Runtime::default(), pod: Pod::new(object).unwrap(), sandbox, container }
    }

    fn call(&mut self, step: &str) -> Result<(), Failure> {
        let (Self { runtime, pod, sandbox, container }, now) = (self, Timestamp::UNIX_EPOCH);
        match step.split_once(' ').map_or((step, 0), |(call, attempt)| (call, attempt.parse().unwrap())) {
            ("sandbox", attempt) => {
                *sandbox = runtime.reserve_sandbox(pod, attempt, now)?;
                runtime.finish_sandbox(sandbox)?;
            }
            ("create", attempt) => {
                let launch = ContainerLaunch {
                    name: "main".into(),
                    attempt,
                    crash_streak: 0,
                    config: None,
                    sandbox: sandbox.clone(),
                    sandbox_attempt: 0,
                    context: Default::default(),
                    env_sources: Default::default(),
                    pod_ips: Vec::new(),
                    host_ips: Vec::new(),
                    image: runtime.pull("app"),
                    volumes: Default::default(),
                    target: None,
                    grants: Default::default(),
                };
                *container = runtime.reserve_container(pod, &launch)?;
                runtime.finish_container(container)?;
            }
            ("start", _) => runtime.begin_start(container).and_then(|()| runtime.finish_start(container, true, now))?,
            ("stop", _) => runtime.kill(container, now),
            ("remove", _) => runtime.remove_container(container)?,
            ("stop-sandbox", _) => runtime.stop_sandbox(sandbox, now),
            ("remove-sandbox", _) => runtime.remove_sandbox(sandbox),
            ("kill-sandbox", _) => runtime.kill_sandbox(sandbox),
            ("restart", _) => runtime.die(),
            ("reboot", _) => runtime.lose_power(now),
            _ => panic!("there is no step {step:?}"),
        }
        Ok(())
    }

    fn states(&self) -> String {
        let Observation { sandboxes, instances, .. } = self.runtime.inspect(self.pod.uid());
        let sandboxes = sandboxes.iter().map(|each| if each.ready { "ready" } else { "dead" }.to_owned());
        let instances = instances.iter().map(|run| format!("{:?}", run.state.stage()).to_lowercase());
        sandboxes.chain(instances).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn the_model_runtime_keeps_the_contract() {
    for line in include_str!("../../contract.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let ((title, steps), mut client) = (line.split_once(": ").unwrap(), Client::new());
        for step in steps.split("; ") {
            match step.strip_prefix('=') {
                Some(states) => assert_eq!(client.states(), states.trim(), "{title}"),
                None => {
                    assert_eq!(client.call(step.trim_end_matches('!')).is_err(), step.ends_with('!'), "{title}: {step}")
                }
            }
        }
    }
}
