//! A data directory.
//!
//! | Name | Holds |
//! |---|---|
//! | `lock` | nothing; the running node holds a lock on it |
//! | `format` | the lowest feature level that a binary must know to open the directory, as text |
//! | `identity` | the node, disk and cluster ids; written last when a directory is made |
//! | `refill` | from format 3, the other members, and why the state must be copied from one, if it must |
//! | `log/` | the Raft log |
//! | `state/` | the machine's rows |

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    ops::Range,
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use bytes::Bytes;
use shardwright_rows::{Changes, Level, View};

use super::{
    device::{Disk, Ingest, LogWrite, Staging, Synced, Usage},
    files::{at, read_if_present, replace, seal, sync_parent, unseal},
    log_files::LogFiles,
    state::StateFiles,
};
use crate::error::Fault;

/// The default reserve: this, or a quarter of a smaller file system. It has room for the log and a few flushes.
const RESERVE_BYTES: u64 = 512 << 20;

/// Storage in a locked directory.
pub struct Directory {
    path: PathBuf,
    format: AtomicU32,
    log: LogFiles,
    state: Arc<StateFiles>,
    reserve_bytes: Option<u64>,
    /// Last, so that it is released after the files are closed.
    _lock: File,
}

impl Directory {
    /// The folder within a directory that a restore builds in. While it is there, the directory cannot be opened.
    pub const DRAFT: &str = "restoring";

    /// Opens `path`, creating it if need be. `log_bytes` is that of the node's settings, and `cache_bytes`
    /// bounds the memory that the state may use.
    pub fn open(path: &Path, log_bytes: u64, cache_bytes: u64) -> Result<Self, Fault> {
        let directory = Self::open_for_node(path, log_bytes, cache_bytes)?;
        directory.fault().map_or(Ok(directory), Err)
    }

    /// The same, but a state that is too damaged to open shows only as [`Disk::fault`], so that a node can replace it.
    pub fn open_for_node(path: &Path, log_bytes: u64, cache_bytes: u64) -> Result<Self, Fault> {
        let path = path::absolute(path).map_err(at(path))?;
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        let lock = created.and_then(|()| File::create(path.join("lock"))).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => Fault::Mismatch(format!(
                "cannot write in {}: {error}. Make it writable for this user, or choose another --data-dir",
                path.display()
            )),
            _ => at(&path)(error).into(),
        })?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Fault::Locked(path.display().to_string()),
            TryLockError::Error(error) => at(&path)(error).into(),
        })?;
        let format = check_format(&path)?.number().into();

        // A node that has lost part of its storage may have forgotten a vote or an entry.
        let in_use = path.join("identity").exists();
        for part in [LogFiles::REQUIRED_FILE, StateFiles::REQUIRED_FILE].map(|part| path.join(part)) {
            if in_use && !part.exists() {
                return Err(Fault::Damaged(format!("{} is missing", part.display())));
            }
        }
        let log = LogFiles::open(&path.join("log"), log_bytes)?;
        if !in_use && log.marks().is_some() {
            return Err(Fault::Damaged(format!("{} is missing", path.join("identity").display())));
        }
        let state = StateFiles::open(&path.join("state"), cache_bytes)?;
        Ok(Self { path, format, log, state, reserve_bytes: None, _lock: lock })
    }

    /// The disk counts as nearly full once less than this is free.
    pub fn with_reserve(self, reserve_bytes: Option<u64>) -> Self {
        Self { reserve_bytes, ..self }
    }

    /// Moves a closed directory's parts into an empty one, which cannot be opened until it has them all.
    pub fn relocate(from: &Path, to: &Path) -> io::Result<()> {
        for part in ["log", "state", "identity", "format"] {
            let place = to.join(part);
            fs::rename(from.join(part), &place).and_then(|()| sync_parent(&place)).map_err(at(&place))?;
        }
        sync_name(&path::absolute(to)?)
    }
}

/// Makes a directory's own name durable. A parent that cannot be read or synced, such as a container's root, is not one
/// in which this process made the directory: that is a mount point.
fn sync_name(directory: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
    match sync_parent(directory) {
        Err(error) if [InvalidInput, PermissionDenied, ReadOnlyFilesystem].contains(&error.kind()) => Ok(()),
        synced => synced,
    }
}

/// A new directory starts in format 1, because it may be about to join a cluster that is at level 1.
fn check_format(directory: &Path) -> Result<Level, Fault> {
    let path = directory.join("format");
    let Some(text) = read_if_present(&path)? else {
        let names = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
        if let Some(name) = names
            .into_iter()
            .find(|name| ["identity", "log", "state", Directory::DRAFT].iter().any(|n| name == n))
        {
            let place = directory.display();
            return Err(Fault::Mismatch(format!(
                "{place} holds {name:?} but no format file, so it is not a data directory. Choose another --data-dir"
            )));
        }
        sync_name(directory)?;
        write_format(directory, Level::ONE)?;
        return Ok(Level::ONE);
    };
    match String::from_utf8_lossy(&text).trim().parse().map(Level::new) {
        Ok(found) if found > Level::LATEST => {
            Err(Fault::NewerFormat { place: directory.display().to_string(), found })
        }
        Ok(found) => Ok(found),
        Err(_) => Err(Fault::Damaged(format!("{} does not hold a format version", path.display()))),
    }
}

fn write_format(directory: &Path, level: Level) -> io::Result<()> {
    replace(&directory.join("format"), format!("{level}\n").as_bytes())
}

fn read_sealed(path: &Path) -> io::Result<Option<Bytes>> {
    let open = |sealed: Vec<u8>| unseal(&sealed).map(Bytes::copy_from_slice).ok_or("its checksum is wrong");
    read_if_present(path)?.map(open).transpose().map_err(at(path))
}

impl Disk for Directory {
    fn place(&self) -> String {
        self.path.display().to_string()
    }

    fn format(&self) -> Level {
        Level::new(self.format.load(Ordering::Acquire))
    }

    fn set_format(&self, level: Level) -> io::Result<()> {
        write_format(&self.path, level)?;
        self.format.store(level.number(), Ordering::Release);
        Ok(())
    }

    fn identity(&self) -> io::Result<Option<Bytes>> {
        read_sealed(&self.path.join("identity"))
    }

    fn set_identity(&self, identity: Bytes) -> io::Result<()> {
        replace(&self.path.join("identity"), &seal(&identity))
    }

    fn refill_note(&self) -> io::Result<Option<Bytes>> {
        read_sealed(&self.path.join("refill"))
    }

    fn set_refill_note(&self, note: Bytes) -> io::Result<()> {
        replace(&self.path.join("refill"), &seal(&note))
    }

    fn log_marks(&self) -> Option<Bytes> {
        self.log.marks()
    }

    fn read_log(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Bytes>> {
        self.log.read(range, max_bytes)
    }

    fn write_log(&self, write: LogWrite, synced: Synced) {
        self.log.write(write, synced);
    }

    fn view(&self) -> View {
        self.state.current().view()
    }

    fn commit(&self, changes: &Changes) -> io::Result<()> {
        self.state.current().commit(changes)
    }

    fn sync_state(&self) -> io::Result<()> {
        self.state.current().sync()
    }

    fn ingest(&self, ingest: Ingest) -> io::Result<bool> {
        // Once for its table, and once for the merge.
        Ok(self.usage().spare_bytes >= 2 * ingest.bytes() && self.state.current().ingest(ingest)?)
    }

    fn has_ingested(&self, id: u64) -> bool {
        self.state.current().has_ingested(id)
    }

    fn usage(&self) -> Usage {
        let reserve = |total_bytes: u64| self.reserve_bytes.unwrap_or(RESERVE_BYTES.min(total_bytes / 4));
        Usage { log_bytes: self.log.bytes(), ..self.state.current().usage(reserve) }
    }

    fn set_idle(&self, is_idle: bool) {
        self.log.set_idle(is_idle);
        self.state.current().set_idle(is_idle);
    }

    fn fault(&self) -> Option<Fault> {
        self.state.fault()
    }

    fn set_fault(&self, fault: Fault) {
        self.state.current().set_fault(fault);
    }

    fn stage(&self) -> io::Result<Box<dyn Staging>> {
        self.state.clone().stage()
    }
}
