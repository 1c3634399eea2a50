//! D-Bus connections and calls, each with a deadline.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    path::Path,
    time::Duration,
};

use async_trait::async_trait;
use serde::Serialize;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};
use zbus::{
    Connection, DBusError, DynamicType, Message,
    connection::{
        Builder,
        socket::{BoxedSplit, ReadHalf, WriteHalf},
    },
};

use crate::{Socket, fs::cannot};

pub(crate) const SYSTEM_BUS: &str = "run/dbus/system_bus_socket";
const TIMEOUT: Duration = Duration::from_secs(25);

/// An interface of an object.
#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    pub(crate) service: &'a str,
    pub(crate) path: &'a str,
    pub(crate) interface: &'a str,
}

pub(crate) const SYSTEMD: Object<'static> = Object {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};

/// One direction of a connection that passes no descriptors.
#[derive(Debug)]
struct Inbound {
    stream: BufReader<io::ReadHalf<Socket>>,
    /// On systemd's own socket, the state of [`mend_sender`].
    recent: Option<[u8; 8]>,
}

#[derive(Debug)]
struct Outbound(io::WriteHalf<Socket>);

/// For a caller that is passed descriptors.
pub(crate) async fn system_bus_with_descriptors(root: &Path) -> zbus::Result<Connection> {
    let socket = root.join(SYSTEM_BUS);
    let stream = UnixStream::connect(&socket).await.map_err(cannot("connect to", &socket))?;
    build(Builder::unix_stream(stream.into_std()?)).await
}

pub(crate) async fn system_bus(root: &Path) -> zbus::Result<Connection> {
    build(open(&root.join(SYSTEM_BUS), None).await?).await
}

/// systemd's own socket, for a host that runs no bus.
pub(crate) async fn private_socket(root: &Path) -> zbus::Result<Connection> {
    build(open(&root.join("run/systemd/private"), Some([0; 8])).await?.p2p()).await
}

async fn open(socket: &Path, recent: Option<[u8; 8]>) -> io::Result<Builder<'static>> {
    let (reader, writer) = io::split(Socket::connect(socket).await.map_err(cannot("connect to", socket))?);
    let inbound = Box::new(Inbound { stream: BufReader::new(reader), recent });
    Ok(Builder::socket(BoxedSplit::new(inbound, Box::new(Outbound(writer)))))
}

async fn build(builder: Builder<'_>) -> zbus::Result<Connection> {
    tokio::time::timeout(TIMEOUT, Box::pin(builder.method_timeout(TIMEOUT).build())).await.map_err(io::Error::from)?
}

#[async_trait]
impl ReadHalf for Inbound {
    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let count = self.stream.read(buffer).await?;
        if let Some(recent) = &mut self.recent {
            mend_sender(&mut buffer[..count], recent);
        }
        Ok((count, Vec::new()))
    }
}

#[async_trait]
impl WriteHalf for Outbound {
    async fn sendmsg(&mut self, bytes: &[u8], _: &[BorrowedFd<'_>]) -> io::Result<usize> {
        self.0.write(bytes).await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.0.shutdown().await
    }
}

/// On its own socket systemd signs as `org.freedesktop.systemd1`, and zbus refuses a sender that does not begin with
/// `:`. `recent` holds the bytes that came before these. What is matched has NULs in it, so no text can hold it.
fn mend_sender(bytes: &mut [u8], recent: &mut [u8; 8]) {
    const SENDER_FIELD: u8 = 7;
    let [a, b, c, d] = (SYSTEMD.service.len() as u32).to_ne_bytes();
    for byte in bytes {
        if *recent == [SENDER_FIELD, 1, b's', 0, a, b, c, d] {
            *byte = b':';
        }
        recent.rotate_left(1);
        recent[7] = *byte;
    }
}

/// The name of the error that the other side answered with, without its namespace.
pub(crate) fn error_name(error: &zbus::Error) -> Option<String> {
    let name = match error {
        zbus::Error::MethodError(name, ..) => name.to_string(),
        zbus::Error::FDO(standard) => standard.name().to_string(),
        _ => return None,
    };
    name.rsplit('.').next().map(str::to_owned)
}

impl Object<'_> {
    pub(crate) async fn call(
        self,
        connection: &Connection,
        method: &str,
        arguments: &(impl Serialize + DynamicType + Sync),
    ) -> zbus::Result<Message> {
        Box::pin(connection.call_method(Some(self.service), self.path, Some(self.interface), method, arguments)).await
    }

    /// The reply holds a variant.
    pub(crate) async fn property(self, connection: &Connection, name: &str) -> zbus::Result<Message> {
        let properties = Object { interface: "org.freedesktop.DBus.Properties", ..self };
        properties.call(connection, "Get", &(self.interface, name)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemds_signature_is_mended_wherever_a_read_ends() {
        let field = |name: &[u8]| [b"..\x07\x01s\0", &24_u32.to_ne_bytes()[..], name, b"\0org"].concat();
        for cut in 0..20 {
            let (mut bytes, mut recent) = (field(b"org.freedesktop.systemd1"), [0; 8]);
            let (first, second) = bytes.split_at_mut(cut);
            mend_sender(first, &mut recent);
            mend_sender(second, &mut recent);
            assert_eq!(bytes, field(b":rg.freedesktop.systemd1"));
        }
    }
}
