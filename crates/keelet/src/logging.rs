//! Log lines in the kubelet's two formats, so that whatever parsed its log parses ours.

mod queue;

use std::{
    fmt::{self, Write as _},
    io,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use keelet_model::{
    Timestamp,
    text::{printable, quote},
};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span,
};

use self::queue::Queue;

/// The `-v` from which the core's debug lines, each pod's steps, are written. Most distributions run at 2.
const STEPS: u32 = 2;
/// The same for all other debug lines, which can repeat.
const DEBUG: u32 = 3;
/// How long an agent that is exiting waits for its last lines to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static VERBOSITY: AtomicU32 = AtomicU32::new(0);

/// Writes out the lines that are still queued when it is dropped.
pub(crate) struct FlushGuard(Queue);

impl Drop for FlushGuard {
    fn drop(&mut self) {
        self.0.flush(FLUSH_TIMEOUT);
    }
}

/// Sends the log to stderr. Keep the guard until the process ends.
pub(crate) fn start(json: bool, verbosity: u32) -> io::Result<FlushGuard> {
    set_verbosity(verbosity);
    let render = if json { Line::json } else { Line::text };
    let queue = Queue::start(io::stderr(), move |lines| {
        let message = "log lines were dropped, because stderr did not take them".into();
        let line = Line { message, fields: vec![("lines", lines.to_string())] };
        render(line, Level::WARN, Timestamp::now(), concat!("logging.rs:", line!()))
    })?;
    tracing::subscriber::set_global_default(Log { render, queue: queue.clone() }).map_err(io::Error::other)?;
    std::panic::set_hook(Box::new(|panic| tracing::error!("a bug: {panic}")));
    Ok(FlushGuard(queue))
}

pub(crate) fn set_verbosity(verbosity: u32) {
    VERBOSITY.store(verbosity, Ordering::Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

/// keelet logs events and no spans, so there is no state to keep.
struct Log {
    render: fn(Line, Level, Timestamp, &str) -> String,
    queue: Queue,
}

#[derive(Default)]
struct Line {
    message: String,
    fields: Vec<(&'static str, String)>,
}

/// The `-v` from which a debug line is written.
fn least_verbosity(metadata: &Metadata<'_>) -> u32 {
    if metadata.target().starts_with("keelet_core") { STEPS } else { DEBUG }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Libraries log the headers and frames that they handle, which hold credentials.
        let is_own = metadata.target().starts_with("keelet");
        let is_written = match *metadata.level() {
            Level::ERROR | Level::WARN => true,
            Level::INFO => is_own,
            Level::DEBUG => is_own && VERBOSITY.load(Ordering::Relaxed) >= least_verbosity(metadata),
            _ => false,
        };
        metadata.is_event() && is_written
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if VERBOSITY.load(Ordering::Relaxed) >= STEPS { LevelFilter::DEBUG } else { LevelFilter::INFO })
    }

    fn event(&self, event: &Event<'_>) {
        let (mut line, metadata) = (Line::default(), event.metadata());
        event.record(&mut line);
        let file = metadata.file().unwrap_or_default().rsplit('/').next().unwrap_or_default();
        let caller = format!("{file}:{}", metadata.line().unwrap_or_default());
        self.queue.push((self.render)(line, *metadata.level(), Timestamp::now(), &caller));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.to_owned(),
            name => self.fields.push((name, value.to_owned())),
        }
    }
}

impl Line {
    fn text(self, level: Level, at: Timestamp, caller: &str) -> String {
        let severity = match level {
            Level::ERROR => 'E',
            Level::WARN => 'W',
            _ => 'I',
        };
        let (time, pid) = (at.strftime("%m%d %H:%M:%S.%6f"), std::process::id());
        let mut text = format!("{severity}{time} {pid:7} {caller}] {}", printable(&self.message));
        for (name, value) in &self.fields {
            let _ = write!(text, " {name}={}", quote(value));
        }
        text + "\n"
    }

    fn json(self, level: Level, at: Timestamp, caller: &str) -> String {
        let mut object: serde_json::Map<_, _> =
            self.fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        object.insert("ts".into(), (at.as_microsecond() as f64 / 1000.0).into());
        object.insert("level".into(), level.as_str().to_lowercase().into());
        object.insert("caller".into(), caller.into());
        object.insert("msg".into(), self.message.into());
        if level != Level::ERROR {
            object.insert("v".into(), if level > Level::INFO { STEPS } else { 0 }.into());
        }
        format!("{}\n", serde_json::Value::Object(object))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_pods_cannot_forge_a_line() {
        let line = || Line { message: "a\nE0101 b".into(), fields: vec![("pod", "x\"\n\x1b[2J".into())] };
        let at = Timestamp::from_second(86_400).unwrap();
        let (text, json) = (line().text(Level::WARN, at, "f.rs:1"), line().json(Level::WARN, at, "f.rs:1"));
        assert!(text.starts_with("W0102 00:00:00.000000 "), "{text}");
        for rendered in [&text, &json] {
            assert_eq!(rendered.matches(char::is_control).collect::<String>(), "\n");
        }
        let parsed: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!((parsed["msg"].as_str(), parsed["ts"].as_f64()), (Some("a\nE0101 b"), Some(86_400_000.0)));
    }
}
