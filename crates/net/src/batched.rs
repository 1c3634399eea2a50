//! Fewer writes on an HTTP/2 connection.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

/// The answer to the ping with which Go's gRPC follows each request, to estimate the bandwidth. Nothing waits for it.
const BANDWIDTH_PONG: &[u8] = b"\0\0\x08\x06\x01\0\0\0\0\x02\x04\x10\x10\x09\x0e\x07\x07";

/// Holds a flush back while other tasks keep adding to it, up to the size of the buffer. It waits for no timer.
///
/// hyper flushes a request's head, its body and its end one by one, and each write wakes the server. The answer to
/// gRPC's ping travels with the next request.
pub struct Batched<S> {
    stream: BufWriter<S>,
    /// How many bytes were waiting when a flush last gave way.
    waiting: usize,
}

impl<S: AsyncWrite> Batched<S> {
    /// Wraps a connection.
    pub fn new(stream: S) -> Self {
        Self { stream: BufWriter::new(stream), waiting: 0 }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Batched<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Batched<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.stream.buffer() == BANDWIDTH_PONG {
            return Poll::Ready(Ok(()));
        }
        let waiting = self.stream.buffer().len();
        if waiting > self.waiting {
            self.waiting = waiting;
            // Has this task polled again once the others have had their turn.
            ready!(pin!(tokio::task::yield_now()).poll(context));
        }
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        self.waiting = 0;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    /// Polls once, as a connection's task does before it turns to other work.
    async fn try_flush(stream: &mut (impl AsyncWrite + Unpin)) -> bool {
        std::future::poll_fn(|context| Poll::Ready(Pin::new(&mut *stream).poll_flush(context).is_ready())).await
    }

    #[tokio::test]
    async fn a_flush_waits_only_while_more_is_written() {
        let mut stream = Batched::new(Vec::new());
        assert!(try_flush(&mut stream).await);
        for round in 0..2 {
            for part in ["head ", "body ", "end "] {
                stream.write_all(part.as_bytes()).await.unwrap();
                assert!(!try_flush(&mut stream).await);
            }
            assert_eq!(stream.stream.get_ref(), "head body end ".repeat(round).as_bytes());
            assert!(try_flush(&mut stream).await);
        }
        assert_eq!(stream.stream.get_ref(), b"head body end head body end ");
    }

    #[tokio::test]
    async fn only_the_answer_to_a_bandwidth_ping_waits_for_the_next_request() {
        let (mut stream, keepalive_pong) = (Batched::new(Vec::new()), [&BANDWIDTH_PONG[..9], &[0; 8]].concat());
        for (frame, sent) in [(&*keepalive_pong, 17), (BANDWIDTH_PONG, 17), (b"request", 41)] {
            stream.write_all(frame).await.unwrap();
            stream.flush().await.unwrap();
            assert_eq!(stream.stream.get_ref().len(), sent);
        }
    }

    #[tokio::test]
    async fn a_writer_that_never_pauses_is_not_held_back_for_ever() {
        let mut stream = Batched::new(Vec::new());
        for written in 1..=1000 {
            stream.write_all(&[0; 100]).await.unwrap();
            try_flush(&mut stream).await;
            assert!(written * 100 - stream.stream.get_ref().len() <= 8 << 10);
        }
    }

    #[tokio::test]
    async fn every_byte_reaches_a_slow_reader_in_order() {
        let (near, mut far) = duplex(64);
        let sent: Vec<u8> = (0..=250).cycle().take(50_000).collect();
        let mut received = vec![0; sent.len()];
        let mut stream = Batched::new(near);
        let write = async {
            for part in sent.chunks(9_001) {
                stream.write_all(part).await.unwrap();
                stream.flush().await.unwrap();
            }
        };
        tokio::join!(write, far.read_exact(&mut received)).1.unwrap();
        assert_eq!(received, sent);
    }
}
