//! Carries log lines to stderr on a thread of their own, so that a reader who has stalled holds up nothing else.

use std::{
    io::{self, Write},
    mem,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

/// The most text that may wait for the writer. Lines beyond it are dropped and counted.
const CAPACITY: usize = 256 << 10;

/// Clones feed the same writer.
#[derive(Clone)]
pub(super) struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    filled: Condvar,
    drained: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<String>,
    bytes: usize,
    /// Lines that came after those in `lines` and found no room.
    dropped: u64,
    writing: bool,
}

impl Queue {
    /// Starts the writer. `loss_notice` renders the line that stands in for that many dropped ones.
    pub(super) fn start(
        output: impl Write + Send + 'static,
        loss_notice: impl Fn(u64) -> String + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let queue = Self(shared.clone());
        thread::Builder::new().name("log".into()).spawn(move || shared.write_to(output, loss_notice))?;
        Ok(queue)
    }

    /// Never waits for the output.
    pub(super) fn push(&self, line: String) {
        let mut state = self.0.state.lock();
        if state.bytes >= CAPACITY {
            state.dropped += 1;
            return;
        }
        state.bytes += line.len();
        state.lines.push(line);
        self.0.filled.notify_one();
    }

    /// Waits until every line has been written, but for no longer than `timeout`.
    pub(super) fn flush(&self, timeout: Duration) {
        let is_busy = |state: &mut State| state.writing || !state.lines.is_empty();
        self.0.drained.wait_while_for(&mut self.0.state.lock(), is_busy, timeout);
    }
}

impl Shared {
    fn write_to(&self, mut output: impl Write, loss_notice: impl Fn(u64) -> String) {
        let mut lost = 0;
        loop {
            let State { lines, dropped, .. } = self.next_batch();
            // One write for each line, which keeps lines whole on a pipe that other processes write to as well.
            for line in lines {
                if output.write_all(line.as_bytes()).is_err() {
                    lost += 1;
                }
            }
            lost += dropped;
            if lost > 0 && output.write_all(loss_notice(lost).as_bytes()).is_ok() {
                lost = 0;
            }
        }
    }

    fn next_batch(&self) -> State {
        let mut state = self.state.lock();
        state.writing = false;
        self.drained.notify_all();
        self.filled.wait_while(&mut state, |state| state.lines.is_empty());
        mem::replace(&mut state, State { writing: true, ..State::default() })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_costs_lines_that_are_counted_and_blocks_nobody() {
        const LINES: u64 = 5_000;
        let (reader, writer) = io::pipe().unwrap();
        let queue = Queue::start(writer, |lost| format!("lost {lost}\n")).unwrap();
        for number in 0..LINES {
            queue.push(format!("{number:999}\n"));
        }
        queue.flush(Duration::from_millis(1));

        // Each line is either there, in its place, or accounted for in its place.
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let (mut next, mut lost) = (0, 0);
        while next < LINES {
            let line = lines.next().unwrap();
            if let Some(count) = line.strip_prefix("lost ") {
                let count: u64 = count.parse().unwrap();
                lost += count;
                next += count;
            } else {
                assert_eq!(line.trim().parse(), Ok(next));
                next += 1;
            }
        }
        assert_eq!(next, LINES);
        assert!(lost > LINES / 2, "{lost}");
    }
}
