//! Standing tasks: those that the agent cannot do without, such as the pod watch, the PLEG or a listener.
//!
//! If one died unnoticed, the node would stay Ready and deaf. So its death ends the process, which the service manager
//! starts again. That is safer than restarting the task alone: starting is recovering, and no half-updated state
//! survives.

use std::{fmt, panic::AssertUnwindSafe, sync::LazyLock};

use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::watch, task::AbortHandle};

/// One for the process, as there is one process to end.
static SUPERVISOR: LazyLock<Supervisor> = LazyLock::new(Supervisor::default);

/// The end of a standing task that should not have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    /// The task of this name panicked.
    Panicked(&'static str),
    /// The task of this name returned.
    Returned(&'static str),
}

/// Spawns a task that is to run until it is aborted. `name` completes "… has ended", as in `the pod watch`.
pub fn spawn(name: &'static str, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
    SUPERVISOR.spawn(name, Box::pin(task), Some(Death::Returned(name)))
}

/// As [`spawn`], for a task that returns once it has nothing left to do. Only a panic is its death.
pub fn spawn_finite(name: &'static str, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
    SUPERVISOR.spawn(name, Box::pin(task), None)
}

/// Waits for the first death of a standing task, which may have happened already. The caller is to end the process.
pub async fn first_death() -> Death {
    SUPERVISOR.first_death().await
}

#[derive(Default)]
struct Supervisor(watch::Sender<Option<Death>>);

impl Supervisor {
    fn spawn(&self, name: &'static str, task: BoxFuture<'static, ()>, on_return: Option<Death>) -> AbortHandle {
        let first = self.0.clone();
        let supervised = async move {
            let death = match AssertUnwindSafe(task).catch_unwind().await {
                Ok(()) => on_return,
                Err(_panic) => Some(Death::Panicked(name)),
            };
            first.send_modify(|first| *first = first.or(death));
        };
        tokio::spawn(supervised).abort_handle()
    }

    async fn first_death(&self) -> Death {
        let mut first = self.0.subscribe();
        loop {
            if let Some(death) = *first.borrow_and_update() {
                return death;
            }
            // It cannot fail, since `self` is the sender.
            let _ = first.changed().await;
        }
    }
}

impl fmt::Display for Death {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Panicked(name) => write!(f, "{name} has panicked"),
            Self::Returned(name) => write!(f, "{name} has ended"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    async fn finished(task: AbortHandle) {
        while !task.is_finished() {
            tokio::task::yield_now().await;
        }
    }

    #[tokio::test]
    async fn a_panic_is_a_death_but_an_abort_or_an_expected_return_is_not() {
        let supervisor = Supervisor::default();
        let aborted = supervisor.spawn("aborted", Box::pin(pending()), Some(Death::Returned("aborted")));
        aborted.abort();
        finished(aborted).await;
        finished(supervisor.spawn("finite", Box::pin(async {}), None)).await;
        assert_eq!(supervisor.first_death().now_or_never(), None);

        finished(supervisor.spawn("buggy", Box::pin(async { panic!("on purpose") }), None)).await;
        finished(supervisor.spawn("later", Box::pin(async {}), Some(Death::Returned("later")))).await;
        assert_eq!(supervisor.first_death().await, Death::Panicked("buggy"));
    }
}
