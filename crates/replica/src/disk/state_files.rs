//! The machine's rows: a [`Buffer`] of the newest, over [`Tables`] on disk.
//!
//! A full buffer is written out in the background while the next one fills. It always holds whole commits, so after
//! a crash the tables are the state as of some log index, and the log has the rest.
//!
//! Each set of tables is in a numbered folder, and the file `current` names the one in use. Installing a snapshot
//! rewrites that file, so it is atomic, and needs no range delete.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::blocking;

use super::{
    buffer::Buffer,
    device::Staging,
    files::{at, read_if_present, replace},
    tables::{Merger, Tables},
};
use crate::{
    error::Fault,
    rows::{Changes, Row, View},
};

pub(super) struct StateFiles {
    path: PathBuf,
    cache_bytes: u64,
    current: Mutex<Generation>,
    last_number: AtomicU64,
}

/// The writing of one buffer, which gives the tables with its rows in them. Reading that waits for it.
type Flush = Arc<LazyLock<Result<View, String>, Box<dyn FnOnce() -> Result<View, String> + Send>>>;

struct Generation {
    tables: Arc<Tables>,
    merger: Merger,
    buffer: Buffer,
    buffer_bytes: usize,
    /// One that failed stays here, so that every later commit fails too.
    flush: Option<Flush>,
}

fn wait_for(flush: Option<&Flush>) -> io::Result<Option<View>> {
    flush.map(|flush| LazyLock::force(flush).clone().map_err(io::Error::other)).transpose()
}

impl Generation {
    /// Half of the memory is for blocks read from disk, and a quarter for each of the two buffers.
    fn open(parent: &Path, number: u64, cache_bytes: u64) -> io::Result<Self> {
        let tables = Tables::open(parent.join(number.to_string()), cache_bytes / 2)?;
        let buffer_bytes = (cache_bytes / 4).min(64 << 20) as usize;
        Ok(Self {
            buffer: Buffer::over(tables.view()),
            merger: Merger::start(tables.clone())?,
            tables,
            buffer_bytes,
            flush: None,
        })
    }

    fn write<'a>(&mut self, changes: impl Iterator<Item = (&'a Bytes, Option<&'a Bytes>)>) -> io::Result<()> {
        if self.flush.as_deref().and_then(LazyLock::get).is_some() {
            self.finish_flush()?;
        }
        self.buffer.write(changes);
        if self.buffer.bytes() >= self.buffer_bytes { blocking(|| self.start_flush()) } else { Ok(()) }
    }

    fn finish_flush(&mut self) -> io::Result<()> {
        if let Some(written) = wait_for(self.flush.as_ref())? {
            self.flush = None;
            self.buffer.rebase(written);
            self.merger.wake();
        }
        Ok(())
    }

    fn start_flush(&mut self) -> io::Result<()> {
        self.finish_flush()?;
        if self.buffer.bytes() == 0 {
            return Ok(());
        }
        let full = self.buffer.latest();
        let tables = self.tables.clone();
        self.buffer = Buffer::over(full.clone());
        let write = move || {
            tables.write(full.changes(&[0], &[u8::MAX])).map_err(|error| error.to_string())?;
            Ok(tables.view())
        };
        let flush = self.flush.insert(Arc::new(LazyLock::new(Box::new(write)))).clone();
        let write = move || drop(wait_for(Some(&flush)));
        thread::Builder::new().name("state writer".into()).spawn(write).map(drop)
    }
}

impl Drop for Generation {
    /// No writing may go on once the directory is unlocked.
    fn drop(&mut self) {
        wait_for(self.flush.as_ref()).ok();
    }
}

impl StateFiles {
    pub const REQUIRED_FILE: &str = "state/current";

    pub fn open(path: &Path, cache_bytes: u64) -> Result<Arc<Self>, Fault> {
        fs::create_dir_all(path).map_err(at(path))?;
        let pointer = path.join("current");
        let named =
            read_if_present(&pointer)?.map(|text| String::from_utf8_lossy(&text).trim().parse::<u64>());
        let named = named.transpose().map_err(at(&pointer))?;
        if named.is_some_and(|number| !path.join(number.to_string()).exists()) {
            return Err(Fault::Damaged(format!("{} names a folder that is missing", pointer.display())));
        }
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.parse::<u64>().ok());
            if number.is_some() && number != named {
                fs::remove_dir_all(entry.path()).map_err(at(&entry.path()))?;
            }
        }
        let number = named.unwrap_or(1);
        let current = Mutex::new(Generation::open(path, number, cache_bytes)?);
        replace(&pointer, number.to_string().as_bytes())?;
        Ok(Arc::new(Self { path: path.to_owned(), cache_bytes, current, last_number: number.into() }))
    }

    pub fn view(&self) -> View {
        self.current.lock().buffer.latest()
    }

    pub fn commit(&self, changes: &Changes) -> io::Result<()> {
        self.current.lock().write(changes.iter().map(|(key, value)| (key, value.as_ref())))
    }

    /// It never waits with the lock: a commit that met it would stop its thread, and the heartbeats on it.
    pub fn sync(&self) -> io::Result<()> {
        let earlier = self.current.lock().flush.clone();
        wait_for(earlier.as_ref())?;
        let mut current = self.current.lock();
        // A flush that has started since has every commit from before this call.
        if current.flush.iter().all(|flush| earlier.iter().any(|earlier| Arc::ptr_eq(earlier, flush))) {
            current.start_flush()?;
        }
        let latest = current.flush.clone();
        drop(current);
        wait_for(latest.as_ref()).map(drop)
    }

    pub fn stage(self: Arc<Self>) -> io::Result<Box<dyn Staging>> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let generation = Generation::open(&self.path, number, self.cache_bytes)?;
        generation.tables.keep(false);
        Ok(Box::new(Staged { files: self, number, generation }))
    }
}

struct Staged {
    files: Arc<StateFiles>,
    number: u64,
    generation: Generation,
}

impl Staging for Staged {
    fn add(&mut self, rows: Vec<Row>) -> io::Result<()> {
        self.generation.write(rows.iter().map(|(key, value)| (key, Some(value))))
    }

    fn install(self: Box<Self>) -> io::Result<()> {
        let Self { files, number, mut generation } = *self;
        generation.start_flush()?;
        generation.finish_flush()?;
        generation.tables.keep(true);
        replace(&files.path.join("current"), number.to_string().as_bytes())?;
        let old = std::mem::replace(&mut *files.current.lock(), generation);
        old.tables.keep(false);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::{disk::MemoryRows, rows::Rows};

    fn all(rows: &dyn Rows) -> Vec<Row> {
        rows.scan(&[0], &[u8::MAX]).map(Result::unwrap).collect()
    }

    #[test]
    fn a_sync_that_meets_a_second_flush_holds_up_no_commit() {
        let folder = tempfile::TempDir::new().unwrap();
        let files = StateFiles::open(folder.path(), 64 << 10).unwrap();
        // It meets the test once when somebody waits for it, and again to finish.
        let slow_flush = || {
            let ours = Arc::new(Barrier::new(2));
            let theirs = ours.clone();
            let view = files.view();
            let write = move || {
                theirs.wait();
                theirs.wait();
                Ok(view)
            };
            files.current.lock().flush = Some(Arc::new(LazyLock::new(Box::new(write))));
            ours
        };
        let first = slow_flush();
        let was_locked = thread::scope(|scope| {
            scope.spawn(|| files.sync().unwrap());
            first.wait();
            let second = slow_flush();
            first.wait();
            second.wait();
            let was_locked = files.current.is_locked();
            second.wait();
            was_locked
        });
        assert!(!was_locked);
    }

    #[test]
    fn views_never_change_and_a_crash_leaves_whole_commits_since_the_last_sync() {
        for seed in 0..4 {
            let folder = tempfile::TempDir::new().unwrap();
            let mut rng = SmallRng::seed_from_u64(seed);
            let open = || StateFiles::open(folder.path(), 64 << 10).unwrap();
            let mut files = open();
            let mut model = MemoryRows::default();
            let mut held = Vec::new();
            let mut unsynced = vec![model.clone()];
            for step in 0..600 {
                let key = |rng: &mut SmallRng| Bytes::from(vec![rng.random_range(1..60)]);
                let value = Bytes::from(step.to_string());
                let changes = (0..4).map(|_| (key(&mut rng), rng.random_bool(0.7).then(|| value.clone())));
                let changes = changes.collect();
                files.commit(&changes).unwrap();
                model.apply(&changes);
                unsynced.push(model.clone());
                held.push((files.view(), model.clone()));
                held.retain(|_| rng.random_bool(0.8));
                for (view, expected) in &held {
                    let start = key(&mut rng);
                    let end = key(&mut rng);
                    assert_eq!(view.get(&start).unwrap(), expected.get(&start).unwrap());
                    assert_eq!(
                        view.chunk(&start, &end, 40).unwrap(),
                        expected.chunk(&start, &end, 40).unwrap()
                    );
                }
                if step % 170 == 0 {
                    files.sync().unwrap();
                    unsynced = vec![model.clone()];
                } else if step % 190 == 0 {
                    drop((files, std::mem::take(&mut held)));
                    files = open();
                    let found = all(&*files.view());
                    model = unsynced.into_iter().find(|state| all(state) == found).expect("a state that was");
                    unsynced = vec![model.clone()];
                }
            }
        }
    }
}
