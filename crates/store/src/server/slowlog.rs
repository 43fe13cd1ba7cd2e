//! The commands of this node's clients that took longest to run.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_redis::{
    commands::{
        args::{at_least, unknown_subcommand, word, wrong_arity},
        table::{Action, Local, Spec},
    },
    resp::Reply,
};

use super::clients::Client;

const MAX_ARGUMENTS: usize = 32;
const MAX_ARGUMENT_BYTES: usize = 128;
const MAX_ENTRIES: i64 = 10_000;

pub(super) struct Slowlog {
    /// Negative to log nothing.
    pub threshold_micros: AtomicI64,
    pub max_len: AtomicI64,
    /// Ids rise with the time, so that the entries of several nodes make one sequence.
    has_timed_ids: bool,
    /// The next entry's id, and the entries, newest first.
    entries: Mutex<(u64, VecDeque<Reply>)>,
}

fn shortened(arg: &Bytes) -> Bytes {
    match arg.split_at_checked(MAX_ARGUMENT_BYTES) {
        Some((start, rest @ [_, ..])) => {
            [start, format!("... ({} more bytes)", rest.len()).as_bytes()].concat().into()
        }
        _ => arg.to_vec().into(),
    }
}

impl Slowlog {
    pub fn new(has_timed_ids: bool) -> Self {
        Self {
            threshold_micros: 10_000.into(),
            max_len: 128.into(),
            has_timed_ids,
            entries: Mutex::default(),
        }
    }

    pub fn note(&self, client: &Client, spec: &Spec, args: &[Bytes], took: Duration, now: impl Fn() -> u64) {
        if !(0..=took.as_micros() as i64).contains(&self.threshold_micros.load(Relaxed)) {
            return;
        }
        let has_password = matches!(spec.action, Action::Local(Local::Auth | Local::Hello));
        let mut shown: Vec<_> = args.iter().take(MAX_ARGUMENTS).map(shortened).collect();
        if has_password || args.is_empty() {
            shown = vec![spec.name.into()];
        } else if args.len() > MAX_ARGUMENTS {
            shown[MAX_ARGUMENTS - 1] =
                format!("... ({} more arguments)", args.len() - MAX_ARGUMENTS + 1).into();
        }
        let name = client.details.lock().name.clone();
        let (next_id, entries) = &mut *self.entries.lock();
        *next_id = (*next_id).max(if self.has_timed_ids { now() * 1000 } else { 0 });
        let figures = [*next_id, now() / 1000, took.as_micros() as u64].map(Reply::from);
        entries.push_front(Reply::array(figures.into_iter().chain([
            Reply::array(shown),
            client.endpoints.client.clone().into(),
            name.into(),
        ])));
        entries.truncate(self.max_len.load(Relaxed).clamp(0, MAX_ENTRIES) as usize);
        *next_id += 1;
    }

    /// The SLOWLOG command.
    pub fn command(&self, args: &[Bytes]) -> Result<Reply, String> {
        let (_, entries) = &mut *self.entries.lock();
        match (word(&args[0]).as_str(), &args[1..]) {
            ("len", []) => Ok(entries.len().into()),
            ("reset", []) => {
                entries.clear();
                Ok(Reply::OK)
            }
            ("get", count @ ([] | [_])) => {
                let count = match count {
                    [all] if all == "-1" => u64::MAX,
                    [count] => {
                        at_least(count, 0, "").or(Err("ERR count should be greater than or equal to -1"))?
                    }
                    _ => 10,
                };
                Ok(Reply::array(entries.iter().take(count as usize).cloned()))
            }
            (known @ ("len" | "reset" | "get"), _) => Err(wrong_arity(&format!("slowlog|{known}"))),
            _ => Err(unknown_subcommand("SLOWLOG", &args[0])),
        }
    }
}
