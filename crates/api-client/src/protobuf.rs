//! Answers in protobuf, which costs the API server a fraction of JSON: the Services, all of which every node reads, and
//! the lease, which is all that a node at rest is sent.
//!
//! An answer is turned into the JSON of the few fields that keelet reads, so nothing else decodes it.

use keelet_model::{Failure, Peer, Timestamp};
use prost::Message;
use serde::Serialize;

use crate::client::encode;

pub(crate) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

/// `runtime.Unknown`, which wraps each object.
#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = 1)]
    type_meta: TypeMeta,
    #[prost(bytes, tag = 2)]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 1)]
    api_version: String,
    #[prost(string, tag = 2)]
    kind: String,
}

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = 1)]
    r#type: String,
    #[prost(message, required, tag = 2)]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes, tag = 1)]
    raw: Vec<u8>,
}

#[derive(Message, Serialize)]
struct ServiceList {
    #[prost(message, required, tag = 1)]
    metadata: ListMeta,
    #[prost(message, repeated, tag = 2)]
    items: Vec<Service>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ListMeta {
    #[prost(string, tag = 2)]
    resource_version: String,
    #[prost(string, tag = 3)]
    r#continue: String,
}

#[derive(Message, Serialize)]
struct Service {
    #[prost(message, required, tag = 1)]
    metadata: ObjectMeta,
    #[prost(message, required, tag = 2)]
    spec: ServiceSpec,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ObjectMeta {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 3)]
    namespace: String,
    #[prost(string, tag = 6)]
    resource_version: String,
}

#[derive(Message, Serialize)]
struct ServiceSpec {
    #[prost(message, repeated, tag = 1)]
    ports: Vec<ServicePort>,
    #[prost(string, tag = 3)]
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
}

#[derive(Message, Serialize)]
struct ServicePort {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    protocol: String,
    #[prost(int32, tag = 3)]
    port: i32,
}

#[derive(Message, Serialize)]
struct Status {
    #[prost(string, tag = 3)]
    message: String,
    #[prost(message, required, tag = 5)]
    details: StatusDetails,
    #[prost(int32, tag = 6)]
    code: i32,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusDetails {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(int32, tag = 5)]
    retry_after_seconds: i32,
}

/// The part of a Lease that a renewal changes.
#[derive(Message)]
struct Lease {
    #[prost(message, required, tag = 2)]
    spec: LeaseSpec,
}

#[derive(Message)]
struct LeaseSpec {
    #[prost(message, required, tag = 4)]
    renew_time: MicroTime,
}

#[derive(Message)]
struct MicroTime {
    #[prost(int64, required, tag = 1)]
    seconds: i64,
    #[prost(int32, required, tag = 2)]
    nanos: i32,
}

#[derive(Serialize)]
#[serde(tag = "kind")]
enum Object {
    Lease,
    ServiceList(ServiceList),
    Service(Service),
    Status(Status),
}

pub(crate) fn object_to_json(bytes: &[u8]) -> Result<Vec<u8>, Failure> {
    encode(&object(bytes)?)
}

/// The lease as the server sent it, with another `renewTime`. In protobuf a later field overrides an earlier one, so
/// whatever else the lease has goes back untouched.
pub(crate) fn renewed_lease(lease: &[u8], now: Timestamp) -> Result<Vec<u8>, Failure> {
    let mut envelope = envelope(lease)?;
    let renew_time = MicroTime { seconds: now.as_second(), nanos: now.subsec_microsecond() * 1000 };
    envelope.raw.extend(Lease { spec: LeaseSpec { renew_time } }.encode_to_vec());
    Ok([MAGIC, &envelope.encode_to_vec()].concat())
}

/// Takes the first event off a watch's stream, once all of it has come. Each has its length in front.
pub(crate) fn take_event(stream: &mut &[u8]) -> Result<Option<Vec<u8>>, Failure> {
    #[derive(Serialize)]
    struct Event {
        r#type: String,
        object: Object,
    }
    let frame = stream.split_first_chunk().and_then(|(length, rest)| {
        let length = usize::try_from(u32::from_be_bytes(*length)).ok()?;
        rest.split_at_checked(length)
    });
    let Some((frame, rest)) = frame else { return Ok(None) };
    *stream = rest;
    let event: WatchEvent = decode(frame)?;
    encode(&Event { r#type: event.r#type, object: object(&event.object.raw)? }).map(Some)
}

fn envelope(bytes: &[u8]) -> Result<Envelope, Failure> {
    decode(bytes.strip_prefix(MAGIC).ok_or_else(|| undecodable("no k8s prefix"))?)
}

fn object(bytes: &[u8]) -> Result<Object, Failure> {
    let Envelope { type_meta, raw } = envelope(bytes)?;
    match type_meta.kind.as_str() {
        "Lease" => Ok(Object::Lease),
        "ServiceList" => decode(&raw).map(Object::ServiceList),
        "Service" => decode(&raw).map(Object::Service),
        "Status" => decode(&raw).map(Object::Status),
        _ => Err(undecodable("an object of an unexpected kind")),
    }
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, Failure> {
    T::decode(bytes).map_err(undecodable)
}

fn undecodable(cause: impl std::fmt::Display) -> Failure {
    Failure::failed(format_args!("cannot decode the API server's protobuf: {cause}")).with_peer(Peer::ApiServer)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
        [&[number << 3 | 2, parts.concat().len() as u8], &parts.concat()[..]].concat()
    }

    fn event(change: &str, kind: &str, object: &[&[u8]]) -> Vec<u8> {
        let envelope = [MAGIC, &field(1, &[&field(2, &[kind.as_bytes()])]), &field(2, object)];
        let frame = [field(1, &[change.as_bytes()]), field(2, &[&field(1, &envelope)])].concat();
        [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()
    }

    fn added() -> Vec<u8> {
        let metadata = field(1, &[&field(1, &[b"web"]), &field(3, &[b"ns"]), &field(5, &[b"uid"]), &field(6, &[b"7"])]);
        let spec = field(2, &[&field(1, &[&field(2, &[b"UDP"]), b"\x18\x35"]), &field(3, &[b"10.96.0.3"])]);
        event("ADDED", "Service", &[&metadata, &spec])
    }

    #[test]
    fn events_come_out_as_the_json_that_the_server_would_have_sent() {
        let bytes = [added(), event("ERROR", "Status", &[&field(3, &[b"too old"]), b"\x30\x9a\x03"])].concat();
        let mut stream = &bytes[..];
        let mut next = || serde_json::from_slice::<Value>(&take_event(&mut stream).unwrap().unwrap()).unwrap();
        let service = json!({
            "kind": "Service",
            "metadata": {"name": "web", "namespace": "ns", "resourceVersion": "7"},
            "spec": {"clusterIP": "10.96.0.3", "ports": [{"name": "", "protocol": "UDP", "port": 53}]},
        });
        assert_eq!(next(), json!({"type": "ADDED", "object": service}));
        let details = json!({"name": "", "retryAfterSeconds": 0});
        let status = json!({"kind": "Status", "message": "too old", "code": 410, "details": details});
        assert_eq!(next(), json!({"type": "ERROR", "object": status}));
        assert!(stream.is_empty());
    }

    #[test]
    fn a_renewed_lease_has_the_new_time_and_all_that_it_had() {
        let old = [field(1, &[&field(11, &[b"a label"])]), field(2, &[&field(4, &[b"\x08\x05\x10\x07"])])].concat();
        let kind = [field(1, &[b"coordination.k8s.io/v1"]), field(2, &[b"Lease"])].concat();
        let sent = [MAGIC, &field(1, &[&kind]), &field(2, &[&old])].concat();
        let Envelope { type_meta, raw } =
            envelope(&renewed_lease(&sent, Timestamp::from_second(9).unwrap()).unwrap()).unwrap();
        let time = decode::<Lease>(&raw).unwrap().spec.renew_time;
        assert_eq!((type_meta.encode_to_vec(), time.seconds, time.nanos), (kind, 9, 0));
        assert!(raw.starts_with(&old));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn part_of_an_event_is_left_in_the_stream(length in 0..added().len()) {
            let mut stream = &added()[..length];
            prop_assert_eq!((take_event(&mut stream), stream.len()), (Ok(None), length));
        }

        #[test]
        fn a_damaged_event_is_an_error_or_json(place in 0..added().len(), byte: u8) {
            let mut damaged = added();
            damaged[place] = byte;
            if let Ok(Some(event)) = take_event(&mut &damaged[..]) {
                prop_assert!(serde_json::from_slice::<Value>(&event).is_ok());
            }
        }
    }
}
