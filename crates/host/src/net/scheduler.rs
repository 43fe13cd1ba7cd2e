//! Keeps the tasks that serve clients from starving the node's other tasks.
//!
//! tokio runs tasks in the order that they woke, so a Raft heartbeat could wait behind ten thousand requests, and cost
//! the node its leadership. Tasks that run under a [`ClientScheduler`] share one slice of time. When it is spent they
//! all wait until the runtime has run its other tasks, and then a new slice starts.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tokio::{runtime::Handle, task::yield_now};

/// For each of the runtime's worker threads.
const SLICE: Duration = Duration::from_millis(2);
/// How many waiting tasks are woken for one slice, for each worker thread.
const WAKE_BATCH: usize = 64;

/// Clones share one time slice.
#[derive(Clone)]
pub struct ClientScheduler(Arc<Mutex<State>>);

struct State {
    workers: usize,
    /// The time that client tasks have used in the current slice.
    spent: Duration,
    /// How many more tasks may be polled at once. A poll that blocks takes a thread of its own, so this bounds those
    /// threads and their memory.
    free_slots: usize,
    waiting: VecDeque<Waker>,
    /// Whether the task that runs `schedule` exists.
    is_scheduling: bool,
}

pin_project! {
    /// It holds the task once. An `async fn` would keep room for two copies.
    struct Scheduled<F> {
        scheduler: ClientScheduler,
        #[pin]
        task: F,
    }
}

/// One poll of one task. Dropping it frees its slot, and charges its time to the slice.
struct Polling<'a>(&'a ClientScheduler, Instant);

impl ClientScheduler {
    /// A scheduler with enough slots for the current runtime's worker threads.
    pub fn for_current_runtime() -> Self {
        let workers = Handle::current().metrics().num_workers();
        Self(Arc::new(Mutex::new(State {
            workers,
            spent: Duration::ZERO,
            free_slots: workers + 2,
            waiting: VecDeque::new(),
            is_scheduling: false,
        })))
    }

    /// Runs `task`, polling it only while the slice has time left and a slot is free.
    pub fn run<F: Future>(self, task: F) -> impl Future<Output = F::Output> {
        Scheduled { scheduler: self, task }
    }

    /// Takes a slot for one poll, or queues the task for a later slice and returns `None`.
    fn enter(&self, cx: &Context<'_>) -> Option<Polling<'_>> {
        let mut state = self.0.lock();
        if state.spent < SLICE * state.workers as u32 && state.free_slots > 0 {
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

    /// Yields so that the runtime polls its sockets and timers, then starts a new slice and wakes some waiting tasks.
    /// It repeats until no task waits or no slot is free.
    async fn schedule(self) {
        loop {
            yield_now().await;
            let mut state = self.0.lock();
            let count =
                if state.free_slots > 0 { state.waiting.len().min(WAKE_BATCH * state.workers) } else { 0 };
            state.spent = Duration::ZERO;
            state.is_scheduling = count > 0;
            state.waiting.drain(..count).for_each(Waker::wake);
            if count == 0 {
                return;
            }
        }
    }
}

impl<F: Future> Future for Scheduled<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.scheduler.enter(cx).map_or(Poll::Pending, |_polling| this.task.poll(cx))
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

/// hyper spawns a task for each HTTP/2 request, and this puts those tasks under the scheduler too.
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
