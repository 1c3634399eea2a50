//! Lists a collection, then follows it for as long as anyone cares.

use std::{borrow::Cow, sync::Arc, time::Duration};

use http::StatusCode;
use keelet_host::standing;
use keelet_model::Failure;
use keelet_retry::Backoff;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    ApiClient,
    answer::Status,
    client::{Call, Encoding, Lane, decode, escape},
    protobuf,
    retry::{Retry, jitter},
    transport::{Reply, append},
};

/// Objects in one page of a list, which bounds the memory that a list takes.
const PAGE: usize = 200;
/// The server compresses only an answer of over 128 KiB.
const PROTOBUF_PAGE: usize = 1000;
/// The server ends a watch after between one and two times this.
const WATCH_LENGTH: Duration = Duration::from_secs(300);
/// A watch that ends sooner does not reset the back-off.
const SHORTEST_GOOD_WATCH: Duration = Duration::from_secs(1);

/// Objects are JSON without `managedFields`.
pub(crate) enum Change<'a> {
    /// A list begins. Drop the items of any that did not finish.
    Listing,
    Item(&'a [u8]),
    /// The items since `Listing` are all that there is.
    Listed,
    Put(&'a [u8]),
    Deleted(&'a [u8]),
    /// A page of the list could not be read, and will be asked for again.
    Failed(&'a Failure),
}

pub(crate) type Sink<'a> = &'a mut (dyn FnMut(Change<'_>) + Send);

/// A collection with its selector, and the form in which it is asked for.
#[derive(Clone, Copy)]
struct Query<'a> {
    path: &'a str,
    encoding: Encoding,
}

impl Query<'_> {
    fn call(self, path: &str) -> Call<'_> {
        Call::get(path).lane(Lane::Watch).accepting(self.encoding)
    }
}

/// What is known of one watched object.
#[derive(Debug, PartialEq, Eq)]
pub enum ObjectEvent<T> {
    /// The server has not answered yet.
    Unknown,
    Absent,
    Present(Arc<T>),
}

impl<T> Clone for ObjectEvent<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Absent => Self::Absent,
            Self::Present(object) => Self::Present(object.clone()),
        }
    }
}

/// The little that every object and list has.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Header<'a> {
    #[serde(borrow)]
    pub(crate) metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata<'a> {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) resource_version: String,
    r#continue: String,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

impl<'a> Header<'a> {
    /// The object that this header was read from, without `managedFields`: often half of it, and costly to decode.
    pub(crate) fn slim(&self, object: &'a [u8]) -> Cow<'a, [u8]> {
        let cut = || {
            let fields = self.metadata.managed_fields?.get();
            let (before, rest) =
                object.split_at_checked(fields.as_ptr().addr().checked_sub(object.as_ptr().addr())?)?;
            Some([before, b"null", rest.get(fields.len()..)?].concat())
        };
        cut().map_or(object.into(), Cow::Owned)
    }
}

impl ApiClient {
    /// Follows the object at `path` until the last receiver is dropped. An outage leaves the last known state in place.
    pub fn watch_one<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        path: &str,
    ) -> watch::Receiver<ObjectEvent<T>> {
        let (sender, receiver) = watch::channel(ObjectEvent::Unknown);
        let (api_client, path) = (self.clone(), path.to_owned());
        standing::spawn_finite("the watch of an object", async move {
            let mut sink = |object: Option<&[u8]>| match object.map(decode).transpose() {
                Ok(object) => {
                    sender.send_replace(object.map(Arc::new).map_or(ObjectEvent::Absent, ObjectEvent::Present));
                }
                Err(failure) => tracing::warn!("ignoring a change of {path}: {failure}"),
            };
            tokio::select! {
                () = api_client.follow_one(&path, &mut sink) => {}
                () = sender.closed() => {}
            }
        });
        receiver
    }

    /// Never returns. `None` is an object that does not exist.
    pub(crate) async fn follow_one(&self, path: &str, sink: &mut (dyn FnMut(Option<&[u8]>) + Send)) {
        let (collection, name) = path.rsplit_once('/').unwrap_or_default();
        let mut found = false;
        let mut single = |change: Change<'_>| match change {
            Change::Listing => found = false,
            Change::Item(object) | Change::Put(object) => {
                found = true;
                sink(Some(object));
            }
            Change::Listed if !found => sink(None),
            Change::Deleted(_) => sink(None),
            Change::Listed | Change::Failed(_) => {}
        };
        self.follow(collection, &format!("metadata.name%3D{name}"), &mut single).await;
    }

    /// Never returns. The field selector is already escaped.
    pub(crate) async fn follow(&self, collection: &str, selector: &str, sink: Sink<'_>) {
        self.follow_in(Encoding::Json, collection, selector, sink).await;
    }

    pub(crate) async fn follow_in(&self, encoding: Encoding, collection: &str, selector: &str, sink: Sink<'_>) {
        let query = Query { path: &format!("{collection}?fieldSelector={selector}"), encoding };
        let mut retry = retry(format!("watch {}", query.path));
        let mut version = None;
        loop {
            if version.is_none() {
                version = Some(Box::pin(self.list(query, sink)).await);
            }
            let (began, length) = (Instant::now(), jitter(WATCH_LENGTH, 1.0, 2.0));
            let watching = Box::pin(self.watch(query, length, &mut version, &mut retry, sink));
            match timeout(length + Duration::from_secs(30), watching).await.unwrap_or(Ok(())) {
                Ok(()) if began.elapsed() >= WATCH_LENGTH => {}
                // A server that shuts down ends every node's watches at the same moment.
                Ok(()) => retry.failed(Failure::unavailable("the watch has ended early")).await,
                Err(failure) => retry.failed(failure).await,
            }
        }
    }

    /// Keeps trying until it has every page, and returns the list's version. The read is consistent: a stale list
    /// would bring back pods that have moved on.
    async fn list(&self, query: Query<'_>, sink: Sink<'_>) -> String {
        let mut retry = retry(format!("list {}", query.path));
        let mut token = String::new();
        loop {
            match self.read_page(query, &mut token, sink).await {
                Ok(Some(version)) => return version,
                Ok(None) => retry.succeeded(),
                Err(failure) => {
                    sink(Change::Failed(&failure));
                    retry.failed(failure).await;
                }
            }
        }
    }

    /// Reads the page that `token` names, the first if it is empty, and advances it. After the last page, returns the
    /// list's version.
    async fn read_page(&self, query: Query<'_>, token: &mut String, sink: Sink<'_>) -> Result<Option<String>, Failure> {
        #[derive(Deserialize)]
        struct Page<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let limit = if query.encoding == Encoding::Protobuf { PROTOBUF_PAGE } else { PAGE };
        let path = match token.as_str() {
            "" => format!("{}&limit={limit}", query.path),
            token => format!("{}&limit={limit}&continue={}", query.path, escape(token)),
        };
        let answer =
            self.call(&Call { accepts_gzip: query.encoding == Encoding::Protobuf, ..query.call(&path) }).await?;
        // The token has expired, or is not valid for this server.
        if answer.is(StatusCode::GONE) || answer.is(StatusCode::BAD_REQUEST) {
            token.clear();
        }
        let bytes = answer.success()?;
        let Page { metadata, items } = decode(&bytes)?;
        // Some other object would pass for an empty list.
        if metadata.resource_version.is_empty() {
            return Err(Failure::failed("the API server's answer is not a list"));
        }
        if token.is_empty() {
            sink(Change::Listing);
        }
        for item in items.unwrap_or_default() {
            let object = item.get().as_bytes();
            sink(Change::Item(&decode::<Header<'_>>(object).unwrap_or_default().slim(object)));
        }
        *token = metadata.r#continue;
        if !token.is_empty() {
            return Ok(None);
        }
        sink(Change::Listed);
        Ok(Some(metadata.resource_version))
    }

    /// Watches until the stream ends. Advances `version` with each event, and clears it if only a new list can help.
    async fn watch(
        &self,
        query: Query<'_>,
        length: Duration,
        version: &mut Option<String>,
        retry: &mut Retry,
        sink: Sink<'_>,
    ) -> Result<(), Failure> {
        let (from, seconds) = (escape(version.as_deref().unwrap_or_default()).to_string(), length.as_secs());
        let path = format!(
            "{}&watch=true&allowWatchBookmarks=true&resourceVersion={from}&timeoutSeconds={seconds}",
            query.path
        );
        let call = query.call(&path);
        let mut reply = match Box::pin(self.open_stream(&call)).await? {
            Ok(reply) => reply,
            Err(refusal) => {
                // The version is too old for the server, or after a restore from backup, too new.
                if refusal.is(StatusCode::GONE) || refusal.is(StatusCode::GATEWAY_TIMEOUT) {
                    *version = None;
                }
                return Err(refusal.failure());
            }
        };
        let opened = Instant::now();
        let end = read_events(&mut reply, version, sink).await;
        if opened.elapsed() > SHORTEST_GOOD_WATCH {
            retry.succeeded();
        }
        let Some(status) = end? else { return Ok(()) };
        match status.code {
            429 | 503 => self.0.lanes.throttle(&call).pause(status.retry_after()),
            410 => {
                *version = None;
                return Ok(());
            }
            _ => *version = None,
        }
        Err(status.failure())
    }
}

/// Even the first pause is spread over a second, since a server that goes away ends all nodes' watches together.
fn retry(job: String) -> Retry {
    Retry::with_backoff(job, Backoff::new(Duration::from_secs(2), Duration::from_secs(16)))
}

/// Passes events on until the stream ends. Returns the error that the server has ended it with, if any.
async fn read_events(
    reply: &mut Reply,
    version: &mut Option<String>,
    sink: Sink<'_>,
) -> Result<Option<Status>, Failure> {
    let mut pending = Vec::new();
    while let Some(chunk) = reply.more().await? {
        append(&mut pending, &chunk)?;
        if reply.encoding == Encoding::Json && !chunk.contains(&b'\n') {
            continue;
        }
        let mut stream = pending.as_slice();
        // The same version would bring the same undecodable event again.
        let end = deliver_whole_events(&mut stream, reply.encoding, version, sink).inspect_err(|_| *version = None)?;
        if end.is_some() {
            return Ok(end);
        }
        if stream.len() < pending.len() {
            pending = stream.to_vec();
        }
    }
    Ok(None)
}

fn deliver_whole_events(
    stream: &mut &[u8],
    encoding: Encoding,
    version: &mut Option<String>,
    sink: Sink<'_>,
) -> Result<Option<Status>, Failure> {
    loop {
        let event = match encoding {
            Encoding::Json => take_line(stream).map(Cow::Borrowed),
            Encoding::Protobuf => protobuf::take_event(stream)?.map(Cow::Owned),
        };
        let Some(event) = event else { return Ok(None) };
        if let Some(status) = deliver(&event, version, sink)? {
            return Ok(Some(status));
        }
    }
}

fn take_line<'a>(stream: &mut &'a [u8]) -> Option<&'a [u8]> {
    stream.split_off(..=stream.iter().position(|byte| *byte == b'\n')?)
}

/// Passes one event on, or returns the error that it holds.
fn deliver(line: &[u8], version: &mut Option<String>, sink: Sink<'_>) -> Result<Option<Status>, Failure> {
    #[derive(Deserialize)]
    struct Event<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    let event: Event<'_> = decode(line)?;
    let object = event.object.get().as_bytes();
    let header: Header<'_> = decode(object)?;
    match event.r#type {
        "ADDED" | "MODIFIED" => sink(Change::Put(&header.slim(object))),
        "DELETED" => sink(Change::Deleted(&header.slim(object))),
        "BOOKMARK" => {}
        _ => return decode(object).map(Some),
    }
    *version = Some(header.metadata.resource_version);
    Ok(None)
}
