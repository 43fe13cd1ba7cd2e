//! The slow lane, for tasks that serve clients.
//!
//! tokio runs tasks in the order that they woke, so a heartbeat could wait behind ten thousand requests, and cost the
//! node its leadership. Tasks in the lane run for a slice of time together. Then they stand aside until everything
//! else has had a turn.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, task::yield_now};

const SLICE: Duration = Duration::from_millis(2);
/// How many waiting tasks are woken for one slice.
const WAKE_BATCH: usize = 64;

#[derive(Clone)]
pub struct ClientScheduler(Arc<Mutex<State>>);

struct State {
    spent: Duration,
    /// How many more tasks may be in the middle of a step. A step that blocks gets a thread of its own, and this is
    /// what bounds those threads and their memory.
    free_slots: usize,
    waiting: VecDeque<Waker>,
    is_scheduling: bool,
}

/// One step of one task.
struct Polling<'a>(&'a ClientScheduler, Instant);

impl ClientScheduler {
    /// A lane on the current runtime.
    pub fn for_current_runtime() -> Self {
        let free_slots = Handle::current().metrics().num_workers() + 2;
        Self(Arc::new(Mutex::new(State {
            spent: Duration::ZERO,
            free_slots,
            waiting: VecDeque::new(),
            is_scheduling: false,
        })))
    }

    pub async fn run<F: Future>(self, task: F) -> F::Output {
        let mut task = pin!(task);
        poll_fn(|cx| self.enter(cx).map_or(Poll::Pending, |_polling| task.as_mut().poll(cx))).await
    }

    fn enter(&self, cx: &Context<'_>) -> Option<Polling<'_>> {
        let mut state = self.0.lock();
        if state.spent < SLICE && state.free_slots > 0 {
            state.free_slots -= 1;
            return Some(Polling(self, Instant::now()));
        }
        state.waiting.push_back(cx.waker().clone());
        self.start_scheduling(&mut state);
        None
    }

    fn start_scheduling(&self, state: &mut State) {
        if state.free_slots > 0 && !std::mem::replace(&mut state.is_scheduling, true) {
            tokio::spawn(self.clone().schedule());
        }
    }

    /// Starts a new slice each time that the runtime has looked at its sockets and timers, until nobody waits.
    async fn schedule(self) {
        loop {
            yield_now().await;
            let mut state = self.0.lock();
            let count = if state.free_slots > 0 { state.waiting.len().min(WAKE_BATCH) } else { 0 };
            state.spent = Duration::ZERO;
            state.is_scheduling = count > 0;
            state.waiting.drain(..count).for_each(Waker::wake);
            if count == 0 {
                return;
            }
        }
    }
}

impl Drop for Polling<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.spent += self.1.elapsed();
        state.free_slots += 1;
        if !state.waiting.is_empty() {
            self.0.start_scheduling(&mut state);
        }
    }
}

/// HTTP/2 gives each request a task.
impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for ClientScheduler {
    fn execute(&self, task: F) {
        tokio::spawn(self.clone().run(task));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn another_task_does_not_wait_for_every_client() {
        let scheduler = ClientScheduler::for_current_runtime();
        let done = Arc::new(AtomicUsize::new(0));
        let slow = |done: Arc<AtomicUsize>| async move {
            std::thread::sleep(SLICE);
            done.fetch_add(1, Relaxed);
        };
        let all: Vec<_> = (0..20).map(|_| tokio::spawn(scheduler.clone().run(slow(done.clone())))).collect();
        let seen = done.clone();
        assert_eq!(tokio::spawn(async move { seen.load(Relaxed) }).await.unwrap(), 1);
        futures::future::try_join_all(all).await.unwrap();
        assert_eq!(done.load(Relaxed), 20);
    }
}
