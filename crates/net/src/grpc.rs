//! What calls to the runtime and to plugins share.

use bytes::{Buf, BufMut, Bytes};
use keelet_model::{Failure, FailureKind};
use tonic::{
    Code, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

/// Worded as Go's gRPC words it, which is what people search for.
pub fn failure(status: Status) -> Failure {
    let kind = match status.code() {
        Code::DeadlineExceeded | Code::Cancelled => FailureKind::Unknown,
        Code::Unavailable => FailureKind::Unavailable,
        _ => FailureKind::Failed,
    };
    Failure::new(kind, format_args!("rpc error: code = {:?} desc = {}", status.code(), status.message()))
}

/// Passes messages through tonic as bytes, so that its machinery is compiled once for all of them.
pub struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
