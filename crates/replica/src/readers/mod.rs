//! Runs clients' reads, so that none waits for the disk on the thread that sends heartbeats, and none waits for a
//! long one.
//!
//! A read is first tried in place, on the rows that are in memory. If it needs a few rows from the disk, it joins a
//! [`queue`] that other threads work through. If it needs many, a scan or a long computation, it joins another.

mod queue;

use std::{
    io::{self, ErrorKind::WouldBlock},
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use shardwright_host::has_other_threads;
use shardwright_rows::{Direction, Row, Rows, Scan, View};

use self::queue::Queue;

/// The most rows that a short read may take from the disk.
const SHORT_READ_DISK_ROWS: usize = 1024;
/// The most that it may take, from memory or from the disk.
const SHORT_READ_ROWS: usize = 4096;
const BLOCK_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Readers {
    short: Queue,
    long: Queue,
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
        let in_memory = Metered::new(view, Some(0));
        let result = read(in_memory.clone(), input);
        if is_done(&result) {
            return result;
        }
        let input = input.to_vec();
        Box::pin(self.run_elsewhere(&in_memory, move |view| read(view, &input))).await
    }

    async fn run_elsewhere<T, F>(&self, in_memory: &Metered, mut read: F) -> io::Result<T>
    where
        T: Send + 'static,
        F: Fn(View) -> io::Result<T> + Send + 'static,
    {
        let view = in_memory.view.clone();
        if !has_other_threads() {
            return read(view);
        }
        if !in_memory.is_long.load(Relaxed) {
            let short = Metered::new(view.clone(), Some(SHORT_READ_DISK_ROWS));
            let attempt = move || ((read(short.clone()), read), short.blocks());
            let (result, same_read) = self.short.run(attempt).await?;
            if is_done(&result) {
                return result;
            }
            read = same_read;
        }
        let long = Metered::new(view, None);
        self.long.run(move || (read(long.clone()), long.blocks())).await?
    }
}

fn is_done<T>(result: &io::Result<T>) -> bool {
    !result.as_ref().is_err_and(|it| it.kind() == WouldBlock)
}

/// A view that counts what a read takes. A short read fails with `WouldBlock` instead of scanning, or of taking too much.
struct Metered {
    view: View,
    /// The most rows that it may take from the disk, if it is a short read.
    disk_limit: Option<usize>,
    rows: AtomicUsize,
    disk_bytes: AtomicUsize,
    is_long: AtomicBool,
}

impl Metered {
    fn new(view: View, disk_limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { view, disk_limit, rows: 0.into(), disk_bytes: 0.into(), is_long: false.into() })
    }

    /// Roughly how many it has taken from the disk. A long read counts rows in memory too, or it would seem to wait for the disk.
    fn blocks(&self) -> usize {
        self.disk_bytes.load(Relaxed) / BLOCK_BYTES
    }
}

impl Rows for Metered {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        if let Some(limit) = self.disk_limit {
            self.admit_work(1)?;
            match self.view.get_from_memory(key) {
                Some(known) => return Ok(known),
                None if self.blocks() >= limit => return Err(WouldBlock.into()),
                None => {}
            }
        }
        self.disk_bytes.fetch_add(BLOCK_BYTES, Relaxed);
        self.view.get(key)
    }

    fn admit_work(&self, rows: u64) -> io::Result<()> {
        let rows = rows.min(SHORT_READ_ROWS as u64 + 1) as usize;
        if self.disk_limit.is_some() && self.rows.fetch_add(rows, Relaxed) + rows > SHORT_READ_ROWS {
            self.is_long.store(true, Relaxed);
            return Err(WouldBlock.into());
        }
        Ok(())
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        if let Err(too_long) = self.admit_work(u64::MAX) {
            return Box::new(iter::once(Err(too_long)));
        }
        self.disk_bytes.fetch_add(BLOCK_BYTES, Relaxed);
        let count = |(key, value): &Row| _ = self.disk_bytes.fetch_add(key.len() + value.len(), Relaxed);
        Box::new(self.view.scan_in(direction, start, end).map(move |row| row.inspect(count)))
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use shardwright_rows::{MemoryRows, Txn};

    use super::*;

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
        for count in [1, SHORT_READ_DISK_ROWS + 1] {
            let read = move |rows: View, _: &[()]| (0..count).try_fold(None, |_, _| rows.get(b"a"));
            let reader = readers.run(disk.clone(), &[], read).await.unwrap();
            assert!(reader.is_some() && reader != disk.get(b"a").unwrap());
        }
        disk.0.wait();
        assert_eq!(scan.await.unwrap().unwrap(), []);
    }
}
