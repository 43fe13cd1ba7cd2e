//! The log's files, with zeros written ahead of the entries.
//!
//! A sync that fills a block for the first time has to record that too, so it waits for the disk twice. After these
//! zeros, one sync in many does. raft-engine takes zeros for the end of a log, as it does in space that it has reserved.

use std::{
    io::{Result, Seek, SeekFrom, Write},
    path::Path,
    sync::Arc,
};

use raft_engine::env::{DefaultFileSystem as Plain, FileSystem, Handle, Permission, WriteExt};

static ZEROS: [u8; 256 << 10] = [0; _];
/// Zeros cost more than they save unless the log grows by small writes, so they follow only a run of those.
const SMALL_WRITE_BYTES: usize = ZEROS.len() / 8;
const RUN: u64 = 16;

pub(super) struct ZeroedAhead;

pub(super) struct Writer {
    file: <Plain as FileSystem>::Writer,
    /// Every byte before this has been written, by now or when the file was last used.
    filled: u64,
    /// raft-engine cuts a finished file back only if it has not used all that it reserved. So no zeros go past this.
    reserved: u64,
    small_writes_in_a_row: u64,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let count = self.file.write(bytes)?;
        let end = self.file.stream_position()?;
        self.small_writes_in_a_row =
            if count <= SMALL_WRITE_BYTES { self.small_writes_in_a_row + 1 } else { 0 };
        if end > self.filled && self.small_writes_in_a_row >= RUN {
            let zeros = &ZEROS[..ZEROS.len().min(self.reserved.saturating_sub(end) as usize)];
            // A disk that has no room for them may still have room for the entries.
            self.filled = end + self.file.write(zeros).unwrap_or(0) as u64;
            self.file.seek(SeekFrom::Start(end))?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> Result<()> {
        self.file.flush()
    }
}

impl Seek for Writer {
    fn seek(&mut self, to: SeekFrom) -> Result<u64> {
        self.file.seek(to)
    }
}

impl WriteExt for Writer {
    fn truncate(&mut self, offset: usize) -> Result<()> {
        (self.filled, self.reserved) = (offset as u64, offset as u64);
        self.file.truncate(offset)
    }

    fn allocate(&mut self, offset: usize, size: usize) -> Result<()> {
        self.reserved = (offset + size) as u64;
        self.file.allocate(offset, size)
    }
}

impl FileSystem for ZeroedAhead {
    type Handle = <Plain as FileSystem>::Handle;
    type Reader = <Plain as FileSystem>::Reader;
    type Writer = Writer;

    fn create<P: AsRef<Path>>(&self, path: P) -> Result<Self::Handle> {
        Plain.create(path)
    }

    fn open<P: AsRef<Path>>(&self, path: P, permission: Permission) -> Result<Self::Handle> {
        Plain.open(path, permission)
    }

    fn delete<P: AsRef<Path>>(&self, path: P) -> Result<()> {
        Plain.delete(path)
    }

    fn rename<P: AsRef<Path>>(&self, from: P, to: P) -> Result<()> {
        Plain.rename(from, to)
    }

    fn new_reader(&self, handle: Arc<Self::Handle>) -> Result<Self::Reader> {
        Plain.new_reader(handle)
    }

    fn new_writer(&self, handle: Arc<Self::Handle>) -> Result<Writer> {
        let size = handle.file_size()? as u64;
        Ok(Writer { file: Plain.new_writer(handle)?, filled: size, reserved: size, small_writes_in_a_row: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_follow_small_writes_within_what_is_reserved_and_overwrite_nothing() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("log");
        let mut writer = ZeroedAhead.new_writer(ZeroedAhead.create(&path).unwrap().into()).unwrap();
        let (mut expected, reserved) = (Vec::new(), ZEROS.len() + 5000);
        writer.allocate(0, reserved).unwrap();
        let run = RUN as usize;
        let first_zeros = 10 * run + ZEROS.len();
        for (times, count, filled) in [
            (run - 1, 10, 0),
            (2, 10, first_zeros),
            (1, ZEROS.len(), first_zeros),
            (run - 1, 10, first_zeros),
            (2, 10, reserved),
        ] {
            for byte in 1..=times as u8 {
                writer.write_all(&vec![byte; count]).unwrap();
                expected.resize(expected.len() + count, byte);
            }
            assert_eq!(writer.filled as usize, filled);
        }
        expected.resize(reserved, 0);
        assert!(std::fs::read(path).unwrap() == expected);
    }
}
