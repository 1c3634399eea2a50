//! A log as a stream of chunks. Nothing is read until the previous chunk has been taken.

use std::{io, os::unix::fs::FileExt, path::PathBuf, sync::Arc};

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};

use crate::{
    disk::READS,
    files,
    follow::{AtEnd, Followers, Successors},
    history::History,
    render::{Options, Renderer},
    segment::Segment,
    tail::{Tail, last_lines},
};

pub(crate) const CHUNK: u64 = 64 << 10;

/// What a container wrote, in chunks that need not end with a line.
pub type LogStream = BoxStream<'static, io::Result<Bytes>>;

/// What the log holds now.
pub async fn read(path: PathBuf, options: Options) -> io::Result<LogStream> {
    let live = path.clone();
    let segment = READS.run(&path, move || Segment::new(files::open_newest(&live)?)).await?;
    stream_from(path, segment, options, None).await
}

impl Followers {
    /// What the log holds and all that is added to it, across rotations, until `stopped` resolves and the rest is
    /// read. A client that is too slow misses the files that rotation has deleted.
    pub async fn follow(
        &self,
        path: PathBuf,
        options: Options,
        stopped: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<LogStream> {
        let (segment, successors) = self.track(&path, Box::pin(stopped)).await?;
        stream_from(path, segment, options, Some(successors)).await
    }
}

async fn stream_from(
    path: PathBuf,
    segment: Arc<Segment>,
    options: Options,
    successors: Option<Successors>,
) -> io::Result<LogStream> {
    let Options { tail_lines, since, rotated_files, .. } = options;
    let (file, live) = (segment.file(), path.clone());
    let find_range = move || {
        let whole = Tail { start: 0, lacking: None };
        let Some(file) = file else { return Ok((whole, 0, History::default())) };
        let tail = tail_lines.map_or(Ok(whole), |count| last_lines(&file, count))?;
        let reaches_back = rotated_files && (tail_lines.is_none() || tail.lacking.is_some());
        let history = if reaches_back { History::before(&live, &file, since)? } else { History::default() };
        Ok((tail, file.metadata()?.len(), history))
    };
    let (tail, length, mut history) = READS.run(&path, find_range).await?;
    if let Some(count) = tail.lacking {
        history = history.last_lines(count).await?;
    }
    let end = successors.is_none().then_some(length);
    let cursor = Cursor { history, segment, offset: tail.start, renderer: Renderer::new(options) };
    let reader = Reader { path, cursor, end, successors };
    Ok(stream::try_unfold(Some(reader), |reader| async move {
        match reader {
            Some(reader) => reader.next_chunk().await.map(|(chunk, reader)| Some((Bytes::from(chunk), reader))),
            None => Ok(None),
        }
    })
    .boxed())
}

struct Cursor {
    /// It is read before `segment`.
    history: History,
    segment: Arc<Segment>,
    offset: u64,
    renderer: Renderer,
}

impl Cursor {
    /// `None` at the end of the file. Blocks.
    fn advance(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(output) = self.history.advance(&mut self.renderer)? {
            return Ok(Some(output));
        }
        let Some(file) = self.segment.file() else { return Ok(None) };
        let length = file.metadata()?.len();
        if length < self.offset {
            // Truncated in place, as logrotate's copytruncate does.
            self.offset = 0;
            return Ok(Some(self.renderer.end_file()));
        }
        let mut block = vec![0; (length - self.offset).min(CHUNK) as usize];
        let count = file.read_at(&mut block, self.offset)?;
        block.truncate(count);
        self.offset += count as u64;
        Ok((count > 0).then(|| self.renderer.feed(&block)))
    }
}

struct Reader {
    path: PathBuf,
    cursor: Cursor,
    /// Where a plain read stops, so that a fast writer cannot keep it going.
    end: Option<u64>,
    successors: Option<Successors>,
}

impl Reader {
    /// The next output, and the reader if there may be more.
    async fn next_chunk(self) -> io::Result<(Vec<u8>, Option<Self>)> {
        let Self { path, mut cursor, end, mut successors } = self;
        if let Some(successors) = &successors {
            successors.output_taken();
        }
        loop {
            let (output, advanced) = READS.run(&path, move || Ok((cursor.advance()?, cursor))).await?;
            cursor = advanced;
            let (output, more) = match (output, &mut successors) {
                (Some(output), _) => (output, end.is_none_or(|end| cursor.offset <= end)),
                (None, None) => (cursor.renderer.end_file(), false),
                (None, Some(successors)) => match successors.at_end_of(&cursor.segment).await? {
                    AtEnd::ReadAgain => continue,
                    AtEnd::Finished => (cursor.renderer.end_file(), false),
                    AtEnd::Next(segment) => {
                        cursor.segment = segment;
                        cursor.offset = 0;
                        (cursor.renderer.end_file(), true)
                    }
                },
            };
            if !more || cursor.renderer.is_full() {
                return Ok((output, None));
            }
            if !output.is_empty() {
                if let Some(successors) = &successors {
                    successors.output_given();
                }
                return Ok((output, Some(Self { path, cursor, end, successors })));
            }
        }
    }
}
