//! That the storm replays, and that its checks bite. `cargo xtask sim` runs it in bulk.

use shardwright_sim::storm::run;

#[cfg(tokio_unstable)]
#[test]
fn a_seed_passes_and_replays_exactly() {
    let [first, again, other] = [1, 1, 2].map(|seed| run(seed, None, None));
    assert_eq!((&first.failure, &other.failure), (&None, &None));
    assert_eq!((first.digest, first.trace), (again.digest, again.trace));
    assert_ne!(first.digest, other.digest);
}

#[test]
#[should_panic(expected = "a task has panicked")]
fn a_panic_in_a_task_that_nobody_awaits_fails_the_scenario() {
    shardwright_sim::simulate(0, async |_| {
        tokio::spawn(async { panic!("unheard") });
        crate::sleep_ms(10).await;
    });
}

/// To save time, each search keeps to one kind of fault, and starts at a seed that catches the bug. After a change to
/// the code it may take more seeds, and `--nocapture` shows a new one to start from.
#[cfg(debug_assertions)]
mod planted {
    use shardwright_host::Bug;
    use shardwright_sim::storm::Fault;
    use shardwright_testkit::history::VIOLATION;

    fn caught(bug: Bug, fault: Fault, first_seed: u64, guarantees: &[&str]) {
        let names_one =
            |failure: &str| guarantees.iter().any(|it| failure.contains(&format!("{VIOLATION} {it}")));
        let catches =
            |seed: &u64| super::run(*seed, Some(bug), Some(fault)).failure.is_some_and(|it| names_one(&it));
        let seed = (first_seed..first_seed + 300).find(catches).expect("no seed caught it");
        println!("seed {seed} catches {bug:?}");
        assert_eq!(
            super::run(seed, None, Some(fault)).failure,
            None,
            "seed {seed} fails without the bug too"
        );
    }

    #[test]
    fn reading_without_the_barrier() {
        caught(Bug::ReadWithoutBarrier, Fault::Pause, 42, &["linearizable"]);
    }

    #[test]
    fn acknowledging_before_fsync() {
        caught(Bug::AckBeforeFsync, Fault::Outage, 20, &["linearizable", "ONCE", "one content"]);
    }

    #[test]
    fn leaving_retry_records_behind() {
        caught(Bug::LeaveRetriesBehind, Fault::ClockStep, 1, &["ONCE"]);
    }

    #[test]
    fn deleting_before_the_install() {
        caught(Bug::DeleteBeforeInstall, Fault::Ambush, 2, &["linearizable", "ONCE"]);
    }

    #[test]
    fn ignoring_an_epoch() {
        caught(Bug::IgnoreEpoch, Fault::Ambush, 27, &["linearizable", "ONCE"]);
    }

    #[test]
    fn renewing_on_a_deposed_leader() {
        caught(Bug::RenewOnDeposedLeader, Fault::Split, 0, &["one owner"]);
    }
}
