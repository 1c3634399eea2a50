//! The fields of OTLP's `opentelemetry.proto.trace.v1` messages that keelet sends.

use prost::Message;

pub(crate) const EXPORT: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
pub(crate) const INTERNAL: i32 = 1;
const STATUS_ERROR: i32 = 2;

#[derive(Message)]
pub(crate) struct ExportRequest {
    #[prost(message, required, tag = "1")]
    pub(crate) resource_spans: ResourceSpans,
}

#[derive(Message)]
pub(crate) struct ResourceSpans {
    #[prost(message, required, tag = "1")]
    pub(crate) resource: Resource,
    #[prost(message, required, tag = "2")]
    pub(crate) scope_spans: ScopeSpans,
}

#[derive(Message)]
pub(crate) struct Resource {
    #[prost(message, repeated, tag = "1")]
    pub(crate) attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub(crate) struct ScopeSpans {
    #[prost(message, required, tag = "1")]
    pub(crate) scope: Scope,
    #[prost(message, repeated, tag = "2")]
    pub(crate) spans: Vec<Span>,
}

#[derive(Message)]
pub(crate) struct Scope {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) version: String,
}

#[derive(Message)]
pub(crate) struct Span {
    #[prost(bytes, tag = "1")]
    pub(crate) trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub(crate) span_id: Vec<u8>,
    #[prost(bytes, tag = "4")]
    pub(crate) parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    pub(crate) name: String,
    #[prost(int32, tag = "6")]
    pub(crate) kind: i32,
    #[prost(fixed64, tag = "7")]
    pub(crate) start_time_unix_nano: u64,
    #[prost(fixed64, tag = "8")]
    pub(crate) end_time_unix_nano: u64,
    #[prost(message, repeated, tag = "9")]
    pub(crate) attributes: Vec<KeyValue>,
    #[prost(message, optional, tag = "15")]
    pub(crate) status: Option<Status>,
}

#[derive(Message, PartialEq)]
pub(crate) struct Status {
    #[prost(string, tag = "2")]
    message: String,
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
pub(crate) struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

#[derive(Message)]
struct AnyValue {
    #[prost(string, required, tag = "1")]
    string_value: String,
}

pub(crate) fn attribute(key: &str, value: &str) -> KeyValue {
    KeyValue { key: key.into(), value: AnyValue { string_value: value.into() } }
}

pub(crate) fn error(message: &str) -> Status {
    Status { message: message.into(), code: STATUS_ERROR }
}
