//! Checks a history of APPEND and GET on one key, with porcupine.

use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

const CHECK_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone)]
pub enum Call {
    /// With the length that it replied, or `None` if its outcome is unknown.
    Append(Vec<u8>, Option<usize>),
    Get(Vec<u8>),
}

/// A call, with when it began and ended on a counter that all clients share.
#[derive(Debug, Clone)]
pub struct Timed {
    pub call: Call,
    pub began: i64,
    pub ended: i64,
}

#[derive(Clone)]
struct Text;

impl Model for Text {
    type State = Vec<u8>;
    type Op = Call;
    type Metadata = ();

    fn init() -> Vec<u8> {
        Vec::new()
    }

    fn step(text: &Vec<u8>, call: &Call) -> (bool, Vec<u8>) {
        match call {
            Call::Get(seen) => (seen == text, text.clone()),
            Call::Append(token, length) => {
                (length.is_none_or(|it| it == text.len() + token.len()), [&text[..], token].concat())
            }
        }
    }
}

/// Tokens must be unique, and the history must end with a GET. A check that runs out of time is a failure.
pub fn is_linearizable(history: &[Timed]) -> bool {
    let is_seen = |token: &[u8]| {
        history.iter().any(
            |it| matches!(&it.call, Call::Get(seen) if seen.windows(token.len()).any(|part| part == token)),
        )
    };
    // An unknown append may take effect at any later time. One that nobody saw can be placed last, so it is left out.
    let operations = history.iter().filter_map(|Timed { call, began, ended }| {
        let return_time = match call {
            Call::Append(token, None) => is_seen(token).then_some(i64::MAX)?,
            _ => *ended,
        };
        Some(Operation::<Text> {
            client_id: None,
            call_time: *began,
            return_time,
            op: call.clone(),
            metadata: None,
        })
    });
    check_operations_timeout(&operations.collect::<Vec<_>>(), CHECK_TIMEOUT) == CheckResult::Ok
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_reads_and_repeated_writes_are_caught() {
        let check = |outcome, seen: &str| {
            let calls = [Call::Append(b"x;".to_vec(), outcome), Call::Get(seen.into())];
            is_linearizable(
                &(0..)
                    .step_by(2)
                    .zip(calls)
                    .map(|(began, call)| Timed { call, began, ended: began + 1 })
                    .collect::<Vec<_>>(),
            )
        };
        assert!(check(Some(2), "x;") && check(None, "x;") && check(None, ""));
        assert!(!check(Some(2), "") && !check(None, "x;x;"));
    }
}
