//! `--state-dir`: lets a worker that has crashed take its shards back without waiting for its old lease to end.
//!
//! The worker may tell the controller that its last incarnation serves nothing only once that incarnation's children are
//! gone. The watchdog and every child inherit an open, locked file, so the lock comes free when they have all exited. One
//! that closed the file and outlived a killed watchdog is found by a variable in its environment.
//!
//! A copy of the directory has another lock, which says nothing of those children. So a record is believed only beside
//! the very file, under the very kernel, that it was written with.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    descendants::kill_all_with,
    hooks::{Environment, RUN_VARIABLE},
};

const POLL: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
struct Record {
    map: String,
    group: String,
    /// Names the run of the worker whose processes may be left.
    run: String,
    incarnation: Option<u64>,
    /// Names the file that those processes have locked.
    lock: String,
}

pub struct StateDir {
    path: PathBuf,
    environment: Environment,
    /// An incarnation of this group whose children are all gone.
    pub predecessor: Option<u64>,
    children_lock: String,
    _lock: File,
}

impl StateDir {
    /// Waits until the last worker's children are gone, and kills them if they outlast `stop_timeout`. The file that
    /// this also gives is inherited by any process that is started while it is open.
    pub async fn open(path: &Path, environment: Environment, stop_timeout: Duration) -> Result<(Self, File)> {
        let create = |name| fs::create_dir_all(path).and_then(|()| File::create(path.join(name)));
        let cannot_write = || format!("cannot write in {}; choose another --state-dir", path.display());
        let lock = create("worker.lock").with_context(cannot_write)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("{} is in use by another worker; each needs a --state-dir of its own", path.display())
            }
            locked => locked.with_context(cannot_write)?,
        }

        let children = create("children.lock").with_context(cannot_write)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let children_lock =
            children.metadata().map(|it| format!("{} {} {}", boot.trim(), it.dev(), it.ino()))?;
        // A record that a power loss has torn only costs a wait for the lease.
        let last = fs::read(path.join("worker.json"))
            .ok()
            .and_then(|json| serde_json::from_slice::<Record>(&json).ok())
            .filter(|last| last.lock == children_lock);
        let kill_leftovers =
            || last.as_ref().is_some_and(|last| kill_all_with(&format!("{RUN_VARIABLE}={}", last.run)));
        let mut deadline = Instant::now() + stop_timeout;
        while children.try_lock().is_err() {
            if Instant::now() >= deadline {
                tracing::warn!("the last worker's children have not stopped; killing them");
                kill_leftovers();
                deadline += stop_timeout.max(Duration::from_secs(1));
            }
            sleep(POLL).await;
        }
        while kill_leftovers() {
            sleep(POLL).await;
        }
        fcntl_setfd(&children, FdFlags::empty())?;

        let own = last.filter(|last| (&last.map, &last.group) == (&environment.map, &environment.group));
        let state = Self {
            path: path.to_owned(),
            environment,
            predecessor: own.and_then(|it| it.incarnation),
            children_lock,
            _lock: lock,
        };
        state.save(state.predecessor).with_context(cannot_write)?;
        Ok((state, children))
    }

    pub fn save(&self, incarnation: Option<u64>) -> std::io::Result<()> {
        let Environment { map, group, run } = self.environment.clone();
        let draft = self.path.join("worker.new");
        fs::write(
            &draft,
            serde_json::to_vec(&Record { map, group, run, incarnation, lock: self.children_lock.clone() })?,
        )?;
        fs::rename(draft, self.path.join("worker.json"))
    }
}
