//! Uses a data directory in every way that a node does, and prints what the disk has promised to keep.

use std::{
    fs,
    path::Path,
    sync::{LazyLock, mpsc},
    thread::sleep,
    time::Duration,
};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_replica::{
    Changes, Fault, Row, Rows,
    disk::{Directory, Disk, Ingest, LogWrite, MemoryRows},
};

const STEPS: u64 = 20;
const ROWS_PER_STEP: u8 = 30;
const ROW_BYTES: usize = 4000;
const STEP_KEY: &[u8] = &[1];
/// Ingested rows are under this prefix, after all others.
pub const INGESTED: &[u8] = &[3];
/// The log keeps at least so many entries.
pub const KEPT_ENTRIES: u64 = 4;

pub fn open(path: &Path) -> Result<Directory, Fault> {
    Directory::open(path, 1 << 20, 256 << 10)
}

fn noise(seed: u64, bytes: usize) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut noise = vec![0; 4 << 20];
        SmallRng::seed_from_u64(1).fill(&mut noise[..]);
        noise.into()
    });
    NOISE.slice(seed as usize * ROW_BYTES..).slice(..bytes)
}

/// Large enough that the log starts new files and uses old ones again.
pub fn entry(index: u64) -> Bytes {
    noise(index, if index.is_multiple_of(2) { 250_000 } else { 700 })
}

fn changes(step: u64) -> Changes {
    let key = |step: u64, row: u8| Bytes::from(vec![2, step as u8, row]);
    let mut changes = Changes::default();
    changes.rows.extend((0..ROWS_PER_STEP).map(|row| {
        (key(step, row), Some(noise(step * u64::from(ROWS_PER_STEP) + u64::from(row), ROW_BYTES)))
    }));
    changes.rows.insert(key(step - 1, 7), None);
    changes.rows.insert(STEP_KEY.into(), Some(vec![step as u8].into()));
    if step % 12 == 8 {
        changes.dropped.insert(key(0, 0)..key(step - 2, 0));
    }
    changes
}

pub fn all_rows(rows: &dyn Rows) -> Vec<Row> {
    rows.scan(&[0], INGESTED).map(Result::unwrap).collect()
}

pub fn step_of(rows: &dyn Rows) -> u64 {
    rows.get(STEP_KEY).unwrap().map_or(0, |step| step[0].into())
}

pub fn rows_after(step: u64) -> Vec<Row> {
    let mut rows = MemoryRows::default();
    (1..=step).for_each(|step| rows.apply(&changes(step)));
    all_rows(&rows)
}

fn append(disk: &Directory, index: u64) {
    let write = LogWrite {
        entries: vec![(index, entry(index))],
        discard_before: index.checked_sub(KEPT_ENTRIES),
        marks: vec![index as u8].into(),
    };
    let (synced, done) = mpsc::channel();
    disk.write_log(write, Box::new(move |result| synced.send(result).unwrap()));
    done.recv().unwrap().unwrap();
}

pub fn run(path: &Path) {
    let disk = open(path).unwrap();
    disk.set_identity("node".into()).unwrap();
    for step in 1..=STEPS {
        append(&disk, step);
        println!("log {step}");
        if step == 9 {
            let mut staging = disk.stage().unwrap();
            staging.add(rows_after(step)).unwrap();
            staging.install().unwrap();
            println!("state {step}");
        } else {
            disk.commit(&changes(step)).unwrap();
        }
        if step == 13 {
            let rows = vec![(INGESTED.into(), noise(0, 9))];
            assert!(disk.ingest(Ingest { id: 1, rows, guards: Vec::new(), is_gentle: false }).unwrap());
            println!("ingest 1");
        }
        if step % 5 == 0 {
            disk.sync_state().unwrap();
            println!("state {step}");
        }
    }
    disk.set_idle(true);
    // Only a merge of all the tables gets them this small.
    while disk.usage().state_bytes > 1_450_000 {
        sleep(Duration::from_millis(10));
    }
    // An idle log is purged after a write.
    append(&disk, STEPS + 1);
    println!("log {}", STEPS + 1);
    disk.set_idle(false);

    // As if the process were killed between a write and its sync: the next one finds the entry, and so counts on it.
    let count_of_syncs = fs::read(path.join("log/synced")).unwrap();
    println!("skip 0");
    append(&disk, STEPS + 2);
    drop(disk);
    fs::write(path.join("log/synced"), count_of_syncs).unwrap();
    println!("resume 0");
    let disk = open(path).unwrap();
    assert_eq!(disk.log_marks().unwrap()[..], [STEPS as u8 + 2]);
    println!("log {}", STEPS + 2);
    disk.set_identity("node".into()).unwrap();
}
