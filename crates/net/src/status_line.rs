//! Makes hyper take the status lines that Go's HTTP client takes, such as those of a shell's `echo` into netcat.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A longer first line goes to hyper as it is.
const LONGEST_LINE: usize = 4096;

/// A connection for one request, whose answer's first line is rewritten as `HTTP/1.1 <code>`.
pub(crate) struct LenientStatusLine<S> {
    stream: S,
    phase: Phase,
    /// Read from the stream, and not yet passed on.
    held: Vec<u8>,
}

enum Phase {
    /// Nothing is read yet, since hyper refuses an answer that comes before its request.
    Requesting(Option<Waker>),
    StatusLine,
    Rest,
}

impl<S> LenientStatusLine<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, phase: Phase::Requesting(None), held: Vec::new() }
    }
}

/// The code of a line such as `HTTP/2.0  200 anything`.
fn status_code(line: &[u8]) -> Option<&[u8]> {
    let [b'0'..=b'9', b'.', b'0'..=b'9', b' ', rest @ ..] = line.strip_prefix(b"HTTP/")? else { return None };
    let code = rest.trim_ascii().split(|byte| *byte == b' ').next()?;
    (code.len() == 3 && code.iter().all(u8::is_ascii_digit)).then_some(code)
}

impl<S: AsyncRead + Unpin> AsyncRead for LenientStatusLine<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { stream, phase, held } = self.get_mut();
        if let Phase::Requesting(reader) = phase {
            *reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        while matches!(phase, Phase::StatusLine) {
            let mut buffer = [0; 1024];
            let mut buffer = ReadBuf::new(&mut buffer);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
            held.extend_from_slice(buffer.filled());
            let end = held.iter().position(|byte| *byte == b'\n');
            if let Some((line, rest)) = end.map(|end| held.split_at(end))
                && let Some(code) = status_code(line)
            {
                *held = [b"HTTP/1.1 ", code, b" \r", rest].concat();
            }
            if end.is_some() || buffer.filled().is_empty() || held.len() > LONGEST_LINE {
                *phase = Phase::Rest;
            }
        }
        if held.is_empty() {
            return Pin::new(stream).poll_read(context, into);
        }
        let count = held.len().min(into.remaining());
        into.put_slice(held.drain(..count).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for LenientStatusLine<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Phase::Requesting(reader) = &mut self.phase {
            if let Some(reader) = reader.take() {
                reader.wake();
            }
            self.phase = Phase::StatusLine;
        }
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::{prelude::*, test_runner::RngSeed};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// What hyper reads of an answer that arrives in two parts.
    fn passed_on(answer: &str, split: usize) -> String {
        let (first, second) = answer.as_bytes().split_at(split.min(answer.len()));
        let mut connection = LenientStatusLine::new(tokio::io::join(first.chain(second), tokio::io::sink()));
        assert!(connection.read_u8().now_or_never().is_none());
        connection.write_all(b"GET").now_or_never().unwrap().unwrap();
        let mut text = String::new();
        connection.read_to_string(&mut text).now_or_never().unwrap().unwrap();
        text
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn loose_line_is_tidied(line in "HTTP/[0-9]\\.[0-9] {1,3}204( [a-z\x01 ]{0,9})?\r?\n", split in 0..30_usize) {
            prop_assert_eq!(passed_on(&format!("{line}rest\n"), split), "HTTP/1.1 204 \r\nrest\n");
        }

        #[test]
        fn anything_else_is_left_alone(answer in "(HTTP/1.1 20|HTTP/1.1 2000|SSH-2.0)?[a-z\r\n ]{0,20}", split in 0..30_usize) {
            prop_assert_eq!(passed_on(&answer, split), answer);
        }
    }
}
