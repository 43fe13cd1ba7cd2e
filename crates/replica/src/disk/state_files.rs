//! The machine's rows, in fjall.
//!
//! Each set of rows is a database of its own in a numbered folder, and the file `current` names the one in use.
//! Installing a snapshot rewrites that file, so it is atomic, and needs no range delete. The old folder is
//! removed when its last view is dropped.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use fjall::{
    Database, Keyspace, KeyspaceCreateOptions, PersistMode, Readable, Snapshot,
    config::{PartitioningPolicy, PinningPolicy},
};
use parking_lot::Mutex;

use super::{
    device::Staging,
    files::{at, read_if_present, replace},
};
use crate::{
    error::Fault,
    rows::{Changes, Row, Rows, Scan, View},
};

pub(super) struct StateFiles {
    path: PathBuf,
    cache_bytes: u64,
    current: Mutex<Arc<Generation>>,
    last_number: AtomicU64,
}

struct Generation {
    number: u64,
    rows: Keyspace,
    database: Database,
    /// Last, so that the database is closed before its folder is removed.
    folder: Folder,
}

struct Folder {
    path: PathBuf,
    keep: AtomicBool,
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !*self.keep.get_mut() {
            // Whatever stays is removed at the next start.
            fs::remove_dir_all(&self.path).ok();
        }
    }
}

impl Generation {
    fn open(parent: &Path, number: u64, cache_bytes: u64, keep: bool) -> io::Result<Self> {
        let path = parent.join(number.to_string());
        let database = Database::builder(&path)
            .cache_size(cache_bytes / 2)
            .max_journaling_size(64 << 20)
            // The Raft log is what makes a write durable, so the journal need not reach the kernel at once.
            .manual_journal_persist(true)
            .open()
            .map_err(at(&path))?;
        // Filters and indexes go through the cache in pieces, so that memory does not grow with the data.
        let options = || {
            KeyspaceCreateOptions::default()
                .max_memtable_size((cache_bytes / 8).clamp(1 << 20, 64 << 20))
                .filter_block_pinning_policy(PinningPolicy::new([true, false]))
                .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
                .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        };
        let rows = database.keyspace("rows", options).map_err(at(&path))?;
        Ok(Self { number, rows, database, folder: Folder { path, keep: keep.into() } })
    }

    fn write(&self, changes: impl Iterator<Item = (Bytes, Option<Bytes>)>) -> io::Result<()> {
        let mut batch = self.database.batch();
        for (key, value) in changes {
            // Copied, because a slice would keep the whole message that it came in alive in the memtable.
            match value {
                Some(value) => batch.insert(&self.rows, &key[..], &value[..]),
                None => batch.remove(&self.rows, &key[..]),
            }
        }
        batch.commit().map_err(at(&self.folder.path))
    }

    fn sync(&self) -> io::Result<()> {
        self.database.persist(PersistMode::SyncAll).map_err(at(&self.folder.path))
    }
}

impl StateFiles {
    pub const SIGN_OF_LIFE: &str = "state/current";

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
        let generation = Generation::open(path, number, cache_bytes, true)?;
        generation.sync()?;
        replace(&pointer, number.to_string().as_bytes())?;
        let current = Mutex::new(Arc::new(generation));
        Ok(Arc::new(Self { path: path.to_owned(), cache_bytes, current, last_number: number.into() }))
    }

    fn current(&self) -> Arc<Generation> {
        self.current.lock().clone()
    }

    pub fn view(&self) -> View {
        let generation = self.current();
        Arc::new(Frozen { snapshot: generation.database.snapshot(), generation })
    }

    pub fn commit(&self, changes: &Changes) -> io::Result<()> {
        self.current().write(changes.iter().map(|(key, value)| (key.clone(), value.clone())))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.current().sync()
    }

    pub fn stage(self: Arc<Self>) -> io::Result<Box<dyn Staging>> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let generation = Generation::open(&self.path, number, self.cache_bytes, false)?;
        Ok(Box::new(Staged { files: self, generation }))
    }
}

struct Staged {
    files: Arc<StateFiles>,
    generation: Generation,
}

impl Staging for Staged {
    fn add(&mut self, rows: Vec<Row>) -> io::Result<()> {
        self.generation.write(rows.into_iter().map(|(key, value)| (key, Some(value))))
    }

    fn install(self: Box<Self>) -> io::Result<()> {
        let Self { files, generation } = *self;
        generation.sync()?;
        generation.folder.keep.store(true, Ordering::Relaxed);
        replace(&files.path.join("current"), generation.number.to_string().as_bytes())?;
        let old = std::mem::replace(&mut *files.current.lock(), Arc::new(generation));
        old.folder.keep.store(false, Ordering::Relaxed);
        Ok(())
    }
}

struct Frozen {
    snapshot: Snapshot,
    generation: Arc<Generation>,
}

impl Rows for Frozen {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let value =
            self.snapshot.get(&self.generation.rows, key).map_err(at(&self.generation.folder.path))?;
        Ok(value.map(Bytes::from))
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        if start >= end {
            return Box::new(std::iter::empty());
        }
        Box::new(self.snapshot.range(&self.generation.rows, start..end).map(|row| {
            let (key, value) = row.into_inner().map_err(at(&self.generation.folder.path))?;
            Ok((key.into(), value.into()))
        }))
    }
}
