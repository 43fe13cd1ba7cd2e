//! The figures of INFO that no counter holds: errors by their codes, and the recent rate of commands.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A script can make up any code, so further ones are counted only in the total.
const MAX_CODES: usize = 128;
const MAX_CODE_BYTES: usize = 32;
const SAMPLES: usize = 8;

#[derive(Default)]
pub(super) struct Statistics {
    pub errors: Mutex<BTreeMap<String, u64>>,
    /// How many commands there had been at each of the last few moments.
    samples: Mutex<VecDeque<(Instant, u64)>>,
}

impl Statistics {
    pub fn count_error(&self, error: &str) {
        let is_code =
            |code: &&str| code.len() <= MAX_CODE_BYTES && code.bytes().all(|it| it.is_ascii_alphanumeric());
        let (code, mut errors) =
            (error.split(' ').next().filter(is_code).unwrap_or("ERR"), self.errors.lock());
        if errors.len() < MAX_CODES || errors.contains_key(code) {
            *errors.entry(code.to_owned()).or_default() += 1;
        }
    }

    pub fn sample(&self, commands: u64) {
        let mut samples = self.samples.lock();
        samples.push_front((Instant::now(), commands));
        samples.truncate(SAMPLES);
    }

    pub fn commands_per_second(&self) -> u64 {
        let samples = self.samples.lock();
        let rate = |(new, old): (&(Instant, u64), &(Instant, u64))| {
            (new.1 - old.1) as f64 / (new.0 - old.0).as_secs_f64()
        };
        samples.front().zip(samples.back()).map_or(0.0, rate) as u64
    }
}
