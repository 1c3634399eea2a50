//! D-Bus connections and calls, each with a deadline.

use std::{io, path::Path, time::Duration};

use serde::Serialize;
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

/// `direct` is for a socket with a single peer behind it rather than a bus.
pub(crate) async fn connect(socket: &Path, direct: bool) -> zbus::Result<Connection> {
    let stream = tokio::net::UnixStream::connect(socket).await;
    let stream = stream.map_err(|error| crate::fs::failed("connect to", socket, error))?;
    let builder = Builder::unix_stream(stream.into_std()?).method_timeout(TIMEOUT);
    let builder = if direct { builder.p2p() } else { builder };
    tokio::time::timeout(TIMEOUT, Box::pin(builder.build())).await.map_err(io::Error::from)?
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
