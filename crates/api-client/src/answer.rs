//! What came back for a request, and whether to believe it.
//!
//! A load balancer or proxy may answer in the API server's place, with any code. The API server's own answers are JSON
//! objects with a `kind`, which is `Status` for an error, apart from `/version`, which has a `gitVersion`. Any other
//! answer says nothing about the object.

use std::{borrow::Cow, time::Duration};

use http::StatusCode;
use keelet_model::{Failure, FailureKind, Peer, text};
use serde::Deserialize;

use crate::{client::Encoding, protobuf, transport::Reply};

/// A whole answer, whatever its code.
pub(crate) struct Answer {
    pub(crate) code: StatusCode,
    retry_after: Option<Duration>,
    is_authentic: bool,
    /// In JSON.
    body: Vec<u8>,
    /// The body as it came, if that was in protobuf.
    protobuf: Option<Vec<u8>>,
}

/// The body of an error, or the object of a watch's `ERROR` event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) code: u16,
    message: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    name: String,
    retry_after_seconds: u64,
}

impl Answer {
    pub(crate) async fn read(mut reply: Reply) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow, alias = "gitVersion")]
            kind: Cow<'a, str>,
        }
        let sent = reply.rest().await?;
        let (body, protobuf) = match reply.encoding {
            Encoding::Json => (sent, None),
            Encoding::Protobuf => (protobuf::object_to_json(&sent)?, Some(sent)),
        };
        let object = serde_json::from_slice::<Object<'_>>(&body);
        let is_authentic = object.is_ok_and(|object| reply.code.is_success() || object.kind == "Status");
        Ok(Self { code: reply.code, retry_after: reply.retry_after, is_authentic, body, protobuf })
    }

    /// Whether the API server itself has answered with this code.
    pub(crate) fn is(&self, code: StatusCode) -> bool {
        self.is_authentic && self.code == code
    }

    /// Whether the API server says that the object does not exist. Its 404 for a path that it does not serve, as while
    /// it starts, names no object.
    pub(crate) fn is_object_missing(&self) -> bool {
        let names_an_object =
            || serde_json::from_slice(&self.body).is_ok_and(|status: Status| !status.details.name.is_empty());
        self.is(StatusCode::NOT_FOUND) && names_an_object()
    }

    pub(crate) fn is_success(&self) -> bool {
        self.is_authentic && self.code.is_success()
    }

    /// How long to stay away, if whoever answered is too busy. It is zero for a 429 that does not say.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        match self.code.as_u16() {
            429 => Some(self.retry_after.unwrap_or_default()),
            500.. => self.retry_after,
            _ => None,
        }
    }

    pub(crate) fn success(self) -> Result<Vec<u8>, Failure> {
        if self.is_success() { Ok(self.body) } else { Err(self.failure()) }
    }

    /// The object, for a caller that will send it back. `None` if it came as JSON.
    pub(crate) fn success_in_protobuf(self) -> Result<Option<Vec<u8>>, Failure> {
        if self.is_success() { Ok(self.protobuf) } else { Err(self.failure()) }
    }

    /// `None` if the API server has answered with the code that the caller expects.
    pub(crate) fn unless(self, code: StatusCode) -> Result<Option<Vec<u8>>, Failure> {
        if self.is(code) { Ok(None) } else { self.success().map(Some) }
    }

    pub(crate) fn failure(&self) -> Failure {
        if self.is_authentic {
            let status: Status = serde_json::from_slice(&self.body).unwrap_or_default();
            return Status { code: self.code.as_u16(), ..status }.failure();
        }
        let kind = match self.code.as_u16() {
            // These are about the request itself, and would be the same the next time.
            400 | 413 | 414 | 431 => FailureKind::Failed,
            504 => FailureKind::Unknown,
            _ => FailureKind::Unavailable,
        };
        let message = format!("the API server, or something in front of it, answered {} with no API object", self.code);
        Failure::new(kind, message).with_peer(Peer::ApiServer)
    }
}

impl Status {
    pub(crate) fn retry_after(&self) -> Duration {
        Duration::from_secs(self.details.retry_after_seconds)
    }

    pub(crate) fn failure(&self) -> Failure {
        let kind = match self.code {
            429 | 502 | 503 => FailureKind::Unavailable,
            504 => FailureKind::Unknown,
            _ => FailureKind::Failed,
        };
        let message = match self.message.as_str() {
            "" => format!("the API server answered {}", self.code),
            message => text::printable(text::truncate(message, 2048)).to_string(),
        };
        Failure::new(kind, message).with_peer(Peer::ApiServer)
    }
}
