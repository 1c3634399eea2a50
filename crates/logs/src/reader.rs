//! A log as a stream of chunks. Nothing is read until the previous chunk has been taken.

use std::{io, os::unix::fs::FileExt, path::PathBuf, sync::Arc};

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};

use crate::{
    blocking, files,
    follow::{Segment, Step, Successors},
    render::{Options, Renderer},
    tail::start_of_last_lines,
};

const CHUNK: u64 = 64 << 10;

pub type LogStream = BoxStream<'static, io::Result<Bytes>>;

/// What the log holds now.
pub async fn read(path: PathBuf, options: Options) -> io::Result<LogStream> {
    let segment = blocking(move || Segment::new(files::open_newest(&path)?)).await?;
    stream_from(segment, options, None).await
}

/// What the log holds and all that is added to it, across rotations, until `stopped` resolves and the rest is read.
pub async fn follow(
    path: PathBuf,
    options: Options,
    stopped: impl Future<Output = ()> + Send + 'static,
) -> io::Result<LogStream> {
    let (segment, successors) = Successors::track(path, Box::pin(stopped)).await?;
    stream_from(segment, options, Some(successors)).await
}

async fn stream_from(segment: Arc<Segment>, options: Options, successors: Option<Successors>) -> io::Result<LogStream> {
    let (first, tail) = (segment.clone(), options.tail_lines);
    let (offset, length) = blocking(move || {
        let offset = tail.map_or(Ok(0), |count| start_of_last_lines(&first.file, count))?;
        Ok((offset, first.file.metadata()?.len()))
    })
    .await?;
    let end = successors.is_none().then_some(length);
    let reader = Reader { cursor: Cursor { segment, offset, renderer: Renderer::new(options) }, end, successors };
    Ok(stream::try_unfold(Some(reader), |reader| async move {
        match reader {
            Some(reader) => reader.next_chunk().await.map(|(chunk, reader)| Some((Bytes::from(chunk), reader))),
            None => Ok(None),
        }
    })
    .boxed())
}

struct Cursor {
    segment: Arc<Segment>,
    offset: u64,
    renderer: Renderer,
}

impl Cursor {
    /// `None` at the end of the file. Blocks.
    fn advance(&mut self) -> io::Result<Option<Vec<u8>>> {
        let length = self.segment.file.metadata()?.len();
        if length < self.offset {
            // Truncated in place, as logrotate's copytruncate does.
            self.offset = 0;
            return Ok(Some(self.renderer.end_file()));
        }
        let mut block = vec![0; (length - self.offset).min(CHUNK) as usize];
        let count = self.segment.file.read_at(&mut block, self.offset)?;
        block.truncate(count);
        self.offset += count as u64;
        Ok((count > 0).then(|| self.renderer.feed(&block)))
    }
}

struct Reader {
    cursor: Cursor,
    /// Where a plain read stops, so that a fast writer cannot keep it going.
    end: Option<u64>,
    successors: Option<Successors>,
}

impl Reader {
    /// The next output, and the reader if there may be more.
    async fn next_chunk(self) -> io::Result<(Vec<u8>, Option<Self>)> {
        let Self { mut cursor, end, mut successors } = self;
        loop {
            let output;
            (output, cursor) = blocking(move || Ok((cursor.advance()?, cursor))).await?;
            let (output, more) = match (output, &mut successors) {
                (Some(output), _) => (output, end.is_none_or(|end| cursor.offset <= end)),
                (None, None) => (cursor.renderer.end_file(), false),
                (None, Some(successors)) => match successors.at_end_of(&cursor.segment).await? {
                    Step::ReadAgain => continue,
                    Step::Finished => (cursor.renderer.end_file(), false),
                    Step::Next(segment) => {
                        (cursor.segment, cursor.offset) = (segment, 0);
                        (cursor.renderer.end_file(), true)
                    }
                },
            };
            if !more || cursor.renderer.is_full() {
                return Ok((output, None));
            }
            if !output.is_empty() {
                return Ok((output, Some(Self { cursor, end, successors })));
            }
        }
    }
}
