//! The ids of the ingests that one set of tables has taken: a file with eight bytes for each.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::disk::files::{at, read_if_present, sync_parent};

pub(super) struct Receipts {
    path: PathBuf,
    ids: Mutex<BTreeSet<u64>>,
    /// Whether the file's name is known to be durable.
    is_linked: AtomicBool,
}

impl Receipts {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let path = folder.join("ingests");
        let stored = read_if_present(&path)?.unwrap_or_default();
        let ids = stored.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect();
        Ok(Self { path, ids: Mutex::new(ids), is_linked: false.into() })
    }

    pub fn contains(&self, id: u64) -> bool {
        self.ids.lock().contains(&id)
    }

    /// Durable on return. Only one thread may call it at a time.
    pub fn add(&self, id: u64) -> io::Result<()> {
        let append = || {
            let file = File::options().create(true).write(true).truncate(false).open(&self.path)?;
            // Over any id that a crash has cut short.
            file.write_all_at(&id.to_be_bytes(), file.metadata()?.len() / 8 * 8)?;
            file.sync_data()?;
            if self.is_linked.load(Relaxed) { Ok(()) } else { sync_parent(&self.path) }
        };
        append().map_err(at(&self.path))?;
        self.is_linked.store(true, Relaxed);
        self.ids.lock().insert(id);
        Ok(())
    }
}
