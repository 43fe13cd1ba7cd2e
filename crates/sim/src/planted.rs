//! Proves that the storm's checks can fail: for each planted bug, it finds a seed that fails with the bug and passes
//! without it.

use std::thread;

use shardwright_host::Bug;
use shardwright_sim::storm::{Fault, run};
use shardwright_testkit::history::VIOLATION;

const MAX_SEEDS: u64 = 300;

/// The one kind of fault to search with, the seed to start at, and the guarantees that the bug may break.
///
/// The first seed caught the bug when it was chosen. A change to the code can make the search longer, and the output
/// then shows a better seed to start at.
fn search_for(bug: Bug) -> (Fault, u64, &'static [&'static str]) {
    match bug {
        Bug::AckBeforeFsync => (Fault::Outage, 6, &["linearizable", "ONCE", "one content"]),
        Bug::LeaveRetriesBehind => (Fault::ClockStep, 1, &["ONCE"]),
        Bug::MissLateChanges => (Fault::ClockStep, 1, &["linearizable", "ONCE"]),
        Bug::IgnoreEpoch => (Fault::Ambush, 62, &["linearizable", "ONCE"]),
        Bug::RenewOnDeposedLeader => (Fault::Split, 2, &["one owner"]),
        Bug::TrustOwnClock => (Fault::ClockJump, 0, &["right time"]),
        Bug::KeepOldFormat => (Fault::ClockStep, 3, &["feature level"]),
        Bug::ReplyBeforeCommit => (Fault::Split, 0, &["linearizable", "ONCE"]),
        Bug::WriteAfterFreeze => (Fault::Ambush, 20, &["linearizable", "ONCE"]),
        Bug::ReadyBeforeFollowing => (Fault::WorkerCrash, 0, &["warm start"]),
        Bug::ReadWithoutQuorum
        | Bug::IgnoreScriptConflict
        | Bug::IgnoreBase
        | Bug::StartFromOldRows
        | Bug::RaiseUnequalReplicas
        | Bug::TrustStoppedGroup
        | Bug::IgnoreDrain
        | Bug::ServeParentAfterGrowth
        | Bug::IgnoreReceipt
        | Bug::IngestLate
        | Bug::ForgetFailedIngest
        | Bug::MissStuckShard => {
            unreachable!("a scripted case shows it")
        }
    }
}

fn is_caught(bug: Bug) -> bool {
    let (fault, first_seed, guarantees) = search_for(bug);
    let breaks_one =
        |failure: String| guarantees.iter().any(|it| failure.contains(&format!("{VIOLATION} {it}")));
    let catches = |seed: &u64| run(*seed, Some(bug), Some(fault)).failure.is_some_and(breaks_one);
    let Some(seed) = (first_seed..first_seed + MAX_SEEDS).find(catches) else {
        println!("no seed catches {bug:?}");
        return false;
    };
    let without_bug = run(seed, None, Some(fault)).failure;
    match &without_bug {
        Some(failure) => println!("seed {seed} fails without {bug:?} too: {failure}"),
        None => println!("seed {seed} catches {bug:?}"),
    }
    without_bug.is_none()
}

pub fn all_are_caught() -> bool {
    if !cfg!(debug_assertions) {
        println!(
            "a release build has no bugs to plant; use `cargo run -p shardwright-sim -- --catch-planted`"
        );
        return false;
    }
    let searches = Bug::ALL.map(|bug| thread::spawn(move || is_caught(bug)));
    let caught = searches.into_iter().map(|search| search.join().unwrap_or(false)).filter(|&it| it).count();
    println!("planted: {caught} passed, {} failed", Bug::ALL.len() - caught);
    caught == Bug::ALL.len()
}
