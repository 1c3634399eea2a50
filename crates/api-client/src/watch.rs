//! Lists a collection, then follows it for as long as anyone cares.

use std::{borrow::Cow, sync::Arc, time::Duration};

use http::StatusCode;
use keelet_model::{Failure, text::printable};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    ApiClient,
    client::{Answer, Call, Lane, decode, escape},
    retry::{Retry, jitter},
    transport::append,
};

/// Objects in one page of a list, which bounds the memory that a list takes.
const PAGE: usize = 200;
/// The server ends a watch after between one and two times this.
const WATCH_LENGTH: Duration = Duration::from_secs(300);

/// Objects are JSON without `managedFields`.
pub(crate) enum Change<'a> {
    /// A list begins. Drop the items of any that did not finish.
    Listing,
    Item(&'a [u8]),
    /// The items since `Listing` are all that there is.
    Listed,
    Put(&'a [u8]),
    Deleted(&'a [u8]),
    /// The list failed, and will be tried again.
    Failed(&'a Failure),
}

pub(crate) type Sink<'a> = &'a mut (dyn FnMut(Change<'_>) + Send);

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
    /// Of a `Status`.
    code: u16,
    message: String,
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
        tokio::spawn(async move {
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
        let query = format!("{collection}?fieldSelector={selector}");
        let mut retry = Retry::new(format!("watch {query}"));
        let mut place = None;
        loop {
            if place.is_none() {
                match Box::pin(self.list(&query, sink)).await {
                    Ok(version) => place = Some(version),
                    Err(failure) => {
                        sink(Change::Failed(&failure));
                        retry.failed(failure).await;
                        continue;
                    }
                }
            }
            let (began, length) = (Instant::now(), jitter(WATCH_LENGTH, 1.0, 2.0));
            let watching = Box::pin(self.watch(&query, length, &mut place, sink));
            let outcome = timeout(length + Duration::from_secs(30), watching).await.unwrap_or(Ok(()));
            let lasted = began.elapsed() > Duration::from_secs(1);
            if lasted {
                retry.succeeded();
            }
            match outcome {
                Ok(()) if lasted => {}
                Ok(()) => retry.failed(Failure::unavailable("the watch ended at once")).await,
                Err(failure) => retry.failed(failure).await,
            }
        }
    }

    /// Returns the list's version. The read is consistent: a stale list would bring back pods that have moved on.
    async fn list(&self, query: &str, sink: Sink<'_>) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Page<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        sink(Change::Listing);
        let mut path = format!("{query}&limit={PAGE}");
        loop {
            let bytes = self.call(&Call::get(&path).lane(Lane::Exempt)).await?.success()?;
            let Page { metadata, items } = decode(&bytes)?;
            for item in items.unwrap_or_default() {
                let object = item.get().as_bytes();
                sink(Change::Item(&decode::<Header<'_>>(object).unwrap_or_default().slim(object)));
            }
            if metadata.r#continue.is_empty() {
                sink(Change::Listed);
                return Ok(metadata.resource_version);
            }
            path = format!("{query}&limit={PAGE}&continue={}", escape(&metadata.r#continue));
        }
    }

    /// Advances `place` with each event, and clears it if only a new list can help.
    async fn watch(
        &self,
        query: &str,
        length: Duration,
        place: &mut Option<String>,
        sink: Sink<'_>,
    ) -> Result<(), Failure> {
        let (version, seconds) = (escape(place.as_deref().unwrap_or_default()).to_string(), length.as_secs());
        let path =
            format!("{query}&watch=true&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}");
        let mut reply = Box::pin(self.open(&Call::get(&path))).await?;
        if !reply.code.is_success() {
            // The version is too old for the server, or after a restore from backup, too new.
            if matches!(reply.code, StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT) {
                *place = None;
            }
            return Err(Answer::read(reply).await?.failure());
        }
        let mut line = Vec::new();
        while let Some(chunk) = reply.more().await? {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                append(&mut line, piece)?;
                if piece.ends_with(b"\n")
                    && !deliver(&std::mem::take(&mut line), place, sink).inspect_err(|_| *place = None)?
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// Whether the watch goes on.
fn deliver(line: &[u8], place: &mut Option<String>, sink: Sink<'_>) -> Result<bool, Failure> {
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
        _ if matches!(header.code, 410 | 429 | 503) => {
            *place = None;
            return Ok(false);
        }
        _ => return Err(Failure::failed(printable(&header.message))),
    }
    *place = Some(header.metadata.resource_version);
    Ok(true)
}
