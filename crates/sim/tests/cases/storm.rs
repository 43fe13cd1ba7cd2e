//! That a seed of the storm replays. `cargo xtask sim` runs seeds in bulk.

use shardwright_sim::storm::run;

#[test]
fn a_seed_passes_and_replays_exactly() {
    if !cfg!(tokio_unstable) {
        panic!("RUSTFLAGS has replaced the flags in .cargo/config.toml. Add `--cfg tokio_unstable` to it");
    }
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
