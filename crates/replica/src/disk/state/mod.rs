//! The machine's rows on disk.
//!
//! | Part | Job |
//! |---|---|
//! | [`buffer`] | holds the newest rows in memory: their [`versions`], in a [`key_map`] and a [`key_order`] |
//! | [`tables`] | holds the rest in files, through lsm-tree |
//! | [`cache`] | keeps the rows that were read from those lately, each as a [`shared_row`] |
//! | [`filter`] | tells that a key is not in those, by a [`bloom`] filter |
//! | [`view`] | reads the two as one |
//! | [`generation`] | flushes full buffers to the tables, and runs the merges, on two threads |
//! | [`writeback`] | keeps those from holding up the log |
//! | [`receipts`] | records which runs were ingested, and so bypassed the buffers |
//! | [`markers`] | records the ranges that were dropped, until their rows have left the tables |
//! | [`garbage`] | estimates what a merge would free, and decides when that is worth it |
//!
//! A buffer holds whole commits, and a flush is atomic. So after a crash the tables are the state as of some log
//! index, with any rows that were ingested since, and the log has the rest.
//!
//! Each generation of tables is in a numbered folder, and the file `current` names the one in use. A snapshot from the
//! leader becomes a new generation, and is installed by rewriting that file.

mod bloom;
mod buffer;
mod cache;
mod damage;
mod filter;
mod garbage;
mod generation;
mod key_map;
mod key_order;
mod markers;
mod receipts;
mod shared_row;
mod tables;
#[cfg(test)]
mod tests;
mod versions;
mod view;
mod writeback;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use generation::Generation;
use parking_lot::Mutex;
use shardwright_rows::Row;

use super::{
    device::Staging,
    files::{at, read_if_present, replace},
};
use crate::error::Fault;

pub(super) struct StateFiles {
    path: PathBuf,
    cache_bytes: u64,
    current: Mutex<Arc<Generation>>,
    last_number: AtomicU64,
}

impl StateFiles {
    pub const REQUIRED_FILE: &str = "state/current";

    pub fn open(path: &Path, cache_bytes: u64) -> Result<Arc<Self>, Fault> {
        fs::create_dir_all(path).map_err(at(path))?;
        let pointer = path.join("current");
        let named =
            read_if_present(&pointer)?.map(|text| String::from_utf8_lossy(&text).trim().parse::<u64>());
        let named = named.transpose().ok();
        let named = named.filter(|named| named.is_none_or(|number| path.join(number.to_string()).exists()));
        let named = named.ok_or_else(|| Fault::Damaged(format!("{} names no folder", pointer.display())))?;
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.parse::<u64>().ok());
            if number.is_some() && number != named {
                fs::remove_dir_all(entry.path()).map_err(at(&entry.path()))?;
            }
        }
        let number = named.unwrap_or(1);
        let (current, last_number) = match Generation::open(path.join(number.to_string()), cache_bytes) {
            // An empty one stands in for it, and fails as it did.
            Err(damage @ Fault::DamagedState(_)) => {
                let empty = Generation::open(path.join((number + 1).to_string()), cache_bytes)?;
                empty.keep_files(false);
                empty.set_fault(damage);
                (empty, number + 1)
            }
            opened => (opened?, number),
        };
        replace(&pointer, number.to_string().as_bytes())?;
        let (current, last_number) = (Mutex::new(Arc::new(current)), last_number.into());
        Ok(Arc::new(Self { path: path.to_owned(), cache_bytes, current, last_number }))
    }

    pub fn current(&self) -> Arc<Generation> {
        self.current.lock().clone()
    }

    pub fn fault(&self) -> Option<Fault> {
        self.current().fault()
    }

    pub fn stage(self: Arc<Self>) -> io::Result<Box<dyn Staging>> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let generation = Generation::open(self.path.join(number.to_string()), self.cache_bytes)?;
        generation.keep_files(false);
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
        self.generation.commit(&rows.into_iter().collect())
    }

    fn install(self: Box<Self>) -> io::Result<()> {
        let Self { files, number, generation } = *self;
        generation.sync()?;
        generation.keep_files(true);
        replace(&files.path.join("current"), number.to_string().as_bytes())?;
        let old = std::mem::replace(&mut *files.current.lock(), Arc::new(generation));
        old.keep_files(false);
        Ok(())
    }
}
