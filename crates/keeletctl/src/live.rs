//! The terminal's side of `keeletctl top`: keys, signals and redrawing.

use std::{
    io::{self, Stdout, Write},
    pin::pin,
    process::ExitCode,
    thread,
    time::Duration,
};

use termion::{
    event::Key,
    input::TermRead,
    raw::{IntoRawMode, RawTerminal},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::{
    agent::Agent,
    output::terminal_size,
    view::top::{Board, Order},
};

const REFRESH: Duration = Duration::from_secs(1);
/// The alternate screen, with no cursor, and no wrapping for a wide character to spoil the frame with.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// Dropping it gives the terminal back as it was.
struct Screen(RawTerminal<Stdout>);

impl Screen {
    fn take() -> io::Result<Self> {
        let mut screen = Self(io::stdout().into_raw_mode()?);
        screen.send(ENTER)?;
        Ok(screen)
    }

    fn draw(&mut self, board: &Board, colour: bool) -> io::Result<()> {
        let (width, height) = terminal_size();
        // A line is erased before it is written: afterwards, that would take the last cell of a full one.
        let lines = board.frame(width, height).into_iter().map(|line| format!("\x1b[2K{}", line.render(colour)));
        self.send(&format!("\x1b[H{}", Vec::from_iter(lines).join("\r\n")))
    }

    fn send(&mut self, text: &str) -> io::Result<()> {
        self.0.write_all(text.as_bytes())?;
        self.0.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = self.send(LEAVE);
    }
}

pub(crate) async fn run(
    agent: &Agent,
    namespace: Option<&str>,
    mut board: Board,
    colour: bool,
) -> io::Result<ExitCode> {
    let (mut hangup, mut interrupt) = (signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?);
    let (mut quit, mut terminate) = (signal(SignalKind::quit())?, signal(SignalKind::terminate())?);
    let mut resized = signal(SignalKind::window_change())?;
    let mut screen = Screen::take()?;
    let mut keys = read_keys()?;
    let refresh = || async {
        tokio::time::sleep(REFRESH).await;
        agent.top(namespace).await
    };
    // It outlives each turn of the loop, so that keys neither wait for the agent nor hold a refresh off.
    let mut answer = pin!(refresh());
    let ended_by = loop {
        screen.draw(&board, colour)?;
        tokio::select! {
            answered = &mut answer => {
                board.update(answered);
                answer.set(refresh());
            }
            key = keys.recv() => match key {
                None | Some(Key::Char('q') | Key::Esc | Key::Ctrl('c' | 'd')) => return Ok(ExitCode::SUCCESS),
                Some(key) => press(&mut board, key, terminal_size().1),
            },
            _ = resized.recv() => {}
            _ = hangup.recv() => break SignalKind::hangup(),
            _ = interrupt.recv() => break SignalKind::interrupt(),
            _ = quit.recv() => break SignalKind::quit(),
            _ = terminate.recv() => break SignalKind::terminate(),
        }
    };
    Ok(u8::try_from(128 + ended_by.as_raw_value()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// On a thread of its own, since a read of the terminal cannot be cancelled.
fn read_keys() -> io::Result<mpsc::Receiver<Key>> {
    let (sender, keys) = mpsc::channel(16);
    thread::Builder::new().spawn(move || {
        // Any other error is a sequence that termion does not know.
        let alive =
            io::stdin().keys().take_while(|key| !key.as_ref().is_err_and(|error| error.raw_os_error().is_some()));
        for key in alive.flatten() {
            if sender.blocking_send(key).is_err() {
                break;
            }
        }
    })?;
    Ok(keys)
}

fn press(board: &mut Board, key: Key, height: usize) {
    let page = Board::window(height).cast_signed();
    match key {
        Key::Char('w') => board.order = Order::Waiting,
        Key::Char('c') => board.order = Order::Cpu,
        Key::Char('m') => board.order = Order::Memory,
        Key::Char('n') => board.order = Order::Name,
        Key::Up | Key::Char('k') => board.scroll(-1, height),
        Key::Down | Key::Char('j') => board.scroll(1, height),
        Key::PageUp => board.scroll(-page, height),
        Key::PageDown | Key::Char(' ') => board.scroll(page, height),
        Key::Home | Key::Char('g') => board.scroll(isize::MIN, height),
        Key::End | Key::Char('G') => board.scroll(isize::MAX, height),
        _ => {}
    }
}
