//! The client of the agent's control socket.

use std::{
    io::{self, ErrorKind},
    path::PathBuf,
    time::Duration,
};

use keelet_model::control::{Explanation, NodeExplanation, PodSummary, Reply, Request, Top};
use keelet_model::{Failure, PodName};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    time::timeout,
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_REPLY: u64 = 64 << 20;

pub(crate) struct Agent {
    socket: PathBuf,
}

impl Agent {
    pub(crate) fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// In the order of their names.
    pub(crate) async fn pods(&self, namespace: Option<&str>) -> Result<Vec<PodSummary>, Failure> {
        let Reply::Pods(mut pods) = self.ask(&Request::Pods).await? else { return Err(self.misunderstood()) };
        pods.retain(|pod| is_in(pod, namespace));
        pods.sort_by(|a, b| (&a.namespace, &a.name, a.since).cmp(&(&b.namespace, &b.name, b.since)));
        Ok(pods)
    }

    pub(crate) async fn explain(&self, pod: PodName) -> Result<Explanation, Failure> {
        let Reply::Explanation(found) = self.ask(&Request::Explain(pod)).await? else {
            return Err(self.misunderstood());
        };
        Ok(*found)
    }

    /// Each pod that has this name or UID, in any namespace.
    pub(crate) async fn find(&self, word: &str) -> Result<Vec<Explanation>, Failure> {
        let Reply::Found(found) = self.ask(&Request::Find(word.into())).await? else {
            return Err(self.misunderstood());
        };
        Ok(found)
    }

    pub(crate) async fn node(&self) -> Result<NodeExplanation, Failure> {
        let Reply::Node(node) = self.ask(&Request::Node).await? else { return Err(self.misunderstood()) };
        Ok(*node)
    }

    pub(crate) async fn retry(&self, pod: PodName) -> Result<Vec<String>, Failure> {
        let Reply::Retried(ended) = self.ask(&Request::Retry(pod)).await? else { return Err(self.misunderstood()) };
        Ok(ended)
    }

    pub(crate) async fn top(&self, namespace: Option<&str>) -> Result<Top, Failure> {
        let Reply::Top(mut top) = self.ask(&Request::Top).await? else { return Err(self.misunderstood()) };
        top.pods.retain(|(pod, _)| is_in(pod, namespace));
        Ok(top)
    }

    async fn ask(&self, request: &Request) -> Result<Reply, Failure> {
        let line =
            timeout(REPLY_TIMEOUT, self.exchange(request)).await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()));
        match serde_json::from_slice(&line.map_err(|error| self.unreachable(&error))?) {
            Ok(Reply::Error(message)) => Err(Failure::failed(message)),
            Ok(reply) => Ok(reply),
            Err(error) if error.is_eof() => Err(self.unreachable(&ErrorKind::ConnectionReset.into())),
            Err(_) => Err(self.misunderstood()),
        }
    }

    async fn exchange(&self, request: &Request) -> io::Result<Vec<u8>> {
        let mut question = serde_json::to_vec(request)?;
        question.push(b'\n');
        let mut stream = UnixStream::connect(&self.socket).await?;
        stream.write_all(&question).await?;
        let mut answer = Vec::new();
        BufReader::new(stream.take(LONGEST_REPLY)).read_until(b'\n', &mut answer).await?;
        Ok(answer)
    }

    fn unreachable(&self, error: &io::Error) -> Failure {
        let socket = self.socket.display();
        Failure::unavailable(match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                format!("keelet is not running: nothing listens on {socket}. Only doctor and bundle work without it")
            }
            ErrorKind::PermissionDenied => format!("only root may open {socket}: try sudo"),
            ErrorKind::TimedOut => format!("keelet did not answer on {socket} within {REPLY_TIMEOUT:?}"),
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => format!("keelet closed {socket} without an answer"),
            _ => format!("cannot talk to keelet on {socket}: {error}"),
        })
    }

    fn misunderstood(&self) -> Failure {
        let socket = self.socket.display();
        Failure::failed(format_args!("cannot read the answer from {socket}: are keelet and keeletctl of one version?"))
    }
}

fn is_in(pod: &PodSummary, namespace: Option<&str>) -> bool {
    namespace.is_none_or(|namespace| pod.namespace == namespace)
}
