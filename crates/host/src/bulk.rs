//! Keeps bulk work, such as a shard's copy, from holding a core while a client's request waits for it.
//!
//! The kernel lets a running thread finish its time slice, which lasts as long as ten writes do. A request wakes several
//! threads in turn, and each may land behind one.

use std::{
    thread,
    time::{Duration, Instant},
};

const SHORTEST_TURN: Duration = Duration::from_micros(50);
/// A thread that kept the core for this long was probably using its whole time slice.
const LONG_WAIT: Duration = Duration::from_millis(1);
/// Handling a row takes about as long as handling this many more of its bytes.
const ROW_BYTES: usize = 512;

/// One piece of bulk work.
#[derive(Default)]
pub struct Bulk {
    turn_ends: Option<Instant>,
    /// What it has done since it last read the clock.
    bytes: usize,
}

impl Bulk {
    /// What a task does with so many bytes takes about one turn. A write of a full 64 KiB would go out as two packets.
    pub const TURN_BYTES: usize = 63 << 10;

    /// Call it often. At the end of each turn, the threads that wait for this core run first.
    pub fn give_way(&mut self) {
        // So it keeps a fifth of the time, even beside threads that never give way.
        self.take_turns(|waited| waited / 4);
    }

    /// The same on a thread that must soon be back. Beside threads that never give way, it hardly ever does.
    pub fn give_way_briefly(&mut self) {
        self.take_turns(|waited| if waited < LONG_WAIT { waited / 4 } else { 100 * waited });
    }

    fn take_turns(&mut self, turn_after_wait: impl Fn(Duration) -> Duration) {
        let now = Instant::now();
        if now >= *self.turn_ends.get_or_insert(now + SHORTEST_TURN) {
            thread::yield_now();
            let waited = now.elapsed();
            self.turn_ends = Some(now + waited + SHORTEST_TURN.max(turn_after_wait(waited)));
        }
    }

    /// The same for work on rows, which may each take less time than reading the clock does.
    pub fn after_row(&mut self, bytes: usize) {
        self.bytes += ROW_BYTES + bytes;
        if self.bytes >= Self::TURN_BYTES / 8 {
            self.bytes = 0;
            self.give_way();
        }
    }

    /// The same for a task, which also lets the runtime's other tasks run.
    pub async fn give_way_to_tasks(&mut self) {
        self.give_way();
        tokio::task::yield_now().await;
    }
}
