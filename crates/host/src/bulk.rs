//! Keeps bulk work, such as a shard's copy, from holding a core while a client's request waits for it.
//!
//! The kernel lets a running thread finish its time slice, which lasts as long as ten writes do. A request wakes several
//! threads in turn, and each may land behind one.

use std::{
    thread,
    time::{Duration, Instant},
};

const SHORTEST_TURN: Duration = Duration::from_micros(50);

/// One piece of bulk work.
#[derive(Default)]
pub struct Bulk {
    turn_ends: Option<Instant>,
}

impl Bulk {
    /// What a task does with so many bytes takes about one turn.
    pub const TURN_BYTES: usize = 64 << 10;

    /// Call it often. At the end of each turn, the threads that wait for this core run first.
    pub fn give_way(&mut self) {
        let now = Instant::now();
        if now >= *self.turn_ends.get_or_insert(now + SHORTEST_TURN) {
            thread::yield_now();
            let waited = now.elapsed();
            // So it keeps a fifth of the time, even beside threads that never give way.
            self.turn_ends = Some(now + waited + SHORTEST_TURN.max(waited / 4));
        }
    }

    /// The same for a task, which also lets the runtime's other tasks run.
    pub async fn give_way_to_tasks(&mut self) {
        self.give_way();
        tokio::task::yield_now().await;
    }
}
