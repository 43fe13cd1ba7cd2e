//! A panic in any task fails the scenario. tokio would only pass it to whoever awaits that task.

use std::{
    cell::{Cell, RefCell},
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

thread_local! {
    static FIRST: RefCell<Option<String>> = const { RefCell::new(None) };
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Starts recording this thread's first panic, and forgets any earlier one.
pub(crate) fn listen() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            FIRST.with_borrow_mut(|first| _ = first.get_or_insert_with(|| info.to_string()));
            if !IS_QUIET.get() {
                usual(info);
            }
        }));
    });
    FIRST.set(None);
}

pub(crate) fn check() {
    assert!(FIRST.with_borrow(Option::is_none), "a task has panicked");
}

/// Runs `work`. If it panics, returns the message of the thread's first panic instead of printing it.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    IS_QUIET.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_QUIET.set(false);
    result.map_err(|_| FIRST.take().unwrap_or_default())
}
