//! The limits on one transaction, which are counted as it runs.

use std::{
    io,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Reading or writing a row is one unit of work, and one more for each KiB of it.
    pub work: u64,
    pub deadline: Option<Instant>,
    /// Of the rows that it has changed. A row that is written twice counts once.
    pub changed_bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exceeded {
    Work,
    Time,
    Changes,
}

/// Once it is spent it stays spent.
pub(crate) struct Budget {
    limits: Limits,
    work: AtomicU64,
    pub exceeded: OnceLock<Exceeded>,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, work: 0.into(), exceeded: OnceLock::new() }
    }

    pub fn spend(&self, work: u64, changed_bytes: usize) -> io::Result<()> {
        if changed_bytes > self.limits.changed_bytes {
            self.exceeded.get_or_init(|| Exceeded::Changes);
        } else if self.work.fetch_add(work, Relaxed) + work > self.limits.work {
            self.exceeded.get_or_init(|| Exceeded::Work);
        } else if self.limits.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            self.exceeded.get_or_init(|| Exceeded::Time);
        }
        if self.exceeded.get().is_some() { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(()) }
    }
}
