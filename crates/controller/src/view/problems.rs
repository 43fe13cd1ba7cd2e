//! What an operator should put right: how bad it is, how long it has lasted, and what to run.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardwright_placement::Name;
use shardwright_proto::v1;
use shardwright_replica::{Level, MAX_SKEW_MS};
use tokio::time::Instant;

use crate::state::Map;

/// A repair is noted for this long, because the disk that needed it may be failing.
const REPAIR_NOTICE_MS: u64 = 24 * 3_600_000;

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    NoLeader,
    RolledBack,
    NoQuorum,
    Unlawful,
    Silent,
    Unserved,
    Failing,
    Stuck,
    Unheard,
    TooFewCopies,
    /// From here on the map itself is healthy, though not all is well.
    DiskNearlyFull,
    NodeDown,
    WrongClock,
    Archive,
    /// From here on it is only a notice.
    Probation,
    Repaired,
    RuleGaveWay,
    SlowPrepare,
    UnfinishedUpgrade,
}

/// Two problems with the same subject, at different times, are one problem.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    cause: Cause,
    map: Option<Name>,
    /// A store group's name, and the id of a node.
    node: Option<(String, u64)>,
}

pub(crate) struct Problem {
    subject: Subject,
    pub text: String,
    age_ms: u64,
    advice: String,
    command: String,
}

impl Problem {
    fn new(map: Option<&Map>, cause: Cause, text: String) -> Self {
        let subject = Subject { cause, map: map.map(|map| map.name.clone()), node: None };
        Self { subject, text, age_ms: 0, advice: String::new(), command: String::new() }
    }

    pub fn of_map(map: &Map, cause: Cause, text: String) -> Self {
        Self::new(Some(map), cause, text)
    }

    pub fn cause(&self) -> Cause {
        self.subject.cause
    }

    /// For a cause that several groups may have at once.
    pub fn about(mut self, group: &str) -> Self {
        self.subject.node = Some((group.to_owned(), 0));
        self
    }

    /// For a problem whose age the state tells.
    pub fn aged(self, age_ms: u64) -> Self {
        Self { age_ms, ..self }
    }

    /// `words` are those of a command, without its `--map`.
    pub fn advise(self, advice: &str, words: &str) -> Self {
        let flag = self.subject.map.as_ref().map(|map| format!(" --map {map}")).unwrap_or_default();
        Self { advice: advice.to_owned(), command: format!("shardwright {words}{flag}"), ..self }
    }
}

/// A node of the controller, or of a store group.
pub(super) struct Node<'a> {
    pub group: Option<(&'a Map, &'a str)>,
    pub id: u64,
    pub address: &'a str,
}

impl Node<'_> {
    fn is(&self, cause: Cause, state: &str, advice: &str) -> Problem {
        let Self { id, address, .. } = self;
        let (map, group) = self.group.unzip();
        let cluster = group.map_or("the controller".to_owned(), |group| format!("store group {group}"));
        let flag = group.map(|group| format!(" --group {group}")).unwrap_or_default();
        let mut problem = Problem::new(map, cause, format!("Node {id} of {cluster}, at {address}, {state}."));
        problem.subject.node = Some((group.unwrap_or_default().to_owned(), *id));
        problem.advise(&format!("{advice}. Then make sure with"), &format!("member list{flag}"))
    }

    pub fn repair(&self, repaired_at_ms: Option<u64>, now: u64) -> Option<Problem> {
        let age_ms = Some(now.saturating_sub(repaired_at_ms?)).filter(|&age| age < REPAIR_NOTICE_MS)?;
        let state = "found its data damaged, and has repaired itself from another node";
        Some(self.is(Cause::Repaired, state, "Have its disk and memory checked").aged(age_ms))
    }

    pub fn problem(&self, is_up: bool, is_nearly_full: bool) -> Option<Problem> {
        if !is_up {
            return Some(self.is(Cause::NodeDown, "is down", "Start it again, or replace it"));
        }
        let full = "has a nearly full disk, so its cluster takes nothing that adds data";
        is_nearly_full.then(|| self.is(Cause::DiskNearlyFull, full, "Make room, or delete data"))
    }
}

pub(super) fn of_archive(group: Option<(&Map, &str)>, archive: Option<&v1::Archive>) -> Option<Problem> {
    let problem = &archive.filter(|it| !it.problem.is_empty())?.problem;
    let (map, group) = group.unzip();
    let cluster = group.map_or("the controller".to_owned(), |group| format!("store group {group}"));
    let text = format!("The archive of {cluster} is failing: {problem}.");
    let advice =
        "Serving goes on, but the newest writes cannot be restored. Put that right, and make sure with";
    Some(Problem::new(map, Cause::Archive, text).about(group.unwrap_or_default()).advise(advice, "check"))
}

pub(super) fn unfinished_upgrade(map: Option<&Map>, cluster: &str, level: u32) -> Option<Problem> {
    let latest = Level::LATEST.number();
    let text = format!("An upgrade is in progress: {cluster} is at feature level {level} of {latest}.");
    let problem = Problem {
        advice: "See which nodes still run the old release with".to_owned(),
        command: "shardwright upgrade status".to_owned(),
        ..Problem::new(map, Cause::UnfinishedUpgrade, text)
    };
    (level < latest).then_some(problem)
}

/// `leads` says whether this node is the leader. Otherwise it has found none, and knows nothing of the others.
pub(crate) fn of_controller(cluster: &v1::Cluster, leads: bool, now: u64) -> Vec<Problem> {
    if !leads {
        let text = "The controller has no leader, so no map can change and no lease is renewed.".to_owned();
        let advice = "Start a majority of its nodes, and let them reach each other. Then make sure with";
        return vec![Problem::new(None, Cause::NoLeader, text).advise(advice, "member list")];
    }
    let mut problems = Vec::new();
    for member in &cluster.members {
        let node = Node { group: None, id: member.id, address: &member.address };
        problems.extend(node.problem(member.reachable(), member.disk_nearly_full));
        problems.extend(node.repair(member.repaired_at_ms, now));
        let skew_ms = member.clock_skew_ms().unsigned_abs();
        if skew_ms > MAX_SKEW_MS {
            let state = format!("has a clock that is {} s out", skew_ms / 1000);
            problems.push(node.is(Cause::WrongClock, &state, "Put its clock right"));
        }
    }
    if cluster.time_ahead_ms > MAX_SKEW_MS {
        let text =
            format!("The controller's time stands still, {} s in the future.", cluster.time_ahead_ms / 1000);
        let advice = "Put the clocks right, wait a minute, and run";
        problems.push(Problem::new(None, Cause::WrongClock, text).advise(advice, "reset-clock"));
    }
    problems.extend(of_archive(None, cluster.archive.as_ref()));
    problems.extend(unfinished_upgrade(None, "the controller", cluster.level));
    problems
}

/// When this node first saw each problem that it still sees.
#[derive(Default)]
pub(crate) struct Onsets(Mutex<BTreeMap<Subject, Instant>>);

impl Onsets {
    /// Takes in all the problems that there are now. Any other has ended.
    pub fn record(&self, problems: &[Problem]) {
        let mut onsets = self.0.lock();
        let onset = |subject| onsets.get(subject).copied().unwrap_or_else(Instant::now);
        *onsets = problems.iter().map(|it| (it.subject.clone(), onset(&it.subject))).collect();
    }

    /// Gives each problem its age, and puts the worst first.
    pub fn date(&self, mut problems: Vec<Problem>) -> Vec<v1::Problem> {
        problems.sort_by(|a, b| a.subject.cmp(&b.subject));
        let mut onsets = self.0.lock();
        let date = |Problem { subject, text, age_ms, advice, command }| v1::Problem {
            map: subject.map.as_deref().unwrap_or_default().to_owned(),
            unhealthy: subject.cause < Cause::Probation,
            age_ms: age_ms
                .max(onsets.entry(subject).or_insert_with(Instant::now).elapsed().as_millis() as u64),
            text,
            advice,
            command,
        };
        problems.into_iter().map(date).collect()
    }
}
