//! Finds plugins by their sockets in `plugins_registry`. Each socket has a task, which lasts as long as the socket.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use futures::{StreamExt, future::BoxFuture};
use inotify::{Inotify, WatchMask, Watches};
use keelet_host::fs::cannot;
use keelet_model::{Failure, control::PluginState};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    files,
    grpc::{self, Socket},
    proto::registration::{PluginInfo, RegistrationStatus},
    tasks::{self, Retries},
};

pub(crate) const GET_INFO: &str = "/pluginregistration.Registration/GetInfo";
pub(crate) const NOTIFY: &str = "/pluginregistration.Registration/NotifyRegistrationStatus";
const TIMEOUT: Duration = Duration::from_secs(10);

/// A plugin that asks to be registered.
pub(crate) struct DiscoveredPlugin {
    pub(crate) name: String,
    pub(crate) endpoint: Socket,
    pub(crate) versions: Vec<String>,
    pub(crate) created: SystemTime,
    pub(crate) report: Report,
}

/// Takes what is wrong with a plugin that stays registered, for `keeletctl node`.
type Report = Box<dyn Fn(Option<&Failure>) + Send + Sync>;

/// Keeps a plugin registered until it is dropped, or ends with the reason why the plugin is lost.
pub(crate) type Session = BoxFuture<'static, Failure>;

#[async_trait]
pub(crate) trait PluginHandler: Send + Sync {
    async fn register(self: Arc<Self>, discovered: DiscoveredPlugin) -> Result<Session, Failure>;
}

/// By the type that plugins give.
pub(crate) type Handlers = Arc<[(&'static str, Arc<dyn PluginHandler>)]>;

/// How the registration of each socket in `plugins_registry` stands.
#[derive(Clone, Default)]
pub struct Registrations(Arc<Mutex<BTreeMap<PathBuf, PluginState>>>);

impl Registrations {
    /// In the order of their sockets.
    pub fn list(&self) -> Vec<PluginState> {
        self.0.lock().values().cloned().collect()
    }

    fn update(&self, socket: &Socket, change: impl FnOnce(&mut PluginState)) {
        if let Some(state) = self.0.lock().get_mut(&socket.0) {
            change(state);
        }
    }
}

/// A socket that is made anew at the same path is another plugin.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Found {
    path: PathBuf,
    inode: u64,
    created: SystemTime,
}

pub(crate) async fn watch(directory: PathBuf, handlers: Handlers, registrations: Registrations) {
    let mut plugins = BTreeMap::new();
    let mut retries = Retries::default();
    loop {
        let Err(failure) = scan_on_events(&directory, &handlers, &registrations, &mut plugins).await;
        retries.after_failure(format!("watch {}", directory.display()), &failure).await;
    }
}

/// After any event the whole directory is scanned, so lost or reordered events do no harm.
async fn scan_on_events(
    directory: &Path,
    handlers: &Handlers,
    registrations: &Registrations,
    plugins: &mut BTreeMap<Found, AbortOnDropHandle<()>>,
) -> Result<std::convert::Infallible, Failure> {
    let events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024])).map_err(Failure::failed)?;
    let watches = events.watches();
    let mut events = events.ready_chunks(32);
    loop {
        let (directory, mut watches) = (directory.to_owned(), watches.clone());
        let sockets = keelet_host::blocking_io(move || {
            files::make_dir(&directory)?;
            let mut sockets = Vec::new();
            scan(&directory, &mut watches, &mut sockets).map(|()| sockets)
        })
        .await?;
        plugins.retain(|known, _| sockets.contains(known));
        registrations.0.lock().retain(|path, _| sockets.iter().any(|found| found.path == *path));
        for found in sockets {
            plugins.entry(found).or_insert_with_key(|found| {
                let socket = found.path.display().to_string();
                let state =
                    PluginState { socket, problem: Some("it has not answered yet".into()), ..Default::default() };
                registrations.0.lock().insert(found.path.clone(), state);
                let socket = Socket(found.path.clone());
                tasks::spawn(keep_registered(socket, found.created, handlers.clone(), registrations.clone()))
            });
        }
        let batch = events.next().await.ok_or_else(|| Failure::failed("the events ended"))?;
        for event in batch {
            event.map_err(Failure::failed)?;
        }
    }
}

fn scan(directory: &Path, watches: &mut Watches, sockets: &mut Vec<Found>) -> io::Result<()> {
    let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::DELETE_SELF | WatchMask::MOVE_SELF;
    files::present(watches.add(directory, mask)).map_err(cannot("watch", directory))?;
    for name in files::names(directory)?.into_iter().filter(|name| !name.starts_with('.')) {
        let path = directory.join(name);
        let Ok(facts) = fs::metadata(&path) else { continue };
        if facts.file_type().is_socket() {
            sockets.push(Found { inode: facts.ino(), created: facts.modified()?, path });
        } else if facts.is_dir() && !path.is_symlink() {
            scan(&path, watches, sockets)?;
        }
    }
    Ok(())
}

async fn keep_registered(socket: Socket, created: SystemTime, handlers: Handlers, registrations: Registrations) {
    let mut retries = Retries::default();
    loop {
        let failure = match register(&socket, created, &handlers, &registrations).await {
            Ok(session) => {
                registrations.update(&socket, |state| state.problem = None);
                let began = tokio::time::Instant::now();
                let failure = session.await;
                if began.elapsed() > TIMEOUT {
                    retries = Retries::default();
                }
                failure
            }
            Err(failure) => failure,
        };
        registrations.update(&socket, |state| state.problem = Some(failure.message.clone()));
        retries.after_failure(format!("register the plugin at {}", socket.0.display()), &failure).await;
    }
}

async fn register(
    socket: &Socket,
    created: SystemTime,
    handlers: &Handlers,
    registrations: &Registrations,
) -> Result<Session, Failure> {
    let info: PluginInfo = grpc::call(socket, GET_INFO, &(), TIMEOUT).await.map_err(grpc::failure)?;
    registrations.update(socket, |state| {
        state.kind.clone_from(&info.r#type);
        state.name.clone_from(&info.name);
    });
    let endpoint = if info.endpoint.is_empty() { socket.clone() } else { Socket(info.endpoint.into()) };
    let (states, own) = (registrations.clone(), socket.clone());
    let report = Box::new(move |problem: Option<&Failure>| {
        states.update(&own, |state| state.problem = problem.map(|failure| failure.message.clone()));
    });
    let discovered =
        DiscoveredPlugin { name: info.name.clone(), endpoint, versions: info.supported_versions, created, report };
    let outcome = match handlers.iter().find(|(kind, _)| *kind == info.r#type) {
        Some((_, handler)) => handler.clone().register(discovered).await,
        None => Err(Failure::failed(format_args!("no handler registered for plugin type: {:?}", info.r#type))),
    };
    let error = outcome.as_ref().err().map(|failure| format!("RegisterPlugin error -- {failure}"));
    let status = RegistrationStatus { plugin_registered: error.is_none(), error: error.unwrap_or_default() };
    let notified = grpc::call::<()>(socket, NOTIFY, &status, TIMEOUT).await;
    let session = outcome?;
    notified.map_err(grpc::failure)?;
    tracing::info!(kind = info.r#type, name = info.name, "plugin registered");
    Ok(session)
}

/// A driver's name becomes part of paths and queries, so it must be what the API takes for one.
pub(crate) fn check_driver_name(name: &str) -> Result<(), Failure> {
    if is_plain_name(name, 63) {
        Ok(())
    } else {
        Err(Failure::failed(format_args!(
            "{name:?} is not a driver's name: it must be a DNS name of up to 63 characters"
        )))
    }
}

/// Letters and digits, with `-`, `_` or `.` between them.
pub(crate) fn is_plain_name(name: &str, longest: usize) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.len() <= longest
        && name.starts_with(alphanumeric)
        && name.ends_with(alphanumeric)
        && name.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}
