//! The operations under way, each a task with a deadline.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use keelet_core::{Input, Op, OpId, PodAction, Work};
use keelet_model::{Failure, text::duration};
use keelet_traces::Span;
use tokio::{
    task::AbortHandle,
    time::{Instant, timeout},
};

use crate::execute::Executor;

/// A start that takes longer is presumed stuck, and does not keep the process from ending.
const LONGEST_START: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Operations(BTreeMap<OpId, Operation>);

struct Operation {
    task: AbortHandle,
    /// Set if it is part of a start.
    awaited_until: Option<Instant>,
}

impl Operations {
    pub(crate) fn start(&mut self, executor: Arc<Executor>, op: Box<Op>, span: Option<Box<Span>>) {
        use PodAction::{RunSandbox, StartContainer, WriteCheckpoint};
        let is_start = matches!(op.work, Work::Pod(_, RunSandbox { .. } | WriteCheckpoint(_) | StartContainer { .. }));
        let (id, awaited_until) = (op.id, is_start.then(|| Instant::now() + LONGEST_START));
        let task = tokio::spawn(perform(executor, op, span)).abort_handle();
        self.0.insert(id, Operation { task, awaited_until });
    }

    pub(crate) fn cancel(&mut self, id: OpId) {
        if let Some(operation) = self.0.remove(&id) {
            operation.task.abort();
        }
    }

    /// For one that has ended.
    pub(crate) fn forget(&mut self, id: OpId) {
        self.0.remove(&id);
    }

    /// When the last of the starts under way is to be given up.
    pub(crate) fn starts_deadline(&self) -> Option<Instant> {
        self.0.values().filter_map(|operation| operation.awaited_until).max()
    }
}

/// Whatever becomes of the operation, the core hears of it.
async fn perform(executor: Arc<Executor>, op: Box<Op>, span: Option<Box<Span>>) {
    let work = || contain(op.timeout, executor.execute(&op));
    let result = match span {
        Some(span) => Box::pin(span.around(work())).await,
        None => work().await,
    };
    executor.core.tell(Input::Done(op, result));
}

/// Work that panics or overruns may have done any part of its job, so its outcome is unknown.
async fn contain<T>(limit: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    match timeout(limit, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(result)) => result,
        Ok(Err(_panic)) => Err(Failure::unknown("a bug: the operation panicked")),
        Err(_elapsed) => Err(Failure::unknown(format!("no answer within {}", duration(limit)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_operation_that_panics_or_overruns_ends_as_unknown() {
        let buggy = async {
            tokio::task::yield_now().await;
            panic!("on purpose")
        };
        assert_eq!(contain::<()>(Duration::MAX, buggy).await, Err(Failure::unknown("a bug: the operation panicked")));
        let overrun = contain::<()>(Duration::from_millis(1), std::future::pending()).await;
        assert_eq!(overrun, Err(Failure::unknown("no answer within 1ms")));
    }
}
