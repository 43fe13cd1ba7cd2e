//! Runs clients' reads, so that none waits for the disk on the thread that sends heartbeats, and none waits for a
//! long one.
//!
//! A read is first tried in place, on the rows that are in memory. If it needs a few rows from the disk, it joins a
//! queue that other threads work through. If it needs many, a scan or a long computation, it gets a thread of its own.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind::WouldBlock},
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::available_parallelism,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::has_other_threads;
use shardwright_rows::{Direction, Rows, Scan, View};
use tokio::{
    sync::{Semaphore, oneshot},
    task::spawn_blocking,
};

/// The most rows that a read in the queue may take from the disk.
const QUEUED_READ_ROWS: usize = 1024;
/// The most rows that any read but a long one may take, from memory or from the disk.
const SHORT_READ_ROWS: usize = 4096;
const MAX_QUEUE_THREADS: u32 = 16;
/// A row from the kernel's cache takes less than this, and one from an SSD several times as long.
const TIME_PER_THREAD: Duration = Duration::from_micros(40);
/// The number of threads follows a moving average of about this many reads.
const AVERAGED_READS: f64 = 16.0;
/// How many scans and other long reads run at once.
const MAX_LONG_READS: usize = 64;

pub(crate) struct Readers {
    queue: Arc<Mutex<Queue>>,
    long_reads: Arc<Semaphore>,
}

/// Gives the number of rows that it took from the disk.
type QueuedRead = Box<dyn FnOnce() -> usize + Send>;

#[derive(Default)]
struct Queue {
    reads: VecDeque<QueuedRead>,
    threads: u32,
    /// How many threads the latest reads called for, beside the first.
    wanted_helpers: f64,
    cores: usize,
}

impl Queue {
    fn needs_thread(&self) -> bool {
        !self.reads.is_empty() && f64::from(self.threads) <= self.wanted_helpers.round()
    }

    /// Slow rows call for many threads, so that their waits for the disk overlap. A read that is long only because it has
    /// many rows calls for one on each core. One that was held up for long counts for little.
    fn note_read(&mut self, took: Duration, rows: usize) {
        let spans = took.div_duration_f64(TIME_PER_THREAD);
        let helpers = (spans / rows.max(1) as f64).max(spans.min(self.cores as f64 - 1.0));
        let helpers = helpers.floor().min(f64::from(MAX_QUEUE_THREADS - 1));
        self.wanted_helpers += (helpers - self.wanted_helpers) / AVERAGED_READS;
    }
}

impl Default for Readers {
    fn default() -> Self {
        let queue = Queue { cores: available_parallelism().map_or(1, usize::from), ..Queue::default() };
        Self { queue: Arc::new(queue.into()), long_reads: Arc::new(Semaphore::new(MAX_LONG_READS)) }
    }
}

impl Readers {
    /// `read` may be called up to three times, and must pass on any error that it gets from its view. `input` is copied
    /// only for a read that has to leave this thread.
    pub async fn run<I, T, F>(&self, view: View, input: &[I], read: F) -> io::Result<T>
    where
        I: Clone + Send + 'static,
        T: Send + 'static,
        F: Fn(View, &[I]) -> io::Result<T> + Send + 'static,
    {
        let in_memory = Limited::new(view, 0);
        let result = read(in_memory.clone(), input);
        if is_done(&result) {
            return result;
        }
        let input = input.to_vec();
        Box::pin(self.run_elsewhere(&in_memory, move |view| read(view, &input))).await
    }

    async fn run_elsewhere<T, F>(&self, in_memory: &Limited, mut read: F) -> io::Result<T>
    where
        T: Send + 'static,
        F: Fn(View) -> io::Result<T> + Send + 'static,
    {
        let view = in_memory.view.clone();
        if !has_other_threads() {
            return read(view);
        }
        if !in_memory.is_long.load(Relaxed) {
            let limited = Limited::new(view.clone(), QUEUED_READ_ROWS);
            let (reply, replied) = oneshot::channel();
            self.enqueue(Box::new(move || {
                reply.send((read(limited.clone()), read)).ok();
                QUEUED_READ_ROWS - limited.disk_reads_left.load(Relaxed)
            }));
            let (result, same_read) = replied.await.map_err(io::Error::other)?;
            if is_done(&result) {
                return result;
            }
            read = same_read;
        }
        let permit = self.long_reads.clone().acquire_owned().await;
        spawn_blocking(move || (read(view), permit)).await?.0
    }

    fn enqueue(&self, read: QueuedRead) {
        let mut queue = self.queue.lock();
        queue.reads.push_back(read);
        add_thread_if_needed(&self.queue, &mut queue);
    }
}

fn is_done<T>(result: &io::Result<T>) -> bool {
    !result.as_ref().is_err_and(|it| it.kind() == WouldBlock)
}

fn add_thread_if_needed(shared: &Arc<Mutex<Queue>>, queue: &mut Queue) {
    if !queue.needs_thread() {
        return;
    }
    queue.threads += 1;
    let shared = shared.clone();
    spawn_blocking(move || {
        let mut queue = shared.lock();
        while let Some(read) = queue.reads.pop_front() {
            add_thread_if_needed(&shared, &mut queue);
            drop(queue);
            let started = Instant::now();
            let rows = read();
            let took = started.elapsed();
            queue = shared.lock();
            queue.note_read(took, rows);
        }
        queue.threads -= 1;
    });
}

/// A view that fails with `WouldBlock` instead of scanning, or of reading more than so many rows.
struct Limited {
    view: View,
    reads: AtomicUsize,
    disk_reads_left: AtomicUsize,
    is_long: AtomicBool,
}

impl Limited {
    fn new(view: View, disk_reads: usize) -> Arc<Self> {
        Arc::new(Self { view, reads: 0.into(), disk_reads_left: disk_reads.into(), is_long: false.into() })
    }
}

impl Rows for Limited {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.admit_work(1)?;
        if let Some(known) = self.view.get_from_memory(key) {
            return Ok(known);
        }
        self.disk_reads_left
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
            .or(Err(WouldBlock))?;
        self.view.get(key)
    }

    fn admit_work(&self, rows: u64) -> io::Result<()> {
        let rows = rows.min(SHORT_READ_ROWS as u64 + 1) as usize;
        if self.reads.fetch_add(rows, Relaxed) + rows > SHORT_READ_ROWS {
            self.is_long.store(true, Relaxed);
            return Err(WouldBlock.into());
        }
        Ok(())
    }

    fn scan_in(&self, _: Direction, _: &[u8], _: &[u8]) -> Scan<'_> {
        self.is_long.store(true, Relaxed);
        Box::new(iter::once(Err(WouldBlock.into())))
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use shardwright_rows::{MemoryRows, Txn};

    use super::*;

    #[test]
    fn the_queue_gets_more_threads_than_cores_only_while_reads_usually_wait_for_the_disk() {
        let mut queue = Queue { cores: 3, ..Queue::default() };
        queue.reads.push_back(Box::new(|| 1));
        let mut threads_after = |reads, micros, rows| {
            (0..reads).for_each(|_| queue.note_read(Duration::from_micros(micros), rows));
            queue.threads = 0;
            while queue.needs_thread() {
                queue.threads += 1;
            }
            queue.threads
        };
        assert_eq!(threads_after(200, 10, 1), 1);
        assert_eq!(threads_after(1, 1_000_000, 1), 2);
        assert_eq!(threads_after(200, 150, 1), 4);
        assert_eq!(threads_after(200, 5000, 1), MAX_QUEUE_THREADS);
        assert_eq!(threads_after(200, 5000, 500), 3);
        assert_eq!(threads_after(200, 10, 1), 1);
    }

    /// Has nothing in memory. A row's value is the id of the thread that read it, and a scan waits for the test.
    struct SlowDisk(Barrier);

    impl Rows for SlowDisk {
        fn get(&self, _: &[u8]) -> io::Result<Option<Bytes>> {
            Ok(Some(format!("{:?}", thread::current().id()).into()))
        }

        fn scan_in(&self, _: Direction, _: &[u8], _: &[u8]) -> Scan<'_> {
            self.0.wait();
            self.0.wait();
            Box::new(iter::empty())
        }
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn only_a_long_computation_leaves_the_callers_thread() {
        for (work, stays) in [(100, true), (u64::MAX, false)] {
            let compute =
                move |rows: View, _: &[()]| Txn::new(rows).admit_work(work).map(|()| thread::current().id());
            let thread = Readers::default().run(Arc::new(MemoryRows::default()), &[], compute).await.unwrap();
            assert_eq!(thread == thread::current().id(), stays);
        }
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn reads_leave_the_callers_thread_and_go_on_during_a_scan() {
        let readers = Arc::new(Readers::default());
        let disk = Arc::new(SlowDisk(Barrier::new(2)));
        let scan = tokio::spawn({
            let (readers, disk) = (readers.clone(), disk.clone());
            async move { readers.run(disk, &[()], |rows, _| rows.chunk(b"a", b"z", 1)).await }
        });
        disk.0.wait();
        for count in [1, QUEUED_READ_ROWS + 1] {
            let read = move |rows: View, _: &[()]| (0..count).try_fold(None, |_, _| rows.get(b"a"));
            let reader = readers.run(disk.clone(), &[], read).await.unwrap();
            assert!(reader.is_some() && reader != disk.get(b"a").unwrap());
        }
        disk.0.wait();
        assert_eq!(scan.await.unwrap().unwrap(), []);
    }
}
