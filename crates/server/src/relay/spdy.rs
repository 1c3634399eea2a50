//! As much of a SPDY/3.1 client as a runtime's streaming server needs. That server has no flow control.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::{Compression, write::ZlibEncoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A frame begins with its stream's id, or else with this and its type.
const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const PING: u32 = CONTROL | 6;
const GOAWAY: u32 = CONTROL | 7;
const FLAG_FIN: u8 = 1;
/// The length shares a word with the flags.
const MAX_LENGTH: u32 = 0x00ff_ffff;
const DATA_FRAME_BYTES: usize = 32 << 10;

/// What the server has sent.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// It has accepted a stream.
    Reply,
    Data {
        stream: u32,
        bytes: Bytes,
    },
}

/// The next frame that matters, or `None` when the server is done. Replies' headers are not needed, so not inflated.
pub(super) async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Frame>> {
    loop {
        let kind = match from.read_u32().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            kind => kind?,
        };
        let mut payload = vec![0; (from.read_u32().await? & MAX_LENGTH) as usize];
        from.read_exact(&mut payload).await?;
        match kind {
            SYN_REPLY => return Ok(Some(Frame::Reply)),
            GOAWAY => return Ok(None),
            stream @ ..0x8000_0000 => return Ok(Some(Frame::Data { stream, bytes: payload.into() })),
            _ => {}
        }
    }
}

/// The sending half of a connection.
pub(super) struct Writer<W> {
    to: W,
    /// All of a connection's headers are one zlib stream.
    headers: ZlibEncoder<Vec<u8>>,
    next_ping: u32,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    pub(super) fn new(to: W) -> Self {
        Self { to, headers: ZlibEncoder::new(Vec::new(), Compression::none()), next_ping: 1 }
    }

    /// Asks for a stream with one header. A client's ids are odd, and rise.
    pub(super) async fn open(&mut self, stream: u32, name: &str, value: &str) -> io::Result<()> {
        let mut block = 1_u32.to_be_bytes().to_vec();
        for text in [name, value] {
            block.extend(length_of(text.as_bytes())?.to_be_bytes());
            block.extend(text.as_bytes());
        }
        self.headers.write_all(&block)?;
        self.headers.flush()?;
        let block = std::mem::take(self.headers.get_mut());
        // Six zero bytes say that it has no associated stream, the highest priority and no credential slot.
        self.send(SYN_STREAM, 0, &[&stream.to_be_bytes()[..], &[0; 6], &block].concat()).await
    }

    pub(super) async fn data(&mut self, stream: u32, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(DATA_FRAME_BYTES) {
            self.send(stream, 0, chunk).await?;
        }
        Ok(())
    }

    /// Says that no more will be sent on the stream.
    pub(super) async fn finish(&mut self, stream: u32) -> io::Result<()> {
        self.send(stream, FLAG_FIN, &[]).await
    }

    /// Keeps the server from taking the session for idle.
    pub(super) async fn ping(&mut self) -> io::Result<()> {
        let id = self.next_ping;
        self.next_ping = id.wrapping_add(2);
        self.send(PING, 0, &id.to_be_bytes()).await
    }

    /// Ends the connection.
    pub(super) async fn shutdown(&mut self) -> io::Result<()> {
        self.to.shutdown().await
    }

    async fn send(&mut self, kind: u32, flags: u8, payload: &[u8]) -> io::Result<()> {
        let flags_and_length = (u32::from(flags) << 24) | length_of(payload)?;
        self.to.write_all(&[&kind.to_be_bytes()[..], &flags_and_length.to_be_bytes(), payload].concat()).await?;
        self.to.flush().await
    }
}

fn length_of(bytes: &[u8]) -> io::Result<u32> {
    match u32::try_from(bytes.len()) {
        Ok(length @ ..=MAX_LENGTH) => Ok(length),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn data_reads_back_whole_between_control_frames(length in 0..3 * DATA_FRAME_BYTES, byte: u8) {
            let (sent, mut writer) = (vec![byte; length], Writer::new(Vec::new()));
            let write = async {
                writer.open(3, "streamtype", "stdin").await?;
                writer.data(3, &sent).await?;
                writer.ping().await?;
                writer.finish(3).await
            };
            write.now_or_never().unwrap().unwrap();
            let (mut wire, mut received) = (writer.to.as_slice(), Vec::new());
            while let Some(Frame::Data { stream: 3, bytes }) = read(&mut wire).now_or_never().unwrap().unwrap() {
                received.extend(bytes);
            }
            prop_assert!(wire.is_empty() && received == sent);
        }

        #[test]
        fn a_frame_that_breaks_off_is_never_passed_on(cut in 0..12_usize) {
            let mut wire = &b"\0\0\0\x03\0\0\0\x04data"[..cut];
            prop_assert!(!matches!(read(&mut wire).now_or_never().unwrap(), Ok(Some(_))));
        }
    }
}
