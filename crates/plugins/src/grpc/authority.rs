//! Go clients that dial a bare path send it as `:authority`, which `h2` rejects. This replaces the value on its way in.
//!
//! No header needs decoding for that. The replacement is never longer than the original, so the server's HPACK table
//! evicts no sooner than the client's, and every index that the client sends still means the same entry.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

const PREFACE_LENGTH: usize = 24;
const LARGEST_FRAME: usize = 16 << 10;
const LARGEST_BLOCK: usize = 64 << 10;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

/// The name's place in HPACK's static table, and its two spellings: plain and in Huffman code.
const NAME_INDEX: usize = 1;
const NAME_LITERALS: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];
const REPLACEMENT: &[u8] = b"\x01x";

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

/// Copies the client's side of an HTTP/2 connection, until it ends or breaks the protocol.
pub(super) async fn relay(client: impl AsyncRead + Unpin, mut server: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut client = BufReader::with_capacity(1024, client);
    let mut preface = [0; PREFACE_LENGTH];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    loop {
        let first = Frame::read(&mut client).await?;
        if first.kind != HEADERS {
            server.write_all(&first.encode()).await?;
            continue;
        }
        let mut block = first.fragment().ok_or(io::ErrorKind::InvalidData)?.to_vec();
        let mut flags = first.flags;
        while flags & END_HEADERS == 0 {
            let next = Frame::read(&mut client).await?;
            if next.kind != CONTINUATION || next.stream != first.stream || block.len() > LARGEST_BLOCK {
                return Err(io::ErrorKind::InvalidData.into());
            }
            block.extend(next.payload);
            flags = next.flags;
        }
        let block = replace_authority(&block).ok_or(io::ErrorKind::InvalidData)?;
        let (mut kind, mut flags, mut rest) = (HEADERS, first.flags & END_STREAM, block.as_slice());
        while flags & END_HEADERS == 0 {
            let (part, later) = rest.split_at(rest.len().min(LARGEST_FRAME));
            let last = if later.is_empty() { END_HEADERS } else { 0 };
            let frame = Frame { kind, flags: flags | last, stream: first.stream, payload: part.to_vec() };
            server.write_all(&frame.encode()).await?;
            kind = CONTINUATION;
            flags = last;
            rest = later;
        }
    }
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let [high, middle, low, kind] = from.read_u32().await?.to_be_bytes();
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > LARGEST_FRAME {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut frame =
            Self { kind, flags: from.read_u8().await?, stream: from.read_u32().await?, payload: vec![0; length] };
        from.read_exact(&mut frame.payload).await?;
        Ok(frame)
    }

    fn encode(&self) -> Vec<u8> {
        let [_, high, middle, low] = (self.payload.len() as u32).to_be_bytes();
        [&[high, middle, low, self.kind, self.flags][..], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    /// The payload of a HEADERS frame, without padding and priority.
    fn fragment(&self) -> Option<&[u8]> {
        let mut rest = self.payload.as_slice();
        let padding = if self.flags & PADDED == 0 { 0 } else { *rest.split_off_first()? };
        let start = if self.flags & PRIORITY == 0 { 0 } else { 5 };
        rest.get(start..rest.len().checked_sub(padding.into())?)
    }
}

/// `None` if the block is not HPACK (RFC 7541, section 6).
fn replace_authority(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut mended = Vec::with_capacity(rest.len());
    while let Some(first) = rest.first() {
        let (prefix_bits, has_value) = match first {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let (index, encoded) = take_integer(&mut rest, prefix_bits)?;
        mended.extend(encoded);
        if has_value {
            let name = if index == 0 { take_string(&mut rest)? } else { &[] };
            let value = take_string(&mut rest)?;
            let replace = (index == NAME_INDEX || NAME_LITERALS.contains(&name)) && value.len() >= REPLACEMENT.len();
            mended.extend(name);
            mended.extend(if replace { REPLACEMENT } else { value });
        }
    }
    Some(mended)
}

/// Returns the number, and the bytes that spell it.
fn take_integer<'a>(rest: &mut &'a [u8], prefix_bits: u32) -> Option<(usize, &'a [u8])> {
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*rest.first()?) & full;
    let mut length = 1;
    let mut more = value == full;
    while more {
        if length > 4 {
            return None;
        }
        let byte = *rest.get(length)?;
        value += usize::from(byte & 0x7f) << (7 * (length - 1));
        more = byte & 0x80 != 0;
        length += 1;
    }
    Some((value, rest.split_off(..length)?))
}

/// Returns the string as it is encoded, with its length in front.
fn take_string<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, prefix) = take_integer(&mut { *rest }, 7)?;
    rest.split_off(..prefix.len() + length)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::{prelude::*, test_runner::RngSeed};
    use tokio::net::UnixStream;

    use super::*;
    use crate::{grpc, testing::Fake};

    #[tokio::test]
    async fn a_socket_path_is_accepted_as_authority_and_again_by_its_index() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("s");
        let _server = grpc::listen(&path, Arc::new(Fake(|_: &str, _| Ok(grpc::reply(&()))))).unwrap();
        for name in [&b"\x41"[..], b"\x40\x0a:authority", b"\x40\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"] {
            let frame =
                |kind, flags, stream, payload: &[u8]| Frame { kind, flags, stream, payload: payload.into() }.encode();
            let conversation = [
                b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
                frame(4, 0, 0, b""),
                frame(
                    HEADERS,
                    PADDED | PRIORITY,
                    1,
                    &[b"\x02\0\0\0\0\x10\x83\x86\x84", name, b"\x0b/run\0\0"].concat(),
                ),
                frame(CONTINUATION, END_HEADERS, 1, b"/a.sock"),
                frame(0, END_STREAM, 1, &[0; 5]),
                frame(HEADERS, END_HEADERS, 3, b"\x83\x86\x84\xbe"),
                frame(0, END_STREAM, 3, &[0; 5]),
            ];
            let mut client = UnixStream::connect(&path).await.unwrap();
            client.write_all(&conversation.concat()).await.unwrap();
            let mut answers = 0;
            while answers < 2 {
                let frame = Frame::read(&mut client).await.unwrap();
                assert!(![3, 7].contains(&frame.kind), "the server gave up on stream {}", frame.stream);
                answers += usize::from(frame.kind == 0);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_block_grows_or_changes_twice(block in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..24)) {
            if let Some(mended) = replace_authority(&block) {
                prop_assert!(mended.len() <= block.len());
                prop_assert_eq!(replace_authority(&mended), Some(mended));
            }
        }
    }
}
