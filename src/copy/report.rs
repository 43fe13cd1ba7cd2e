//! A copy's progress, and its result.

use std::{
    cell::RefCell,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use itertools::Itertools;
use serde::Serialize;
use tokio::time::sleep;

use crate::render::{self, text::count};

/// All are named on standard error, and this many in the JSON.
const LISTED_PROBLEMS: usize = 1000;
const SHOWN_KEY_BYTES: usize = 200;
/// Where there is no terminal for a bar, a line is printed this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Compared,
    CopiedAndCompared,
    Loaded,
    Followed,
}

pub struct Report {
    totals: RefCell<Totals>,
    bars: MultiProgress,
    latest_bar: RefCell<Option<ProgressBar>>,
    /// While it follows: the bytes of changes that the target lacks, or why that is not known.
    lag: RefCell<Option<Result<u64, String>>>,
    started: Instant,
}

#[derive(Default, Serialize)]
struct Totals {
    copied: usize,
    bytes: u64,
    compared: usize,
    /// Keys that only the target had: those that were deleted, and those that it still has.
    deleted: u64,
    extra: u64,
    problem_count: usize,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Problem {
    database: i64,
    key: Option<String>,
    reason: String,
}

pub fn shown(key: &[u8]) -> String {
    key[..key.len().min(SHOWN_KEY_BYTES)].escape_ascii().to_string()
}

impl Default for Report {
    fn default() -> Self {
        Self {
            totals: RefCell::default(),
            bars: MultiProgress::new(),
            latest_bar: RefCell::default(),
            lag: RefCell::default(),
            started: Instant::now(),
        }
    }
}

impl Report {
    pub fn bar(&self, doing: &'static str, keys: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg} {bar:30} {human_pos}/{human_len} keys, {eta} left")
            .expect("the template is valid");
        let bar = self.bars.add(ProgressBar::new(keys).with_style(style).with_message(doing));
        self.lag.take();
        self.latest_bar.borrow_mut().insert(bar).clone()
    }

    pub fn end_bar(&self) {
        self.latest_bar.take().inspect(|bar| bar.finish_and_clear());
    }

    pub fn set_lag(&self, lag: Result<u64, String>) {
        self.lag.replace(Some(lag));
    }

    pub fn warn(&self, text: &str) {
        self.bars.suspend(|| render::warn(text));
    }

    pub async fn print_progress(&self) -> Infallible {
        loop {
            sleep(PROGRESS_INTERVAL).await;
            match &*self.lag.borrow() {
                Some(Ok(bytes)) => render::progress(&format!("following: the lag is {}", ByteSize(*bytes))),
                Some(Err(why)) => render::progress(&format!("following: the lag is not known: {why}")),
                None => {}
            }
            if let Some(bar) = self.latest_bar.borrow().as_ref().filter(|_| self.bars.is_hidden()) {
                let (keys, bytes) = (bar.length().unwrap_or(0), ByteSize(self.totals.borrow().bytes));
                render::progress(&format!(
                    "{}: {} of {keys} keys; {bytes} copied",
                    bar.message(),
                    bar.position()
                ));
            }
        }
    }

    pub fn extra(&self, keys: u64) {
        self.totals.borrow_mut().extra += keys;
    }

    pub fn deleted(&self, keys: u64) {
        self.totals.borrow_mut().deleted += keys;
    }

    pub fn has_problems(&self) -> bool {
        self.totals.borrow().problem_count > 0
    }

    /// Whether a key is among the listed problems already.
    pub fn has_problem(&self, database: i64, key: &[u8]) -> bool {
        let problems = &self.totals.borrow().problems;
        !problems.is_empty() && key.len() <= SHOWN_KEY_BYTES && {
            let key = Some(shown(key));
            problems.iter().any(|it| it.database == database && it.key == key)
        }
    }

    pub fn copied(&self, keys: usize, bytes: u64) {
        let mut totals = self.totals.borrow_mut();
        totals.copied += keys;
        totals.bytes += bytes;
    }

    pub fn compared(&self, keys: usize) {
        self.totals.borrow_mut().compared += keys;
    }

    pub fn problem(&self, database: i64, key: Option<&[u8]>, reason: String) {
        let key = key.map(shown);
        let named = key.as_ref().map(|key| format!("key \"{key}\" of ")).unwrap_or_default();
        self.warn(&format!("{named}database {database}: {reason}"));
        let mut totals = self.totals.borrow_mut();
        totals.problem_count += 1;
        if totals.problems.len() < LISTED_PROBLEMS {
            totals.problems.push(Problem { database, key, reason });
        }
    }

    /// Prints the result, and fails if there was any problem.
    pub fn finish(&self, json: bool, work: Work) -> Result<()> {
        let totals = self.totals.borrow();
        render::show(json, &*totals, |totals| {
            let copied = format!("Copied {} ({}).", count(totals.copied, "key"), ByteSize(totals.bytes));
            let deleted =
                format!("Deleted {} that only the target had.", count(totals.deleted as usize, "key"));
            let verdict = match (totals.problem_count, totals.extra as usize) {
                (0, 0) => ": they are equal".to_owned(),
                (0, extra) => format!(
                    ": the target has them all. It also has {} that the source lacks, which --mirror would delete",
                    count(extra, "key")
                ),
                _ => String::new(),
            };
            let compared = format!("Compared {}{verdict}.", count(totals.compared, "key"));
            let took = format!("It took {:.1?}.", self.started.elapsed());
            [
                (work != Work::Compared).then_some(copied),
                (work == Work::Followed).then(|| "The target has every change up to the signal.".to_owned()),
                (totals.deleted > 0).then_some(deleted),
                matches!(work, Work::Compared | Work::CopiedAndCompared).then_some(compared),
                Some(took),
            ]
            .into_iter()
            .flatten()
            .join(" ")
        });
        ensure!(
            totals.problem_count == 0,
            "the target differs from the source: see the {} above. If anything still writes to either, stop it, and \
             run this again with --mirror or --overwrite",
            count(totals.problem_count, "note")
        );
        Ok(())
    }
}
