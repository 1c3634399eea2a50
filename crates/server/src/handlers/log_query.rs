//! `/logs/?query=`: a service's log from the journal, or else from its file in the log directory.

use std::{ffi::OsStr, io, process::Stdio, time::Duration};

use futures::{StreamExt, stream};
use http::StatusCode;
use jiff::Timestamp;
use keelet_model::text::quote;
use tokio::{process::Command, sync::OwnedSemaphorePermit, time::timeout};
use tokio_util::io::ReaderStream;

use super::system_logs::{self, Entry};
use crate::{
    api::Api,
    query::Query,
    reply::{self, Chunks, Refusal, Reply, TEXT},
};

/// Each runs a `journalctl`, which can take a core and much memory.
pub(crate) const CONCURRENT_LOG_QUERIES: usize = 4;
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SERVICES: usize = 4;
const MAX_SERVICE_LENGTH: usize = 256;
const MAX_TAIL_LINES: i64 = 100_000;

/// What a query asks for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum LogQuery {
    /// A path relative to the log directory.
    File(String),
    /// `filters` are arguments for `journalctl`.
    Services { names: Vec<String>, filters: Vec<String> },
}

impl LogQuery {
    /// `None` if the request has no query. As from the kubelet, a value that cannot be read gets 400, and one that is
    /// out of bounds 406.
    pub(super) fn parse(query: &Query) -> Result<Option<Self>, Refusal> {
        let filters = filters(query)?;
        let targets = query.all("query").filter(|target| !target.trim().is_empty());
        let (files, names): (Vec<_>, Vec<_>) = targets.partition(|target| target.contains(['/', '\\']));
        match (files.as_slice(), names.len()) {
            ([], 0) if query.get("query").is_some() => Err(Refusal::bad_request("query: cannot be empty\n")),
            ([], 0) if filters.is_empty() => Ok(None),
            ([], 0) => Err(invalid("query", "cannot be empty with options")),
            ([], 1..=MAX_SERVICES) => {
                let names = names.into_iter().map(service_name).collect::<Result<_, _>>()?;
                Ok(Some(Self::Services { names, filters }))
            }
            ([], _) => Err(invalid("query", format!("must have at most {MAX_SERVICES} items"))),
            (_, 1..) => Err(invalid("query", "cannot specify a file and service")),
            ([_], 0) if !filters.is_empty() => Err(invalid("query", "cannot specify file with options")),
            ([file], 0) => Ok(Some(Self::File(relative_path(file)?))),
            _ => Err(invalid("query", "cannot specify more than one file")),
        }
    }
}

fn invalid(parameter: &str, problem: impl std::fmt::Display) -> Refusal {
    Refusal::new(StatusCode::NOT_ACCEPTABLE, format!("{parameter}: {problem}\n"))
}

fn service_name(name: &str) -> Result<String, Refusal> {
    if name.len() > MAX_SERVICE_LENGTH {
        return Err(invalid("query", format!("a service's name has at most {MAX_SERVICE_LENGTH} characters")));
    }
    if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c)) {
        return Err(invalid("query", format!("{} contains unsupported characters", quote(name))));
    }
    Ok(name.into())
}

fn relative_path(file: &str) -> Result<String, Refusal> {
    let segments: Vec<_> = file.split('/').filter(|segment| !segment.is_empty()).collect();
    if segments.contains(&"..") || file.contains('\0') {
        return Err(invalid("query", format!("{} is not a path in the log directory", quote(file))));
    }
    Ok(segments.join("/"))
}

/// Each value is joined to its option in one argument, so that none can pass for an option itself.
fn filters(query: &Query) -> Result<Vec<String>, Refusal> {
    let unreadable = |name, expected| Refusal::bad_request(format!("{name}: must be {expected}\n"));
    let time = |name| query.parsed::<Timestamp>(name).map_err(|_| unreadable(name, "a time in RFC 3339 format"));
    let number = |name| query.parsed::<i64>(name).map_err(|_| unreadable(name, "a whole number"));
    let (since, until, boot, tail) = (time("sinceTime")?, time("untilTime")?, number("boot")?, number("tailLines")?);
    let pattern = query.get("pattern").filter(|pattern| !pattern.is_empty());
    if since.zip(until).is_some_and(|(since, until)| since > until) {
        return Err(invalid("untilTime", "must be after `sinceTime`"));
    }
    if boot.is_some_and(|boot| boot > 0) {
        return Err(invalid("boot", "must be less than 1"));
    }
    if tail.is_some_and(|lines| !(0..=MAX_TAIL_LINES).contains(&lines)) {
        return Err(invalid("tailLines", format!("must be between 0 and {MAX_TAIL_LINES}, inclusive")));
    }
    if pattern.is_some_and(|pattern| pattern.contains('\0')) {
        return Err(invalid("pattern", "cannot hold a null character"));
    }
    let all = [
        since.map(|time| format!("--since=@{}", time.as_second())),
        until.map(|time| format!("--until=@{}", time.as_second())),
        boot.map(|boot| format!("--boot={boot}")),
        tail.map(|lines| format!("--lines={lines}")),
        pattern.map(|pattern| format!("--grep={pattern}")),
    ];
    Ok(all.into_iter().flatten().collect())
}

/// The logs of the services that the journal knows, merged, and then each other's file.
pub(super) async fn serve_services(api: &Api, names: &[String], filters: &[String]) -> Result<Reply, Refusal> {
    let busy = |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many log queries are under way\n");
    let permit = api.log_queries.clone().try_acquire_owned().map_err(busy)?;
    let journalctl = api.settings.journalctl.as_os_str();
    let units = journal_units(journalctl).await;
    let is_in_journal = |name: &&String| {
        units.lines().any(|unit| unit == *name || unit.strip_suffix(".service") == Some(name.as_str()))
    };
    let (in_journal, in_files): (Vec<_>, Vec<_>) = names.iter().partition(is_in_journal);
    if !in_files.is_empty() && !filters.is_empty() {
        let names = Vec::from_iter(in_files.iter().map(|name| name.as_str())).join(" ");
        let text = format!("\noptions present and query resolved to log files for [{names}]\n");
        return Ok(reply::whole(TEXT, text + "try without specifying options\n"));
    }
    let mut parts = Vec::new();
    if !in_journal.is_empty() {
        let mut command = journal_command(journalctl);
        command.args(["--utc", "--output=short-precise"]).args(filters);
        command.args(in_journal.iter().map(|name| format!("--unit={name}")));
        parts.push(output_of(command, permit).map_err(|error| Refusal::internal(format!("journalctl: {error}\n")))?);
    }
    for name in in_files {
        parts.push(service_file(api, name).await);
    }
    Ok(reply::streamed(TEXT, stream::iter(parts).flatten().boxed()))
}

fn journal_command(journalctl: &OsStr) -> Command {
    let mut command = Command::new(journalctl);
    command.arg("--no-pager").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// One name a line. It is empty on a machine without a journal.
async fn journal_units(journalctl: &OsStr) -> String {
    let mut command = journal_command(journalctl);
    command.arg("--field=_SYSTEMD_UNIT");
    match timeout(JOURNAL_TIMEOUT, command.output()).await {
        Ok(Ok(output)) => String::from_utf8_lossy(&output.stdout).into_owned(),
        Ok(Err(_)) | Err(_) => String::new(),
    }
}

/// What the command prints. A task of its own ends it on time, even while the client does not read.
fn output_of(mut command: Command, permit: OwnedSemaphorePermit) -> io::Result<Chunks> {
    let mut child = command.spawn()?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    let finished = tokio::spawn(async move {
        let _permit = permit;
        timeout(JOURNAL_TIMEOUT, child.wait()).await.is_ok()
    });
    // A reply that was cut short must not look complete.
    let end = stream::once(finished).filter_map(|finished| async move {
        if finished.unwrap_or(false) { None } else { Some(Err(io::ErrorKind::TimedOut.into())) }
    });
    Ok(stream::select(ReaderStream::new(stdout), ReaderStream::new(stderr)).chain(end).boxed())
}

/// The first of the files in which a service of this name commonly logs, or a line that says why there is none.
async fn service_file(api: &Api, name: &str) -> Chunks {
    let mut line = format!("\nlog not found for {name}\n");
    for path in [name.to_owned(), format!("{name}.log"), format!("{name}/{name}.log")] {
        match system_logs::open(api, path).await {
            Ok(Entry::File(file)) => {
                let whole = 0..file.length;
                return file.read(api.files.clone(), whole);
            }
            Ok(Entry::Directory(_)) => {}
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
            Err(error) => {
                line = format!("\nerror getting log for {name}: {error}\n");
                break;
            }
        }
    }
    stream::iter([Ok(line.into())]).boxed()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_bad_query_is_refused_by_the_name_of_its_parameter() {
        for (query, status, parameter) in [
            ("query=+", 400, "query"),
            ("query=a&sinceTime=yesterday", 400, "sinceTime"),
            ("query=a&tailLines=x", 400, "tailLines"),
            ("query=a&tailLines=100001", 406, "tailLines"),
            ("query=a&boot=1", 406, "boot"),
            ("query=a&sinceTime=2025-01-02T00:00:00Z&untilTime=2025-01-01T00:00:00Z", 406, "untilTime"),
            ("query=a&pattern=%00", 406, "pattern"),
            ("tailLines=1", 406, "query"),
            ("query=a*", 406, "query"),
            ("query=a&query=b&query=c&query=d&query=e", 406, "query"),
            ("query=/a&query=b", 406, "query"),
            ("query=/a&query=/b", 406, "query"),
            ("query=/a&boot=0", 406, "query"),
            ("query=/a/../../b", 406, "query"),
        ] {
            let refusal = LogQuery::parse(&Query::parse(query)).unwrap_err();
            let named = refusal.message.split(':').next().unwrap();
            assert_eq!((refusal.status.as_u16(), named), (status, parameter), "{query}");
        }
        assert_eq!(LogQuery::parse(&Query::parse("other=1")), Ok(None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_file_query_stays_relative(path in "[a./]{0,8}") {
            if let Ok(Some(LogQuery::File(path))) = LogQuery::parse(&Query::parse(&format!("query={path}"))) {
                prop_assert!(!path.starts_with('/') && path.split('/').all(|segment| segment != ".."));
            }
        }
    }
}
