//! What the runtime says of itself.

use std::{sync::Arc, time::Duration};

use keelet_model::{
    Failure, api,
    observation::{RuntimeHealth, RuntimeInfo},
};
use tokio::time::Instant;
use tonic::Code;

use crate::{Runtime, cri, rpc};

/// How long a busy runtime may take to answer before it counts as frozen.
const STATUS_TIMEOUT: Duration = Duration::from_secs(15);

impl Runtime {
    /// Asks the runtime once whether it is ready, and what it is.
    pub async fn health(&self) -> RuntimeHealth {
        self.check_health(None).await
    }

    /// Tells the runtime the node's pod networks, for the network plugins that want to know.
    pub async fn update_pod_cidr(&self, cidrs: &[String]) -> Result<(), Failure> {
        let network_config = Some(cri::NetworkConfig { pod_cidr: cidrs.join(",") });
        let request = cri::UpdateRuntimeConfigRequest { runtime_config: Some(cri::RuntimeConfig { network_config }) };
        Ok(self.0.runtime.call(rpc::UPDATE_RUNTIME_CONFIG, &request).await?)
    }

    /// The name, version and cgroup driver are taken from `earlier`, if given, and not asked for.
    pub(crate) async fn check_health(&self, earlier: Option<&RuntimeInfo>) -> RuntimeHealth {
        let endpoint = &self.0.settings.endpoint;
        let asked = Instant::now();
        match self.ask_info(earlier).await {
            Ok(info) => RuntimeHealth::Up(RuntimeInfo::clone(&info)),
            Err(failure) => {
                let why = format!("container runtime is down ({endpoint}): {failure}");
                if asked.elapsed() >= STATUS_TIMEOUT { RuntimeHealth::Frozen(why) } else { RuntimeHealth::Down(why) }
            }
        }
    }

    pub(crate) async fn info(&self) -> Result<Arc<RuntimeInfo>, Failure> {
        let known = self.0.info.lock().clone();
        match known {
            Some(info) => Ok(info),
            None => self.ask_info(None).await,
        }
    }

    async fn ask_info(&self, earlier: Option<&RuntimeInfo>) -> Result<Arc<RuntimeInfo>, Failure> {
        let identity = match earlier {
            Some(earlier) => earlier.clone(),
            None => self.ask_identity().await?,
        };
        let status = self.0.runtime.call_within(STATUS_TIMEOUT, rpc::STATUS, &()).await?;
        let info = Arc::new(with_status(identity, status)?);
        *self.0.info.lock() = Some(Arc::clone(&info));
        Ok(info)
    }

    async fn ask_identity(&self) -> Result<RuntimeInfo, Failure> {
        let runtime = &self.0.runtime;
        let version: cri::VersionResponse =
            runtime.call_within(STATUS_TIMEOUT, rpc::VERSION, &cri::Text::of("0.1.0")).await?;
        let config = match runtime.call_within(STATUS_TIMEOUT, rpc::RUNTIME_CONFIG, &()).await {
            Err(error) if error.is(Code::Unimplemented) => cri::RuntimeConfigResponse::default(),
            outcome => outcome?,
        };
        Ok(RuntimeInfo {
            name: version.runtime_name,
            version: version.runtime_version,
            systemd_cgroups: config.linux.map(|linux| linux.cgroup_driver() == cri::CgroupDriver::Systemd),
            ..RuntimeInfo::default()
        })
    }
}

fn with_status(identity: RuntimeInfo, reply: cri::StatusResponse) -> Result<RuntimeInfo, Failure> {
    let conditions = reply.status.unwrap_or_default().conditions;
    let problem = |kind: &str| match conditions.iter().find(|condition| condition.r#type == kind) {
        Some(condition) if condition.status => None,
        Some(condition) => Some(format!("{kind}=false reason:{} message:{}", condition.reason, condition.message)),
        None => Some(format!("{kind} is not reported")),
    };
    if let Some(problem) = problem("RuntimeReady") {
        return Err(Failure::unavailable(problem));
    }
    let mut handlers: Vec<_> = reply.runtime_handlers.into_iter().map(handler).collect();
    // Runtimes list them in a different order each time.
    handlers.sort_by(|a, b| a.name.cmp(&b.name));
    let features = |features: cri::RuntimeFeatures| api::NodeFeatures {
        supplemental_groups_policy: Some(features.supplemental_groups_policy),
    };
    Ok(RuntimeInfo {
        network_problem: problem("NetworkReady").map(|why| format!("container runtime network not ready: {why}")),
        handlers,
        features: reply.features.map(features),
        ..identity
    })
}

fn handler(handler: cri::RuntimeHandler) -> api::NodeRuntimeHandler {
    let features = handler.features.unwrap_or_default();
    api::NodeRuntimeHandler {
        name: Some(handler.name),
        features: Some(api::NodeRuntimeHandlerFeatures {
            recursive_read_only_mounts: Some(features.recursive_read_only_mounts),
            user_namespaces: Some(features.user_namespaces),
        }),
    }
}
