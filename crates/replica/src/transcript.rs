//! Golden tests for a state machine. A transcript records what a release did with a series of logged commands.
//!
//! Each line has four fields, separated by tabs: the log's time, the command in hex, a hash of the rows that the
//! command changed, and its reply as text. Replicas on two releases stay equal only if both produce the same lines.

use std::sync::Arc;

use bytes::Bytes;
use shardwright_rows::{Txn, View};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    disk::MemoryRows,
    level::Level,
    machine::{Machine, Stamp},
};

/// A machine on rows in memory, with no Raft around it. Every command is a log entry of its own, in term 1.
pub struct Player<M: Machine> {
    machine: M,
    pub rows: MemoryRows,
    /// The feature level that commands are applied at. It starts at 1.
    pub level: Level,
    index: u64,
}

impl<M: Machine> Player<M> {
    pub fn new(machine: M) -> Self {
        Self { machine, rows: MemoryRows::default(), level: Level::ONE, index: 0 }
    }

    /// Applies one command. Returns its reply, and a hash of the rows that it changed.
    pub fn apply(&mut self, unix_millis: u64, command: Bytes) -> (M::Reply, u64) {
        self.index += 1;
        let stamp = Stamp { index: self.index, term: 1, unix_millis };
        let mut txn = Txn::at_level(Arc::new(self.rows.clone()), self.level);
        let reply = self.machine.apply(&mut txn, stamp, command).expect("no command may stop a node");
        let changes = txn.into_changes();
        self.rows.apply(&changes);
        self.machine.publish(&(Arc::new(self.rows.clone()) as View), &changes, stamp);

        let mut hash = Xxh3::new();
        for (key, value) in &changes.rows {
            hash.update(format!("{key:?}={value:?};").as_bytes());
        }
        changes.dropped.iter().for_each(|range| hash.update(format!("{range:?};").as_bytes()));
        (reply, hash.digest())
    }

    /// Applies every command of `transcript`, and returns them. Panics at the first line that comes out differently.
    pub fn replay(&mut self, transcript: &str, describe: fn(M::Reply) -> String) -> Vec<Bytes> {
        let replay_line = |(number, line): (usize, &str)| {
            let (time, rest) = line.split_once('\t').expect("a line starts with a time");
            let (hex, _) = rest.split_once('\t').expect("a command follows the time");
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).expect("the command is in hex");
            let command: Bytes = (0..hex.len()).step_by(2).map(byte).collect();
            let (reply, rows_hash) = self.apply(time.parse().expect("the time is a number"), command.clone());
            let actual = format!("{time}\t{hex}\t{rows_hash:016x}\t{}", describe(reply));
            assert_eq!(actual, line, "line {number} differs from what the release did, for {command:?}");
            command
        };
        (1..).zip(transcript.lines()).map(replay_line).collect()
    }
}

/// Replays a file of transcripts that are separated by empty lines, each on a new machine, and returns all their commands.
pub fn replay_histories<M: Machine>(
    path: &str,
    level: Level,
    machine: impl Fn() -> M,
    describe: fn(M::Reply) -> String,
) -> Vec<Bytes> {
    let text = std::fs::read_to_string(path).expect("the transcript can be read");
    let replay = |history| Player { level, ..Player::new(machine()) }.replay(history, describe);
    text.split("\n\n").flat_map(replay).collect()
}
