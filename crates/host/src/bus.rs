//! D-Bus connections and calls, each with a deadline.

use std::{io, path::Path, time::Duration};

use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};
use zbus::{Connection, DBusError, DynamicType, Message, connection::Builder};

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

pub(crate) async fn system_bus(root: &Path) -> zbus::Result<Connection> {
    build(Builder::unix_stream(open(&root.join(SYSTEM_BUS)).await?.into_std()?)).await
}

/// systemd's own socket, for a host that runs no bus.
pub(crate) async fn private_socket(root: &Path) -> zbus::Result<Connection> {
    let systemd = open(&root.join("run/systemd/private")).await?;
    let (ours, relayed) = UnixStream::pair()?;
    tokio::spawn(relay(systemd, relayed));
    build(Builder::unix_stream(ours.into_std()?).p2p()).await
}

async fn open(socket: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(socket).await.map_err(|error| crate::fs::failed("connect to", socket, error))
}

async fn build(builder: Builder<'_>) -> zbus::Result<Connection> {
    tokio::time::timeout(TIMEOUT, Box::pin(builder.method_timeout(TIMEOUT).build())).await.map_err(io::Error::from)?
}

/// Carries bytes both ways until either side closes.
async fn relay(mut systemd: UnixStream, mut client: UnixStream) -> io::Result<()> {
    let ((mut replies, mut to_systemd), (mut calls, mut to_client)) = (systemd.split(), client.split());
    let inbound = async {
        let (mut buffer, mut recent) = ([0; 2048], [0; 8]);
        loop {
            let count = replies.read(&mut buffer).await?;
            if count == 0 {
                return Ok(());
            }
            let bytes = &mut buffer[..count];
            mend_sender(bytes, &mut recent);
            to_client.write_all(bytes).await?;
        }
    };
    tokio::select! {
        ended = inbound => ended,
        ended = tokio::io::copy(&mut calls, &mut to_systemd) => ended.map(drop),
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
