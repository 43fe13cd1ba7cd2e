//! Reads that wait for a thread. A few threads that stay busy do far more than one thread for each read.

use std::{
    collections::VecDeque,
    io, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::available_parallelism,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, task::spawn_blocking, time::sleep};

const MAX_THREADS: usize = 64;
/// The most threads that overlap their waits for the disk.
const MAX_HELPERS: f64 = 15.0;
/// A block from the kernel's cache takes less than this, and one from an SSD several times as long.
const TIME_PER_THREAD: Duration = Duration::from_micros(40);
/// The number of threads follows a moving average of about this many reads.
const AVERAGED_READS: f64 = 16.0;
/// A thread that has been at one read for this long is replaced, so that no other read waits for it.
const STALL: Duration = Duration::from_millis(2);

/// Gives roughly the number of blocks that it took from the disk.
type Read = Box<dyn FnOnce() -> usize + Send>;

#[derive(Clone)]
pub(super) struct Queue(Arc<Mutex<State>>);

struct State {
    reads: VecDeque<Read>,
    /// The threads that have not taken their first read yet.
    starting: usize,
    /// When each of the others began its read, oldest first.
    running: Vec<Instant>,
    /// How many threads the latest reads called for, beside the first.
    wanted_helpers: f64,
    cores: usize,
    is_watched: bool,
}

impl State {
    fn needs_thread(&self) -> bool {
        if self.reads.len() <= self.starting || self.starting + self.running.len() >= MAX_THREADS {
            return false;
        }
        let now = Instant::now();
        let stalled = self.running.partition_point(|began| now - *began >= STALL);
        self.starting + self.running.len() - stalled <= self.wanted_helpers.round() as usize
    }

    /// Slow blocks call for many threads, so that their waits for the disk overlap. A read that is long only because it has
    /// many blocks calls for one on each core. One that was held up for long counts for little.
    fn note_read(&mut self, took: Duration, blocks: usize) {
        let spans = took.div_duration_f64(TIME_PER_THREAD);
        let helpers = (spans / blocks.max(1) as f64).max(spans.min(self.cores as f64 - 1.0));
        self.wanted_helpers += (helpers.floor().min(MAX_HELPERS) - self.wanted_helpers) / AVERAGED_READS;
    }
}

impl Default for Queue {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State {
            reads: VecDeque::new(),
            starting: 0,
            running: Vec::new(),
            wanted_helpers: 0.0,
            cores: available_parallelism().map_or(1, usize::from),
            is_watched: false,
        })))
    }
}

impl Queue {
    /// Beside its result, `read` gives roughly the number of blocks that it took from the disk.
    pub async fn run<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> (T, usize) + Send + 'static,
    ) -> io::Result<T> {
        let (reply, replied) = oneshot::channel();
        let read = Box::new(move || {
            if reply.is_closed() {
                return 0;
            }
            let (result, blocks) = read();
            reply.send(result).ok();
            blocks
        });
        let was_watched = {
            let mut state = self.0.lock();
            state.reads.push_back(read);
            mem::replace(&mut state.is_watched, true)
        };
        if !was_watched {
            tokio::spawn(self.clone().watch_for_stalls());
        }
        self.add_thread_if_needed();
        replied.await.map_err(io::Error::other)
    }

    async fn watch_for_stalls(self) {
        loop {
            sleep(STALL).await;
            self.add_thread_if_needed();
            let mut state = self.0.lock();
            if state.reads.is_empty() {
                state.is_watched = false;
                return;
            }
        }
    }

    fn add_thread_if_needed(&self) {
        let mut state = self.0.lock();
        if state.needs_thread() {
            state.starting += 1;
            drop(state);
            let queue = self.clone();
            spawn_blocking(move || queue.work());
        }
    }

    fn work(&self) {
        let mut state = self.0.lock();
        state.starting -= 1;
        while let Some(read) = state.reads.pop_front() {
            let began = Instant::now();
            state.running.push(began);
            drop(state);
            self.add_thread_if_needed();
            // Its caller hears of a panic by getting no reply.
            let blocks = catch_unwind(AssertUnwindSafe(read)).unwrap_or(0);
            state = self.0.lock();
            let place = state.running.partition_point(|other| *other < began);
            state.running.remove(place);
            state.note_read(began.elapsed(), blocks);
            if !state.needs_thread() {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use futures::future::join_all;

    use super::*;

    #[test]
    fn the_queue_gets_more_threads_than_cores_only_while_reads_usually_wait_for_the_disk() {
        let queue = Queue::default();
        let mut queue = queue.0.lock();
        queue.cores = 3;
        queue.reads.extend((0..MAX_THREADS).map(|_| Box::new(|| 1_usize) as Read));
        let mut threads_after = |reads, micros, blocks| {
            (0..reads).for_each(|_| queue.note_read(Duration::from_micros(micros), blocks));
            queue.starting = 0;
            while queue.needs_thread() {
                queue.starting += 1;
            }
            queue.starting
        };
        assert_eq!(threads_after(200, 10, 1), 1);
        assert_eq!(threads_after(1, 1_000_000, 1), 2);
        assert_eq!(threads_after(200, 150, 1), 4);
        assert_eq!(threads_after(200, 5000, 1), 16);
        assert_eq!(threads_after(200, 5000, 500), 3);
        assert_eq!(threads_after(200, 10, 1), 1);
    }

    #[tokio::test]
    async fn no_read_waits_for_the_end_of_a_long_one() {
        let (queue, all_run) = (Queue::default(), Arc::new(Barrier::new(20)));
        let read = |all_run: Arc<Barrier>| queue.run(move || (all_run.wait().is_leader(), 1));
        let ended = join_all(vec![all_run; 20].into_iter().map(read)).await;
        assert_eq!(ended.into_iter().filter(|it| *it.as_ref().unwrap()).count(), 1);
    }

    #[tokio::test]
    async fn a_read_that_panics_fails_alone() {
        let queue = Queue::default();
        for _ in 0..=MAX_THREADS {
            assert!(queue.run::<()>(|| panic!("planted")).await.is_err());
        }
        assert_eq!(queue.run(|| (7, 1)).await.unwrap(), 7);
    }
}
