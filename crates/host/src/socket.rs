//! A Unix socket that wakes its task only when there is something to do.
//!
//! The kernel announces room to write each time that the peer reads. tokio's own streams always listen for that, so
//! each call would wake the agent twice: once when the server takes the request, and once for the answer.

use std::{
    io,
    os::fd::OwnedFd,
    path::Path,
    pin::Pin,
    task::{Context, Poll, ready},
};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, Shutdown},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd},
    net::UnixStream,
};

/// The room for a read is zeroed first, so no more is offered than the kernel is likely to have.
const LARGEST_READ: usize = 16 << 10;

/// A connected stream socket.
#[derive(Debug)]
pub struct Socket {
    readable: AsyncFd<OwnedFd>,
    /// A second descriptor, only while the socket is full. epoll takes each descriptor once.
    writable: Option<AsyncFd<OwnedFd>>,
}

impl Socket {
    pub async fn connect(path: &Path) -> io::Result<Self> {
        let descriptor = UnixStream::connect(path).await?.into_std()?.into();
        Ok(Self { readable: register(descriptor, Interest::READABLE)?, writable: None })
    }
}

/// Has the runtime watch a descriptor.
#[expect(unsafe_code, reason = "tokio cannot know that the descriptor stays open")]
pub(crate) fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and nothing in this crate replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut readiness = ready!(self.readable.poll_read_ready(context))?;
            let room = into.initialize_unfilled_to(into.remaining().min(LARGEST_READ));
            let asked = room.len();
            match rustix::net::recv(&self.readable, room, RecvFlags::empty()) {
                Err(Errno::AGAIN) => readiness.clear_ready(),
                received => {
                    let (count, _) = received?;
                    // A short read has emptied it, and whatever comes next is announced.
                    if (1..asked).contains(&count) {
                        readiness.clear_ready();
                    }
                    into.advance(count);
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { readable, writable } = self.get_mut();
        loop {
            match (rustix::net::send(&*readable, bytes, SendFlags::NOSIGNAL), &writable) {
                (Err(Errno::AGAIN), Some(writable)) => ready!(writable.poll_write_ready(context))?.clear_ready(),
                (Err(Errno::AGAIN), None) => {
                    *writable = Some(register(readable.get_ref().try_clone()?, Interest::WRITABLE)?);
                }
                (sent, _) => {
                    *writable = None;
                    return Poll::Ready(Ok(sent?));
                }
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&self.readable, Shutdown::Write)?))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::UnixListener,
    };

    use super::*;

    async fn pair() -> (Socket, UnixStream) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        (Socket::connect(&path).await.unwrap(), listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn far_more_than_the_socket_holds_goes_both_ways() {
        let (ours, mut theirs) = pair().await;
        tokio::spawn(async move {
            let (mut from, mut to) = theirs.split();
            tokio::io::copy(&mut from, &mut to).await.unwrap();
        });
        let sent: Vec<u8> = (0..=250).cycle().take(8 << 20).collect();
        let ((mut reader, mut writer), mut received) = (tokio::io::split(ours), Vec::new());
        let write = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
        tokio::try_join!(write, reader.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
        assert!(reader.unsplit(writer).writable.is_none());
    }

    #[tokio::test]
    async fn a_close_is_seen_after_the_last_bytes_and_by_a_writer_that_waits() {
        let (mut ours, mut theirs) = pair().await;
        theirs.write_all(b"last").await.unwrap();
        drop(theirs);
        let mut received = String::new();
        ours.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "last");

        let ((mut ours, theirs), bytes) = (pair().await, vec![0; 8 << 20]);
        let mut write = Box::pin(ours.write_all(&bytes));
        assert!(write.as_mut().now_or_never().is_none());
        drop(theirs);
        assert!(write.await.is_err());
    }
}
