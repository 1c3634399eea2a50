//! The loop that owns the core: inputs go in, and effects come out and are carried out.

use std::{sync::Arc, time::Duration};

use keelet_core::{Core, Effect, Input, Milestone, Moment, NodeState, Now, PodAction, Work};
use keelet_history::Recorder;
use keelet_host::{allocator, process, standing};
use keelet_model::{Failure, Timestamp, event::EventSink};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until, timeout_at},
};

use crate::{execute::Executor, operations::Operations, shutdown::ShutdownDelay, traces::Traces};

/// How long after a burst of work its memory is handed back to the kernel.
const TRIM_AFTER: Duration = Duration::from_secs(5);
/// Keeps a deadline that a spec puts centuries away within the range of the clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

type Question = Box<dyn FnOnce(&mut Core, Now) + Send>;

pub(crate) enum Message {
    Input(Input),
    Question(Question),
}

/// The way to the core, for every other task.
#[derive(Clone)]
pub(crate) struct CoreHandle(mpsc::UnboundedSender<Message>);

#[derive(Clone, Copy)]
pub(crate) struct Clock(Instant);

pub(crate) struct SyncLoop {
    pub(crate) core: Core,
    pub(crate) clock: Clock,
    pub(crate) inbox: mpsc::UnboundedReceiver<Message>,
    pub(crate) executor: Arc<Executor>,
    pub(crate) operations: Operations,
    pub(crate) events: EventSink,
    pub(crate) recorder: Recorder,
    pub(crate) states: watch::Sender<NodeState>,
    /// Marked after each input, while something watches the pods.
    pub(crate) changed: watch::Sender<()>,
    pub(crate) shutdown: Option<ShutdownDelay>,
    pub(crate) traces: Option<Traces>,
}

impl CoreHandle {
    pub(crate) fn new() -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Self(sender), inbox)
    }

    pub(crate) fn tell(&self, input: Input) {
        // The sync loop ends only with the process.
        let _ = self.0.send(Message::Input(input));
    }

    /// A channel whose messages reach the core as inputs.
    pub(crate) fn channel<T: Send + 'static>(&self, wrap: fn(T) -> Input) -> mpsc::UnboundedSender<T> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.relay(receiver, wrap);
        sender
    }

    pub(crate) fn relay<T: Send + 'static>(
        &self,
        mut receiver: mpsc::UnboundedReceiver<T>,
        wrap: impl Fn(T) -> Input + Send + 'static,
    ) {
        let handle = self.clone();
        standing::spawn_finite("a relay to the core", async move {
            while let Some(message) = receiver.recv().await {
                handle.tell(wrap(message));
            }
        });
    }

    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Core, Now) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (sender, answer) = oneshot::channel();
        let _ = self.0.send(Message::Question(Box::new(|core, now| drop(sender.send(question(core, now))))));
        answer.await.map_err(|_| Failure::unavailable("the agent is stopping"))
    }
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn now(self) -> Now {
        Now { moment: Moment(self.0.elapsed()), wall: Timestamp::now() }
    }
}

impl SyncLoop {
    /// Runs for as long as anything can send it input. It is cancel safe.
    pub(crate) async fn run(&mut self) -> &'static str {
        // The watchdog is fed from this loop, so that systemd restarts an agent whose core has stopped.
        let watchdog = process::watchdog_interval();
        let mut feed_at = watchdog.map(|_| Instant::now());
        let mut trim_at = Some(Instant::now() + TRIM_AFTER);
        let mut deciding = Duration::ZERO;
        loop {
            while let Some(effect) = self.core.poll_effect() {
                self.carry_out(effect, deciding);
            }
            let wait =
                self.core.next_deadline().map_or(LONGEST_SLEEP, |moment| moment.since(Moment(self.clock.0.elapsed())));
            let wake_at =
                feed_at.into_iter().chain(trim_at).fold(Instant::now() + wait.min(LONGEST_SLEEP), Instant::min);
            // Both arms are cancel safe.
            let message = tokio::select! {
                message = self.inbox.recv() => message,
                () = sleep_until(wake_at) => Some(Message::Input(Input::Tick)),
            };
            let now = Instant::now();
            if feed_at.is_some_and(|moment| moment <= now) {
                process::feed_watchdog();
                feed_at = watchdog.map(|interval| now + interval);
            }
            if trim_at.take_if(|moment| *moment <= now).is_some() {
                allocator::release_free_memory();
            }
            match message {
                None => return "nothing is left to send input",
                Some(Message::Question(question)) => {
                    trim_at.get_or_insert(now + TRIM_AFTER);
                    question(&mut self.core, self.clock.now());
                }
                Some(Message::Input(input)) => {
                    if !matches!(input, Input::Done(..) | Input::Tick) {
                        trim_at.get_or_insert(now + TRIM_AFTER);
                    }
                    self.handle(input);
                    deciding = now.elapsed();
                }
            }
        }
    }

    /// Sees the starts that are under way to their end, and begins no others. The runtime would give them up as soon
    /// as the process had gone.
    pub(crate) async fn finish_starts(&mut self) {
        if self.operations.starts_deadline().is_some() {
            tracing::info!("waiting for the sandboxes and containers that are being started");
        }
        while let Some(deadline) = self.operations.starts_deadline()
            && let Ok(Some(message)) = timeout_at(deadline, self.inbox.recv()).await
        {
            let Message::Input(input @ Input::Done(..)) = message else { continue };
            self.handle(input);
            while let Some(effect) = self.core.poll_effect() {
                // The next agent would fail a run-once container that is in the checkpoint and was never started.
                if let Effect::Start(op) = &effect
                    && matches!(op.work, Work::Pod(_, PodAction::StartContainer { .. }))
                {
                    self.carry_out(effect, Duration::ZERO);
                }
            }
        }
    }

    fn handle(&mut self, input: Input) {
        if let Input::Done(op, _) = &input {
            self.operations.forget(op.id);
        }
        let traced = match &input {
            Input::Done(op, _)
                if self.traces.is_some()
                    && let Work::Pod(pod, _) = &op.work =>
            {
                Some(pod.uid().clone())
            }
            _ => None,
        };
        self.core.handle(self.clock.now(), input);
        let _unless_unwatched = self.changed.send(());
        if let (Some(traces), Some(uid)) = (&mut self.traces, traced) {
            traces.follow(&self.core, &uid);
        }
    }

    /// `deciding` is how long the core took over the last input.
    fn carry_out(&mut self, effect: Effect, deciding: Duration) {
        match effect {
            Effect::Start(op) => {
                let span = self.traces.as_mut().and_then(|traces| traces.span(&self.core, &op)).map(Box::new);
                self.operations.start(self.executor.clone(), op, span);
            }
            Effect::Cancel(id) => self.operations.cancel(id),
            Effect::Event(event) => (self.events)(event),
            Effect::Report(state) => {
                self.recorder.note_conditions(&state.conditions);
                self.states.send_replace(*state);
            }
            Effect::RotateLogs(pod, logs) => self.executor.rotate_logs(&pod, logs),
            Effect::ReleaseObjects(uid) => self.executor.release_objects(&uid),
            Effect::Milestone(milestone) => {
                if let (Some(traces), Milestone::PodForgotten(uid)) = (&mut self.traces, &milestone) {
                    traces.follow(&self.core, uid);
                }
                self.executor.count(milestone, deciding);
            }
            Effect::HistoryChanged(uid) => self.recorder.pod_changed(uid),
            Effect::Departed(explanation) => self.recorder.pod_departed(*explanation),
            Effect::AllowShutdown { announced } => {
                if let Some(shutdown) = &self.shutdown {
                    shutdown.end(announced);
                }
            }
        }
    }
}
