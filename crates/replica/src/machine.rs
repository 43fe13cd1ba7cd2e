//! What a replicated state machine must provide.

use std::{
    any::Any,
    io,
    time::{Duration, Instant},
};

use bytes::Bytes;
use shardwright_host::blocking;
use shardwright_rows::{Changes, Ranges, Txn, View};

use crate::level::Command;

/// Applying an entry leaves the thread that sends heartbeats after this long. Leaving costs as much as applying dozens of
/// small commands.
const QUICK_TIME: Duration = Duration::from_millis(5);

/// A deterministic state machine: the same commands on the same rows give the same rows and replies.
///
/// It reads no clock and does no I/O beyond its rows. A command that it dislikes gets a refusal as its reply.
/// An `Err` means that this node's storage is broken, and stops the node.
pub trait Machine: Send + Sync + 'static {
    type Command: Command;
    type Reply: Send + Sync + 'static;

    /// A command of this size may take long to apply, and so leaves the thread that sends heartbeats.
    const LARGE_COMMAND_BYTES: usize = 32 << 10;
    /// Whether its writer has already gathered the requests that arrive together into each command.
    const GATHERS_REQUESTS: bool = false;

    /// Rebuilds whatever it keeps in memory: at start-up, and after a snapshot replaced the rows.
    fn load(&mut self, view: &View) -> io::Result<()>;

    fn apply(&mut self, txn: &mut Txn, stamp: Stamp, command: Bytes) -> io::Result<Self::Reply>;

    /// Shows readers the commands applied since the last call. Their replies are sent after this returns.
    fn publish(&mut self, view: &View, changes: &Changes, stamp: Stamp);

    /// Corrects the times that it has stored, because an operator has set the log's time back. Level 2.
    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset);

    /// Where replicas may differ for now, because rows are being [ingested](crate::Node::ingest) there. Audits pass over these.
    fn unsettled(&self) -> Ranges {
        Ranges::default()
    }
}

/// The log's time before and after a reset, in Unix milliseconds.
#[derive(Debug, Clone, Copy)]
pub struct ClockReset {
    pub from: u64,
    pub to: u64,
}

impl ClockReset {
    /// What a stored time becomes. A deadline keeps the time that it had left, and a past moment stays in the past. Zero
    /// stays zero.
    pub fn shift(self, time: u64) -> u64 {
        time.min(self.to + time.saturating_sub(self.from))
    }
}

/// Where a command stands in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The entry that it shares with other commands.
    pub index: u64,
    /// The term of the leader that proposed it.
    pub term: u64,
    /// The log's time: the cluster's clock, held back from ever decreasing along the log.
    pub unix_millis: u64,
}

/// A `Vec` of some machine's replies.
pub(crate) type Replies = Box<dyn Any + Send + Sync>;

/// A [`Machine`] with its reply type erased, so that Raft is compiled once, in this crate.
pub(crate) trait AnyMachine: Send + Sync {
    fn load(&mut self, view: &View) -> io::Result<()>;
    fn apply_all(&mut self, txn: &mut Txn, stamp: Stamp, commands: Vec<Bytes>) -> io::Result<Replies>;
    fn publish(&mut self, view: &View, changes: &Changes, stamp: Stamp);
    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset);
    fn unsettled(&self) -> Ranges;
}

impl<M: Machine> AnyMachine for M {
    fn load(&mut self, view: &View) -> io::Result<()> {
        Machine::load(self, view)
    }

    fn apply_all(&mut self, txn: &mut Txn, stamp: Stamp, commands: Vec<Bytes>) -> io::Result<Replies> {
        let started = Instant::now();
        let mut replies = Vec::with_capacity(commands.len());
        let mut commands = commands.into_iter().peekable();
        let is_quick =
            |command: &Bytes| command.len() < M::LARGE_COMMAND_BYTES && started.elapsed() < QUICK_TIME;
        while let Some(command) = commands.next_if(is_quick) {
            replies.push(self.apply(txn, stamp, command)?);
        }
        if commands.peek().is_some() {
            blocking(|| {
                commands.try_for_each(|it| self.apply(txn, stamp, it).map(|reply| replies.push(reply)))
            })?;
        }
        Ok(Box::new(replies))
    }

    fn publish(&mut self, view: &View, changes: &Changes, stamp: Stamp) {
        Machine::publish(self, view, changes, stamp);
    }

    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset) {
        Machine::reset_clock(self, txn, reset);
    }

    fn unsettled(&self) -> Ranges {
        Machine::unsettled(self)
    }
}
