//! That the storm replays, and that its checks bite. `cargo xtask sim` runs it in bulk.

use shardwright_sim::storm::run;

#[cfg(tokio_unstable)]
#[test]
fn a_seed_passes_and_replays_exactly() {
    let [first, again, other] = [1, 1, 2].map(|seed| run(seed, None));
    assert_eq!((&first.failure, &other.failure), (&None, &None));
    assert_eq!((first.digest, first.trace), (again.digest, again.trace));
    assert_ne!(first.digest, other.digest);
}

/// Each search starts at a seed that catches the bug, which only saves time. After a change to the code it may take
/// more seeds, and `--plant` finds a new one to start from.
#[cfg(debug_assertions)]
mod planted {
    use shardwright_host::Bug;
    use shardwright_testkit::history::VIOLATION;

    fn caught(bug: Bug, first_seed: u64, guarantees: &[&str]) {
        let names_one =
            |failure: &str| guarantees.iter().any(|it| failure.contains(&format!("{VIOLATION} {it}")));
        let catches = |seed: &u64| super::run(*seed, Some(bug)).failure.is_some_and(|it| names_one(&it));
        let seed = (first_seed..first_seed + 300).find(catches).expect("no seed caught it");
        assert_eq!(super::run(seed, None).failure, None, "seed {seed} fails without the bug too");
    }

    #[test]
    fn reading_without_the_barrier() {
        caught(Bug::ReadWithoutBarrier, 0, &["linearizable"]);
    }

    #[test]
    fn acknowledging_before_fsync() {
        caught(Bug::AckBeforeFsync, 0, &["linearizable", "ONCE", "one content"]);
    }

    #[test]
    fn leaving_retry_records_behind() {
        caught(Bug::LeaveRetriesBehind, 0, &["ONCE"]);
    }

    #[test]
    fn deleting_before_the_install() {
        caught(Bug::DeleteBeforeInstall, 0, &["linearizable", "ONCE"]);
    }

    #[test]
    fn ignoring_an_epoch() {
        caught(Bug::IgnoreEpoch, 0, &["linearizable", "ONCE"]);
    }

    #[test]
    fn renewing_on_a_deposed_leader() {
        caught(Bug::RenewOnDeposedLeader, 0, &["one owner"]);
    }
}
