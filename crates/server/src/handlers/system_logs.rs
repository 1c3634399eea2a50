//! `/logs/`: the files of the node's log directory, and nothing outside it.

use std::{
    fmt::Write,
    fs::{self, File},
    io::{self, ErrorKind},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderName, HeaderValue, StatusCode, header};
use keelet_host::Bulkhead;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::{Mode, OFlags};

use super::{
    Call,
    log_query::{self, LogQuery},
};
use crate::{
    api::Api,
    reply::{self, Chunks, Refusal, Reply, TEXT},
};

const ESCAPED_IN_LINKS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');
const CHUNK_BYTES: u64 = 256 << 10;
/// Whose threads are used, so that a mount that hangs in the log directory holds up nothing else.
const OWNER: &str = "/logs";

pub(super) enum Entry {
    File(LogFile),
    /// A directory's names end with a slash.
    Directory(Vec<String>),
}

pub(super) struct LogFile {
    file: File,
    /// Relative to the log directory.
    path: String,
    pub(super) length: u64,
}

pub(super) async fn serve(api: &Api, call: &Call) -> Result<Reply, Refusal> {
    if !api.settings.enable_system_log_handler {
        return Err(Refusal::disabled("logs endpoint is"));
    }
    let query = if api.settings.enable_system_log_query { LogQuery::parse(&call.query)? } else { None };
    let path = match query {
        Some(LogQuery::Services { names, filters }) => return log_query::serve_services(api, &names, &filters).await,
        Some(LogQuery::File(path)) => path,
        None => call.arguments.join("/"),
    };
    match open(api, path).await.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => Refusal::no_such_page(),
        ErrorKind::PermissionDenied => Refusal::new(StatusCode::FORBIDDEN, "403 Forbidden\n"),
        _ => Refusal::internal(error),
    })? {
        Entry::File(file) => send_file(api, call, file),
        Entry::Directory(names) if call.request.uri().path().ends_with('/') => Ok(listing(&names)),
        Entry::Directory(_) => {
            let name = utf8_percent_encode(call.arguments.last().map_or("logs", String::as_str), ESCAPED_IN_LINKS);
            with_status(reply::whole(TEXT, ""), StatusCode::MOVED_PERMANENTLY, header::LOCATION, &format!("{name}/"))
        }
    }
}

/// `path` is relative to the log directory.
pub(super) async fn open(api: &Api, path: String) -> io::Result<Entry> {
    let (root, relative) = (api.settings.system_log_dir.clone(), path.clone());
    api.files.run(OWNER, &path, move || open_beneath(&root, &relative)).await?
}

impl LogFile {
    /// The bytes in `range`, or as many as the file still has.
    pub(super) fn read(self, files: Bulkhead, range: Range<u64>) -> Chunks {
        let (log, end) = (Arc::new(self), range.end);
        let next = move |offset: u64| {
            let (files, log) = (files.clone(), log.clone());
            async move {
                let path = log.path.clone();
                let read = move || log.read_chunk(offset..end.min(offset + CHUNK_BYTES));
                let chunk = files.run(OWNER, &path, read).await??;
                let after = offset + chunk.len() as u64;
                io::Result::Ok(if chunk.is_empty() { None } else { Some((chunk, after)) })
            }
        };
        stream::try_unfold(range.start, next).boxed()
    }

    fn read_chunk(&self, range: Range<u64>) -> io::Result<Bytes> {
        let mut chunk = vec![0; (range.end - range.start) as usize];
        let count = self.file.read_at(&mut chunk, range.start)?;
        chunk.truncate(count);
        Ok(chunk.into())
    }
}

/// Links are followed, since `containers/` is made of absolute ones. What they lead to is pinned by a descriptor, and
/// opened only if it lies beneath the root and is no device or pipe. Blocks.
fn open_beneath(root: &Path, relative: &str) -> io::Result<Entry> {
    let pinned = rustix::fs::open(root.join(relative), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let metadata = fs::metadata(&path)?;
    if !fs::read_link(&path)?.starts_with(fs::canonicalize(root)?) || !(metadata.is_file() || metadata.is_dir()) {
        return Err(ErrorKind::PermissionDenied.into());
    }
    if metadata.is_file() {
        return Ok(Entry::File(LogFile { file: File::open(&path)?, path: relative.into(), length: metadata.len() }));
    }
    let mut names = Vec::new();
    for entry in fs::read_dir(&path)? {
        let entry = entry?;
        let slash = if entry.file_type().is_ok_and(|kind| kind.is_dir()) { "/" } else { "" };
        names.push(format!("{}{slash}", entry.file_name().display()));
    }
    names.sort();
    Ok(Entry::Directory(names))
}

fn listing(names: &[String]) -> Reply {
    let mut page = String::from("<!doctype html>\n<meta name=\"viewport\" content=\"width=device-width\">\n<pre>\n");
    for name in names {
        let text = name.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let _ = writeln!(page, r#"<a href="{}">{text}</a>"#, utf8_percent_encode(name, ESCAPED_IN_LINKS));
    }
    reply::whole("text/html; charset=utf-8", page + "</pre>\n")
}

fn send_file(api: &Api, call: &Call, file: LogFile) -> Result<Reply, Refusal> {
    let length = file.length;
    let asked = call.request.headers().get(header::RANGE).and_then(|value| byte_range(value.to_str().ok()?, length));
    let Range { start, end } = asked.clone().unwrap_or(0..length);
    if asked.as_ref().is_some_and(Range::is_empty) {
        let reply = reply::whole(TEXT, "invalid range: failed to overlap\n");
        return with_status(
            reply,
            StatusCode::RANGE_NOT_SATISFIABLE,
            header::CONTENT_RANGE,
            &format!("bytes */{length}"),
        );
    }
    let mut reply = reply::streamed(TEXT, file.read(api.files.clone(), start..end));
    reply.headers_mut().insert(header::CONTENT_LENGTH, (end - start).into());
    if asked.is_none() {
        return with_status(reply, StatusCode::OK, header::ACCEPT_RANGES, "bytes");
    }
    with_status(
        reply,
        StatusCode::PARTIAL_CONTENT,
        header::CONTENT_RANGE,
        &format!("bytes {start}-{}/{length}", end - 1),
    )
}

/// One range. For anything else the whole file is a valid answer.
fn byte_range(header: &str, length: u64) -> Option<Range<u64>> {
    Some(match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => length.saturating_sub(count.parse().ok()?)..length,
        (first, "") => first.parse().ok()?..length,
        (first, last) => first.parse().ok()?..length.min(last.parse::<u64>().ok()?.saturating_add(1)),
    })
}

fn with_status(mut reply: Reply, status: StatusCode, name: HeaderName, value: &str) -> Result<Reply, Refusal> {
    *reply.status_mut() = status;
    reply.headers_mut().insert(name, HeaderValue::from_str(value).map_err(Refusal::internal)?);
    Ok(reply)
}
