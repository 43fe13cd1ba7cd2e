//! Runs the randomised fault test (`storm`) for many seeds, on every core. `cargo xtask sim` starts this.

use std::{collections::BTreeMap, ops::Range, process::ExitCode, thread};

use clap::{Parser, ValueEnum};
use parking_lot::Mutex;
use shardwright_host::Bug;
use shardwright_sim::storm::{self, Fault, Rare, Report};

mod planted;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(bin_name = "cargo xtask sim")]
struct Cli {
    /// Run one seed, and print its trace
    #[arg(long, conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Run these seeds, and print the failures and the totals
    #[arg(long, value_name = "FIRST..END", default_value = "0..100", value_parser = range)]
    seeds: Range<u64>,
    /// Switch a bug on, in a debug build
    #[arg(long, value_name = "BUG", value_parser = bug)]
    plant: Option<Bug>,
    /// Check that the storm catches every planted bug, in a debug build
    #[arg(long, exclusive = true)]
    catch_planted: bool,
    /// Inflict this kind of fault and no other
    #[arg(long, value_name = "FAULT", ignore_case = true)]
    only: Option<Fault>,
}

fn range(text: &str) -> Result<Range<u64>, &'static str> {
    let ends = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    ends.filter(|range| !range.is_empty()).ok_or("write FIRST..END, such as 0..100")
}

fn bug(name: &str) -> Result<Bug, String> {
    if !cfg!(debug_assertions) {
        return Err("a release build has no bugs to plant; use `cargo run -p shardwright-sim --`".to_owned());
    }
    let found = Bug::ALL.into_iter().find(|bug| format!("{bug:?}").eq_ignore_ascii_case(name));
    found.ok_or_else(|| format!("choose one of {:?}", Bug::ALL))
}

/// Returns whether the seed passed. If it failed, prints why, and the command that replays it.
fn judge(seed: u64, cli: &Cli, report: &Report) -> bool {
    let only =
        cli.only.and_then(|fault| fault.to_possible_value()).map(|it| format!(" --only {}", it.get_name()));
    let only = only.unwrap_or_default();
    let command = match cli.plant {
        Some(bug) => format!("cargo run -p shardwright-sim -- --plant {bug:?}"),
        None => "cargo xtask sim".to_owned(),
    };
    report
        .failure
        .as_ref()
        .inspect(|why| println!("seed {seed} {why}\nreplay: {command}{only} --seed {seed}"))
        .is_none()
}

fn one(seed: u64, cli: &Cli) -> bool {
    let report = storm::run(seed, cli.plant, cli.only);
    println!("{}", report.trace.join("\n"));
    let passed = judge(seed, cli, &report);
    if passed {
        print_reached(&report.reached);
        println!("digest {:016x}", report.digest);
    }
    passed
}

fn many(cli: &Cli) -> bool {
    let seeds = cli.seeds.clone();
    let count = seeds.end - seeds.start;
    let queue = Mutex::new(seeds);
    let totals = Mutex::new((Report::default(), 0));
    let work = || {
        while let Some(seed) = { queue.lock().next() } {
            let report = storm::run(seed, cli.plant, cli.only);
            let (sum, failed) = &mut *totals.lock();
            *failed += u64::from(!judge(seed, cli, &report));
            sum.calls += report.calls;
            sum.versions += report.versions;
            report
                .reached
                .into_iter()
                .for_each(|(rare, times)| *sum.reached.entry(rare).or_default() += times);
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
    let (sum, failed) = totals.into_inner();
    print_reached(&sum.reached);
    println!("checked {} calls on keys and {} versions", sum.calls, sum.versions);
    println!("sim: {} passed, {failed} failed", count - failed);
    failed == 0
}

fn print_reached(reached: &BTreeMap<Rare, u64>) {
    for rare in Rare::ALL {
        match reached.get(&rare) {
            Some(times @ 1..) => println!("{rare:?}: {times}"),
            _ => println!("{rare:?}: never reached"),
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let passed = match cli.seed {
        _ if cli.catch_planted => planted::all_are_caught(),
        Some(seed) => one(seed, &cli),
        None => many(&cli),
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
