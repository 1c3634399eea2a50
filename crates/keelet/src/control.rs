//! The agent's end of the socket that `keeletctl` talks to.

mod history;
mod node;

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path, sync::Arc, time::Duration};

use keelet_api_client::ApiClient;
use keelet_core::NodeState;
use keelet_history::Recorder;
use keelet_host::cgroup::{Cgroup, CgroupManager};
use keelet_model::control::{Reply, Request, SOCKET, Sample, Top};
use keelet_model::{Failure, PodName, resources::QosClass};
use keelet_plugins::Registrations;
use keelet_server::ServingCertificate;
use keelet_settings::AgentSettings;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::watch,
};

use crate::sync_loop::CoreHandle;

const LONGEST_REQUEST: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Control {
    pub(crate) core: CoreHandle,
    pub(crate) settings: Arc<AgentSettings>,
    pub(crate) cgroup_manager: CgroupManager,
    pub(crate) states: watch::Receiver<NodeState>,
    pub(crate) api_client: Option<ApiClient>,
    pub(crate) certificate: ServingCertificate,
    pub(crate) plugins: Registrations,
    pub(crate) recorder: Recorder,
}

impl Control {
    /// Pods do not depend on the socket, so the agent carries on without it.
    pub(crate) async fn serve(self) {
        let listener = match listen(Path::new(SOCKET)) {
            Ok(listener) => listener,
            Err(error) => return tracing::warn!(%error, socket = SOCKET, "keeletctl will not reach this agent"),
        };
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(tokio::time::timeout(REQUEST_TIMEOUT, self.clone().converse(stream)));
                }
                // The process is out of descriptors, which will pass.
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    async fn converse(self, mut stream: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_until(b'\n', &mut line).await?;
        let reply = match serde_json::from_slice(&line) {
            Ok(request) => self.answer(request).await.unwrap_or_else(|failure| Reply::Error(failure.message)),
            Err(error) => Reply::Error(format!("this agent does not understand the request: {error}")),
        };
        let mut bytes = serde_json::to_vec(&reply)?;
        bytes.push(b'\n');
        stream.write_all(&bytes).await
    }

    async fn answer(&self, request: Request) -> Result<Reply, Failure> {
        let unknown = |name: &PodName| Reply::Error(format!("this node has no pod {name}"));
        match request {
            Request::Pods => self.core.ask(|core, now| Reply::Pods(core.summaries(now))).await,
            Request::Explain(name) => Ok(match self.explain(name.clone()).await? {
                Some(found) => Reply::Explanation(Box::new(found)),
                None => unknown(&name),
            }),
            Request::Retry(name) => {
                self.core
                    .ask(move |core, now| core.retry(&name, now).map_or_else(|| unknown(&name), Reply::Retried))
                    .await
            }
            Request::Top => self.top().await.map(Reply::Top),
            Request::Find(word) => self.find(word).await.map(Reply::Found),
            Request::Node => Ok(Reply::Node(Box::new(self.node().await?))),
        }
    }

    async fn top(&self) -> Result<Top, Failure> {
        let (summaries, at) = self.core.ask(|core, now| (core.summaries(now), now.wall)).await?;
        let (cgroups, conditions) = (self.cgroup_manager.cgroups(), self.states.borrow().conditions.clone());
        let classes = [QosClass::Burstable, QosClass::BestEffort, QosClass::Guaranteed];
        let of_pod = |uid: &_| classes.iter().find_map(|class| sample(&cgroups.pod(uid, *class)?));
        let (ready, others): (Vec<_>, Vec<_>) = conditions.into_iter().partition(|condition| condition.kind == "Ready");
        Ok(Top {
            node: self.settings.node_name.clone(),
            at,
            not_ready: ready.into_iter().find(|condition| !condition.status).map(|condition| condition.message),
            pressure: others
                .iter()
                .filter(|condition| condition.status)
                .map(|condition| condition.kind.into())
                .collect(),
            cpu_capacity_millis: self.settings.machine.cpus * 1000,
            memory_capacity_bytes: self.settings.machine.memory_bytes,
            usage: sample(&cgroups.at("/")),
            pods: summaries
                .into_iter()
                .map(|summary| (of_pod(&summary.uid), summary))
                .map(|(sample, summary)| (summary, sample))
                .collect(),
        })
    }
}

fn sample(cgroup: &Cgroup) -> Option<Sample> {
    Some(Sample { cpu_nanos: cgroup.cpu_nanos()?, working_set_bytes: cgroup.memory()?.working_set_bytes })
}

/// The directory is closed to others before the socket exists, so there is no moment in which they could connect.
fn listen(socket: &Path) -> io::Result<UnixListener> {
    let directory = socket.parent().unwrap_or(socket);
    fs::create_dir_all(directory)?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
    // An earlier agent's socket is usually there. If it cannot be removed, binding says so.
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}
