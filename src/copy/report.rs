//! A copy's progress, and its result.

use std::{cell::RefCell, time::Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::render::{self, text::count};

/// All are named on standard error, and this many in the JSON.
const LISTED_PROBLEMS: usize = 1000;
const SHOWN_KEY_BYTES: usize = 200;

pub struct Report {
    totals: RefCell<Totals>,
    bars: MultiProgress,
    started: Instant,
}

#[derive(Default, Serialize)]
struct Totals {
    copied: usize,
    bytes: u64,
    compared: usize,
    problem_count: usize,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Problem {
    database: i64,
    key: Option<String>,
    reason: String,
}

impl Default for Report {
    fn default() -> Self {
        Self { totals: RefCell::default(), bars: MultiProgress::new(), started: Instant::now() }
    }
}

impl Report {
    pub fn bar(&self, doing: &'static str, keys: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg} {bar:30} {human_pos}/{human_len} keys, {eta} left")
            .expect("the template is valid");
        self.bars.add(ProgressBar::new(keys).with_style(style).with_message(doing))
    }

    pub fn copied(&self, bytes: u64) {
        let mut totals = self.totals.borrow_mut();
        totals.copied += 1;
        totals.bytes += bytes;
    }

    pub fn compared(&self) {
        self.totals.borrow_mut().compared += 1;
    }

    pub fn problem(&self, database: i64, key: Option<&[u8]>, reason: String) {
        let key = key.map(|key| key[..key.len().min(SHOWN_KEY_BYTES)].escape_ascii().to_string());
        let named = key.as_ref().map(|key| format!("key \"{key}\" of ")).unwrap_or_default();
        self.bars.suspend(|| render::warn(&format!("{named}database {database}: {reason}")));
        let mut totals = self.totals.borrow_mut();
        totals.problem_count += 1;
        if totals.problems.len() < LISTED_PROBLEMS {
            totals.problems.push(Problem { database, key, reason });
        }
    }

    /// Prints the result, and fails if there was any problem.
    pub fn finish(&self, json: bool, has_copied: bool, has_compared: bool) -> Result<()> {
        let totals = self.totals.borrow();
        render::show(json, &*totals, |totals| {
            let copied = format!("Copied {} ({}).", count(totals.copied, "key"), ByteSize(totals.bytes));
            let compared = format!(
                "Compared {}{}.",
                count(totals.compared, "key"),
                if totals.problem_count == 0 { ": they are equal" } else { "" }
            );
            let took = format!("It took {:.1?}.", self.started.elapsed());
            [has_copied.then_some(copied), has_compared.then_some(compared), Some(took)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" ")
        });
        ensure!(
            totals.problem_count == 0,
            "the target differs from the source: see the {} above",
            count(totals.problem_count, "note")
        );
        Ok(())
    }
}
