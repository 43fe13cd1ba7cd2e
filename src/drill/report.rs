//! What a drill found, for people and as JSON.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::{
    faults::{Fault, NO_GUARD},
    judge::{COPIES, Time, Violation, copy_name},
    nemesis::{Ending, Nemesis},
};
use crate::render::text::{count, plain};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Violation,
    NotRecovered,
    Incomplete,
}

#[derive(Serialize)]
pub struct Report {
    ok: bool,
    pub verdict: Verdict,
    summary: String,
    seed: u64,
    /// How many probes got a 2xx.
    served: u64,
    /// How often each was seen to take effect.
    faults: BTreeMap<Fault, u32>,
    /// How many more were inflicted, and not seen to.
    ineffective: usize,
    untested: Vec<Fault>,
    violation: Option<Finding>,
    timeline: Vec<Moment>,
    /// After a failure to serve: each copy's last answer and last words.
    copies: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize)]
struct Finding {
    shard: usize,
    copy: String,
    owner: String,
    fault: Option<Fault>,
    likely_mistake: &'static str,
}

#[derive(Serialize)]
struct Moment {
    at_ms: u64,
    text: String,
}

fn moment(time: Time, text: String) -> Moment {
    Moment { at_ms: time.as_millis() as u64, text }
}

impl Report {
    pub fn new(nemesis: &Nemesis<'_>, ending: Ending, seed: u64) -> Self {
        let untested: Vec<_> = Fault::ALL
            .into_iter()
            .filter(|it| nemesis.effects.get(it).is_none_or(|&times| times == 0))
            .collect();
        let (served, times) =
            (nemesis.prober.judge.borrow().claims, nemesis.effects.values().sum::<u32>() as usize);
        let mut report = Self {
            ok: false,
            verdict: Verdict::Incomplete,
            summary: String::new(),
            seed,
            served,
            faults: nemesis.effects.clone(),
            ineffective: nemesis.episodes.len() - times,
            untested,
            violation: None,
            timeline: Vec::new(),
            copies: BTreeMap::new(),
        };
        match ending {
            Ending::Finished if report.untested.is_empty() => {
                (report.ok, report.verdict) = (true, Verdict::Passed);
                report.summary = format!(
                    "Passed: in {} and {served} served requests, no shard had two owners.",
                    count(times, "fault")
                );
            }
            Ending::Finished => {
                let untested: Vec<_> = report.untested.iter().map(|it| it.describe("a copy")).collect();
                let advice = if nemesis.episodes.len() < Fault::ALL.len() {
                    "Give it a longer --for."
                } else {
                    "No other copy took its shards."
                };
                report.summary = format!(
                    "Incomplete: it found nothing wrong, but could not test what happens when {}. {advice}",
                    untested.join("; or ")
                );
            }
            Ending::Violation(violation) => report.blame(nemesis, violation),
            Ending::TooSlow(latency) => {
                report.summary = format!(
                    "Incomplete: the service takes {latency:.0?} to answer, which is too long to tell who answered. Give it a longer \
                     --lease, or a quicker --probe."
                )
            }
            Ending::NeverServed(state) => {
                report.summary = format!(
                    "Incomplete: it could not test anything, because the service never served every shard. {state} Each copy must attach to \
                     $SHARDWRIGHT_MAP as $SHARDWRIGHT_GROUP, and answer --probe at $SHARDWRIGHT_SERVER."
                );
                report.quote_copies(nemesis);
            }
            Ending::NotRecovered(state) => {
                (report.verdict, report.summary) =
                    (Verdict::NotRecovered, format!("Failed: the service did not recover. {state}"));
                let last = nemesis
                    .episodes
                    .last()
                    .map(|&(fault, copy, began)| moment(began, fault.describe(&copy_name(copy))));
                report.timeline.extend(
                    last.into_iter().chain([moment(nemesis.prober.now(), "the drill gives up".to_owned())]),
                );
                report.quote_copies(nemesis);
            }
        }
        report
    }

    fn quote_copies(&mut self, nemesis: &Nemesis<'_>) {
        for copy in 0..COPIES {
            let refusal = format!("(its last probe that failed: {})", nemesis.prober.refusals.borrow()[copy]);
            let lines = nemesis.testbed.copies[copy].program.last_lines().into_iter().chain([refusal]);
            self.copies.insert(copy_name(copy), lines.collect());
        }
    }

    fn blame(&mut self, nemesis: &Nemesis<'_>, Violation { claim, owner, former }: Violation) {
        let (shard, copy, holder) = (claim.shard, copy_name(claim.copy), copy_name(owner.holder));
        let episode = nemesis.episodes.iter().rfind(|&&(.., began)| began <= claim.sent);
        let likely_mistake = episode.zip(former).map_or(NO_GUARD, |((fault, ..), _)| fault.likely_mistake());
        self.timeline.extend(
            former.map(|it| moment(it.from, format!("{copy} has shard {shard}, at epoch {}", it.epoch))),
        );
        self.timeline
            .extend(episode.map(|&(fault, victim, began)| moment(began, fault.describe(&copy_name(victim)))));
        self.timeline.extend([
            moment(owner.from, format!("{holder} has shard {shard}, at epoch {}", owner.epoch)),
            moment(
                claim.sent,
                format!("{copy} is asked for {}, which is in shard {shard}", nemesis.prober.key(shard)),
            ),
            moment(claim.answered, format!("{copy} answers 2xx, while {holder} is halted")),
        ]);
        self.timeline.sort_by_key(|it| it.at_ms);
        (self.verdict, self.summary) =
            (Verdict::Violation, format!("Failed: {copy} served shard {shard} while {holder} owned it."));
        self.violation =
            Some(Finding { shard, copy, owner: holder, fault: episode.map(|it| it.0), likely_mistake });
    }

    pub fn for_people(&self) -> String {
        let mut lines = vec![self.summary.clone()];
        lines.extend(
            self.timeline.iter().map(|it| format!("  {:7.3} s  {}", it.at_ms as f64 / 1000.0, it.text)),
        );
        lines.extend(self.violation.iter().map(|it| format!("The likely mistake: {}.", it.likely_mistake)));
        lines.extend(
            self.copies
                .iter()
                .flat_map(|(copy, said)| said.iter().map(move |line| format!("  {copy}: {line}"))),
        );
        lines.push(format!("For the same faults again, add --seed {}.", self.seed));
        lines.iter().map(|line| plain(line)).join("\n")
    }
}
