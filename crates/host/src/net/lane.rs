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
const TURN: usize = 64;

#[derive(Clone)]
pub struct Lane(Arc<Mutex<Traffic>>);

struct Traffic {
    spent: Duration,
    /// How many more tasks may be in the middle of a step. A step that blocks gets a thread of its own, and this is
    /// what bounds those threads and their memory.
    room: usize,
    waiting: VecDeque<Waker>,
    has_usher: bool,
}

/// One step of one task.
struct Step<'a>(&'a Lane, Instant);

impl Lane {
    /// A lane on the current runtime.
    pub fn open() -> Self {
        let room = Handle::current().metrics().num_workers() + 2;
        Self(Arc::new(Mutex::new(Traffic {
            spent: Duration::ZERO,
            room,
            waiting: VecDeque::new(),
            has_usher: false,
        })))
    }

    pub async fn run<F: Future>(self, task: F) -> F::Output {
        let mut task = pin!(task);
        poll_fn(|cx| self.enter(cx).map_or(Poll::Pending, |_step| task.as_mut().poll(cx))).await
    }

    fn enter(&self, cx: &Context<'_>) -> Option<Step<'_>> {
        let mut traffic = self.0.lock();
        if traffic.spent < SLICE && traffic.room > 0 {
            traffic.room -= 1;
            return Some(Step(self, Instant::now()));
        }
        traffic.waiting.push_back(cx.waker().clone());
        self.call_usher(&mut traffic);
        None
    }

    fn call_usher(&self, traffic: &mut Traffic) {
        if traffic.room > 0 && !std::mem::replace(&mut traffic.has_usher, true) {
            tokio::spawn(self.clone().usher());
        }
    }

    /// Starts a new slice each time that the runtime has looked at its sockets and timers, until nobody waits.
    async fn usher(self) {
        loop {
            yield_now().await;
            let mut traffic = self.0.lock();
            let count = if traffic.room > 0 { traffic.waiting.len().min(TURN) } else { 0 };
            (traffic.spent, traffic.has_usher) = (Duration::ZERO, count > 0);
            traffic.waiting.drain(..count).for_each(Waker::wake);
            if count == 0 {
                return;
            }
        }
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let mut traffic = self.0.0.lock();
        (traffic.spent, traffic.room) = (traffic.spent + self.1.elapsed(), traffic.room + 1);
        if !traffic.waiting.is_empty() {
            self.0.call_usher(&mut traffic);
        }
    }
}

/// HTTP/2 gives each request a task.
impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Lane {
    fn execute(&self, task: F) {
        tokio::spawn(self.clone().run(task));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn another_task_does_not_wait_for_the_whole_lane() {
        let (lane, done) = (Lane::open(), Arc::new(AtomicUsize::new(0)));
        let slow = |done: Arc<AtomicUsize>| async move {
            std::thread::sleep(SLICE);
            done.fetch_add(1, Relaxed);
        };
        let all: Vec<_> = (0..20).map(|_| tokio::spawn(lane.clone().run(slow(done.clone())))).collect();
        let seen = done.clone();
        assert_eq!(tokio::spawn(async move { seen.load(Relaxed) }).await.unwrap(), 1);
        futures::future::try_join_all(all).await.unwrap();
        assert_eq!(done.load(Relaxed), 20);
    }
}
