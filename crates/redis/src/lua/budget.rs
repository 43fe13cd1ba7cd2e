//! The limits on one run of a script.
//!
//! Lua's hook charges for instructions, and each function written here charges for its own work. Once the budget is
//! spent it stays spent, and every charge fails, so a script cannot catch the error and go on.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use mlua::{Error, Lua, Result};

/// The most memory that a script's values may take, and the most that it may encode or return at once.
pub(super) const MEMORY_BYTES: usize = 128 << 20;
/// Lua collects when its memory has grown to this percentage of what was in use after the last collection.
pub(super) const COLLECT_AT_PERCENT: i32 = 150;
/// The allocator's own limit. It counts garbage too, and Lua 5.1 does not collect when an allocation fails.
pub(super) const HEAP_BYTES: usize = 2 * MEMORY_BYTES;
const SMALL_BYTES: usize = 16 << 10;

/// Stops the scripts that were given it, once it is set.
pub type KillSwitch = Arc<AtomicBool>;

#[derive(Clone)]
pub struct Limits {
    /// A step is about one Lua instruction.
    pub steps: u64,
    pub deadline: Option<Instant>,
    pub killed: Option<KillSwitch>,
}

/// Why a script was not run to its end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    Time,
    Memory,
    Killed,
    /// One of its commands could not be run.
    Interrupted,
}

/// Each interpreter has one, as its application data.
pub(super) struct Budget {
    limits: Limits,
    pub stopped: Option<Stop>,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, stopped: None }
    }
}

pub(super) fn charge(lua: &Lua, steps: u64) -> Result<()> {
    let Some(mut budget) = lua.app_data_mut::<Budget>() else { return Ok(()) };
    budget.limits.steps = budget.limits.steps.saturating_sub(steps);
    let Limits { steps, deadline, killed } = &budget.limits;
    if killed.as_ref().is_some_and(|killed| killed.load(Relaxed)) {
        budget.stopped.get_or_insert(Stop::Killed);
    } else if *steps == 0 || deadline.is_some_and(|deadline| Instant::now() > deadline) {
        budget.stopped.get_or_insert(Stop::Time);
    }
    if budget.stopped.is_some() { Err(stopped()) } else { Ok(()) }
}

/// Stops the script if the values that it can still reach are past the limit.
pub(super) fn check_memory(lua: &Lua) -> Result<()> {
    if lua.used_memory() > MEMORY_BYTES {
        lua.gc_collect()?;
    }
    if lua.used_memory() > MEMORY_BYTES { Err(stop(lua, Stop::Memory)) } else { Ok(()) }
}

/// Makes values of about so many `bytes`. Under a limit on memory, mlua guards each with a protected call that costs more
/// than a small one does. So those are made with none, and the next check finds them.
pub(super) fn allocate<T>(lua: &Lua, bytes: usize, make: impl FnOnce() -> Result<T>) -> Result<T> {
    if bytes > SMALL_BYTES {
        return make();
    }
    lua.set_memory_limit(0)?;
    let made = make();
    lua.set_memory_limit(HEAP_BYTES).and(made)
}

/// Ends the script. The caller raises the error that this gives.
pub(super) fn stop(lua: &Lua, reason: Stop) -> Error {
    if let Some(mut budget) = lua.app_data_mut::<Budget>() {
        budget.stopped.get_or_insert(reason);
    }
    stopped()
}

/// For a buffer outside Lua's own memory, which a small table can make very large by naming one value many times.
pub(super) fn check_size(lua: &Lua, bytes: usize) -> Result<()> {
    if bytes > MEMORY_BYTES { Err(stop(lua, Stop::Memory)) } else { charge(lua, 4) }
}

fn stopped() -> Error {
    Error::runtime("the script was stopped")
}
