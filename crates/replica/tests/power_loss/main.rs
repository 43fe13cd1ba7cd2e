//! Cuts the power at every sync of the real disk code, and opens what is left.
//!
//! The test runs its own program a second time, as the [`workload`], with a library preloaded that pauses at each sync.
#![cfg(target_os = "linux")]

mod platter;
mod workload;

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
};

use platter::Platter;
use rand::{SeedableRng, rngs::SmallRng};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use shardwright_replica::disk::Disk;
use tempfile::TempDir;

const WORKLOAD_DIRECTORY: &str = "POWER_LOSS_DIRECTORY";

/// The last log entry and the last commit that were said to be durable, and whether the ingest was.
#[derive(Debug, Default, Clone, Copy)]
struct Promised {
    log: u64,
    state: u64,
    has_ingested: bool,
}

fn check(image: &Path, promised: Promised, context: &str) {
    let disk = workload::open(&image.join("data")).unwrap_or_else(|fault| panic!("{context}: {fault}"));
    let last = disk.log_marks().map_or(0, |marks| marks[0].into());
    assert!(last >= promised.log, "{context}: the log ends at {last}");
    for index in last.saturating_sub(workload::KEPT_ENTRIES).max(1)..=last {
        assert!(
            disk.read_log(index..index + 1, 1).unwrap() == [workload::entry(index)],
            "{context}: {index}"
        );
    }
    let rows = disk.view();
    let step = workload::step_of(&*rows);
    assert!(step >= promised.state, "{context}: the state is at {step}");
    assert!(workload::all_rows(&*rows) == workload::rows_after(step), "{context}: step {step} is not whole");
    assert!(disk.has_ingested(1) >= promised.has_ingested, "{context}: the receipt is lost");
    assert!(
        rows.get(workload::INGESTED).unwrap().is_some() >= disk.has_ingested(1),
        "{context}: the ingest is lost"
    );
}

#[test]
fn what_was_promised_survives_a_power_loss_at_every_sync() {
    if let Some(directory) = env::var_os(WORKLOAD_DIRECTORY) {
        return workload::run(directory.as_ref());
    }
    let [tools, root] = [(); 2].map(|()| TempDir::new().unwrap());
    let library = tools.path().join("pause.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/power_loss/pause_at_sync.c");
    let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o"];
    assert!(Command::new("cc").args(flags).arg(&library).status().unwrap().success());
    let mut child = Command::new(env::current_exe().unwrap())
        .arg("--nocapture")
        .env(WORKLOAD_DIRECTORY, root.path().join("data"))
        .env("LD_PRELOAD", library)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = Pid::from_child(&child);

    let mut platter = Platter::default();
    let seed = env::var("POWER_LOSS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut promised = Promised::default();
    let mut is_skipping = false;
    let mut may_tear = true;
    let mut syncs = 0;
    for line in BufReader::new(child.stdout.take().unwrap()).lines() {
        let line = line.unwrap();
        let Some((word, Ok(number))) = line.split_once(' ').map(|(word, rest)| (word, rest.parse())) else {
            continue;
        };
        match word {
            "log" => (promised.log, may_tear) = (number, true),
            "state" => promised.state = number,
            "ingest" => promised.has_ingested = true,
            // The log has noted a sync that never took place, which no real crash could bring about.
            "skip" => (is_skipping, may_tear) = (true, false),
            "resume" => is_skipping = false,
            _ => {}
        }
        if word != "sync" {
            continue;
        }
        // Its other threads must not change the files meanwhile.
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        let file = Path::new("/proc").join(format!("{}/fd/{number}", child.id()));
        let name = fs::read_link(&file).unwrap();
        let images = TempDir::new().unwrap();
        platter.drop_unsynced(root.path().metadata().unwrap().ino(), &images.path().join("dropped"));
        if may_tear {
            platter.tear_unsynced(root.path(), &images.path().join("torn"), &mut rng);
        }
        if !(is_skipping && name.extension().is_some_and(|it| it == "raftlog")) {
            platter.sync(&file);
        }
        kill_process(pid, Signal::CONT).unwrap();
        child.stdin.as_mut().unwrap().write_all(b".").unwrap();

        syncs += 1;
        for image in fs::read_dir(&images).unwrap().map(|entry| entry.unwrap().path()) {
            let context = format!(
                "seed {seed}, {} at sync {syncs} of {}, {promised:?}",
                image.display(),
                name.display()
            );
            check(&image, promised, &context);
        }
    }
    assert!(child.wait().unwrap().success());
    assert!(syncs > 60, "only {syncs} syncs were seen");
    println!("{syncs} syncs");
}
