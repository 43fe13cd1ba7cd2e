//! Calls on one object, each with when it began and ended, for porcupine to put in an order.

use std::{cell::Cell, time::Duration};

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

const CHECK_TIMEOUT: Duration = Duration::from_secs(120);
/// When a call ends whose outcome is unknown: it may take effect at any later time.
pub(super) const NEVER: i64 = i64::MAX;

/// A counter that all clients share, which orders the starts and ends of their calls.
#[derive(Default)]
pub(super) struct Clock(Cell<i64>);

impl Clock {
    pub fn tick(&self) -> i64 {
        self.0.replace(self.0.get() + 1)
    }
}

#[derive(Debug, Clone)]
pub(super) struct Timed<C> {
    pub call: C,
    pub began: i64,
    pub ended: i64,
}

/// A check that runs out of time is a failure.
pub(super) fn is_linearizable<M: Model<Metadata = ()>>(history: impl Iterator<Item = Timed<M::Op>>) -> bool {
    let operation = |Timed { call, began, ended }| Operation::<M> {
        client_id: None,
        call_time: began,
        return_time: ended,
        op: call,
        metadata: None,
    };
    let result = check_operations_timeout(&history.map(operation).collect::<Vec<_>>(), CHECK_TIMEOUT);
    assert!(result != CheckResult::Unknown, "the linearizability check did not finish in {CHECK_TIMEOUT:?}");
    result == CheckResult::Ok
}
