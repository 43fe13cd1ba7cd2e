//! Disk work that needs a thread of its own.

use std::{io, thread};

/// Waits for `work` on a new thread. A panic there becomes an error.
pub(super) fn on_new_thread<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name(name.into()).spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other(format!("the {name} panicked")))
    })
}
