//! Delays a shutdown through systemd-logind, so that pods can stop first.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use keelet_retry::{Backoff, LogOnce};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use zbus::{Connection, MessageStream, Variant};

use crate::bus::{self, Object, SYSTEMD};

const LOGIND: Object<'static> = Object {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};
const ANNOUNCEMENTS: &str = "type='signal',sender='org.freedesktop.login1',\
    interface='org.freedesktop.login1.Manager',member='PrepareForShutdown'";
const RESTARTS: &str =
    "type='signal',sender='org.freedesktop.DBus',member='NameOwnerChanged',arg0='org.freedesktop.login1'";
/// The kubelet's own file, so that either agent finds what the other wrote.
const OVERRIDE: &str = "etc/systemd/logind.conf.d/99-kubelet.conf";
const FIRST_RETRY: Duration = Duration::from_millis(100);

/// The lock that delays shutdown.
#[derive(Clone, Default)]
pub struct Inhibitor(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    lock: Option<OwnedFd>,
    shutting_down: bool,
}

impl Inhibitor {
    /// Lets the shutdown go ahead. If it has been called off meanwhile, the lock is kept for the next one.
    pub fn release(&self) {
        let mut state = self.0.lock();
        if state.shutting_down {
            state.lock = None;
        }
    }
}

/// Spawns a task that holds a lock for a delay of up to `delay`, whenever D-Bus and logind are there. The channel gives
/// `true` when a shutdown begins and `false` when it is called off; dropping it ends the task. `root` is `/`, outside
/// tests.
pub fn start(root: &Path, delay: Duration) -> (Inhibitor, mpsc::UnboundedReceiver<bool>) {
    let (update, receiver) = mpsc::unbounded_channel();
    let inhibitor = Inhibitor::default();
    let task = Task { root: root.to_owned(), delay, inhibitor: inhibitor.clone(), update };
    crate::standing::spawn_finite("the watch on logind", async move {
        tokio::select! {
            () = task.run() => {}
            () = task.update.closed() => {}
        }
    });
    (inhibitor, receiver)
}

struct Task {
    root: PathBuf,
    delay: Duration,
    inhibitor: Inhibitor,
    update: mpsc::UnboundedSender<bool>,
}

impl Task {
    async fn run(&self) {
        let mut backoff = Backoff::new(FIRST_RETRY, Duration::from_secs(10));
        let mut log = LogOnce::default();
        loop {
            match self.session().await {
                Ok(()) => {
                    backoff.reset();
                    log.succeeded();
                }
                Err(error) => {
                    if log.failed(&error) {
                        tracing::warn!(%error, "graceful node shutdown waits for systemd-logind");
                    }
                }
            }
            backoff.wait().await;
        }
    }

    /// Ends when the bus or logind goes away. The lock outlasts both, so it is kept until a new one replaces it.
    async fn session(&self) -> zbus::Result<()> {
        let connection = bus::system_bus_with_descriptors(&self.root).await?;
        let mut announcements = MessageStream::for_match_rule(ANNOUNCEMENTS, &connection, None).await?;
        let mut restarts = MessageStream::for_match_rule(RESTARTS, &connection, None).await?;
        let reply = LOGIND.property(&connection, "PreparingForShutdown").await?;
        let logind = reply.header().sender().map(ToString::to_string);
        let shutting_down = bool::try_from(reply.body().deserialize::<Variant<'_>>()?)?;
        self.follow(&connection, shutting_down).await?;
        if let Err(error) = self.raise_delay(&connection).await {
            tracing::warn!(%error, "logind may not wait for the whole shutdownGracePeriod");
        }
        loop {
            let message = tokio::select! {
                biased;
                message = announcements.next() => message,
                _ = restarts.next() => None,
            };
            let Some(Ok(message)) = message else { return Ok(()) };
            // Any user can address a signal to this connection.
            if message.header().sender().map(ToString::to_string) == logind {
                let shutting_down = message.body().deserialize()?;
                self.follow(&connection, shutting_down).await?;
            }
        }
    }

    async fn follow(&self, connection: &Connection, shutting_down: bool) -> zbus::Result<()> {
        if std::mem::replace(&mut self.inhibitor.0.lock().shutting_down, shutting_down) != shutting_down {
            let _ = self.update.send(shutting_down);
        }
        if !shutting_down {
            let request = ("shutdown", "kubelet", "Kubelet needs time to handle node shutdown", "delay");
            let lock: zbus::OwnedFd = LOGIND.call(connection, "Inhibit", &request).await?.body().deserialize()?;
            self.inhibitor.0.lock().lock = Some(lock.into());
        }
        Ok(())
    }

    /// logind waits no longer than its `InhibitDelayMaxSec`, which is 5 s by default.
    async fn raise_delay(&self, connection: &Connection) -> zbus::Result<()> {
        if longest_delay(connection).await? >= self.delay {
            return Ok(());
        }
        let path = self.root.join(OVERRIDE);
        let seconds = self.delay.as_millis().div_ceil(1000);
        let write = move || {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            let text = format!("# Kubelet logind override\n[Login]\nInhibitDelayMaxSec={seconds}\n");
            crate::fs::write_atomic(&path, text.as_bytes(), 0o644)
        };
        tokio::task::spawn_blocking(write).await.map_err(std::io::Error::other)??;
        SYSTEMD.call(connection, "KillUnit", &("systemd-logind.service", "all", libc::SIGHUP)).await?;
        let mut backoff = Backoff::new(FIRST_RETRY, Duration::from_secs(2));
        for _ in 0..6 {
            backoff.wait().await;
            if longest_delay(connection).await? >= self.delay {
                return Ok(());
            }
        }
        Err(zbus::Error::Failure(format!("another file overrides InhibitDelayMaxSec={seconds} in /{OVERRIDE}")))
    }
}

async fn longest_delay(connection: &Connection) -> zbus::Result<Duration> {
    let reply = LOGIND.property(connection, "InhibitDelayMaxUSec").await?;
    Ok(Duration::from_micros(u64::try_from(reply.body().deserialize::<Variant<'_>>()?)?))
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use tokio::{
        io::{AsyncBufReadExt, AsyncReadExt, BufReader},
        net::UnixStream,
        process::{Child, Command},
    };

    use super::*;
    use crate::testing::{content, put, root};

    /// A bus of the test's own.
    async fn start_bus(root: &Path) -> Child {
        let config = format!(
            "<busconfig><listen>unix:path={}</listen><policy context='default'><allow own='*'/>\
             <allow send_destination='*'/><allow receive_sender='*'/></policy></busconfig>",
            root.join(bus::SYSTEM_BUS).display()
        );
        put(root, &[("bus.conf", &config), ("run/dbus/", "")]);
        let mut command = Command::new("dbus-daemon");
        command.args(["--nofork", "--print-address", "--config-file"]).arg(root.join("bus.conf"));
        let mut daemon = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .expect("this test needs dbus-daemon");
        BufReader::new(daemon.stdout.as_mut().unwrap()).read_line(&mut String::new()).await.unwrap();
        daemon
    }

    /// Stands in for logind and systemd. It gives the far end of each lock, and `None` when it is told to reload.
    async fn start_logind(root: &Path) -> (Connection, mpsc::UnboundedReceiver<Option<UnixStream>>) {
        let connection = bus::system_bus_with_descriptors(root).await.unwrap();
        let (mut messages, logind) = (MessageStream::from(&connection), connection.clone());
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut delay_us = 5_000_000_u64;
            while let Some(Ok(message)) = messages.next().await {
                let (header, body) = (message.header(), message.body());
                let _ = match (header.member().map(|name| name.as_str()), body.deserialize::<(&str, &str)>()) {
                    (Some("Get"), Ok((_, "PreparingForShutdown"))) => {
                        logind.reply(&header, &Variant::from(false)).await
                    }
                    (Some("Get"), _) => logind.reply(&header, &Variant::from(delay_us)).await,
                    (Some("KillUnit"), _) => {
                        delay_us = u64::MAX;
                        let _ = sender.send(None);
                        logind.reply(&header, &()).await
                    }
                    (Some("Inhibit"), _) => {
                        let (ours, theirs) = UnixStream::pair().unwrap();
                        let _ = sender.send(Some(ours));
                        logind.reply(&header, &zbus::Fd::from(&theirs)).await
                    }
                    _ => Ok(()),
                };
            }
        });
        for name in [SYSTEMD.service, LOGIND.service] {
            connection.request_name(name).await.unwrap();
        }
        (connection, receiver)
    }

    async fn announce(logind: &Connection, shutting_down: bool) {
        let sent =
            logind.emit_signal(None::<&str>, LOGIND.path, LOGIND.interface, "PrepareForShutdown", &shutting_down);
        sent.await.unwrap();
    }

    #[tokio::test]
    async fn the_lock_follows_shutdowns_and_outlasts_a_late_or_restarted_bus() {
        let root = root(&[]);
        let (inhibitor, mut update) = start(root.path(), Duration::from_secs(90));
        for _ in 0..2 {
            let mut daemon = start_bus(root.path()).await;
            let (logind, mut locks) = start_logind(root.path()).await;
            let mut lock = locks.recv().await.unwrap().unwrap();
            while let Some(newer) = locks.recv().await.unwrap() {
                lock = newer;
            }
            assert!(content(root.path(), OVERRIDE).ends_with("InhibitDelayMaxSec=90\n"));
            inhibitor.release();
            assert!(inhibitor.0.lock().lock.is_some());

            announce(&logind, true).await;
            assert_eq!(update.recv().await, Some(true));
            inhibitor.release();
            assert_eq!(lock.read(&mut [0]).await.unwrap(), 0);
            announce(&logind, false).await;
            assert_eq!(update.recv().await, Some(false));
            assert!(locks.recv().await.unwrap().is_some());
            daemon.kill().await.unwrap();
        }
    }
}
