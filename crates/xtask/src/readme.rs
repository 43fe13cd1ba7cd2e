//! Runs the README's `console` blocks in order. Each command must succeed, and print the lines shown under it. A `…`
//! ends what is compared of a line, and a command that ends in `&` keeps running.

use std::{env, fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Result, ensure};
use shardwright_testkit::{Process, eventually};

use crate::source;

pub async fn run(built: &Path) -> Result<()> {
    let readme = fs::read_to_string(source("README.md"))?;
    let scratch = tempfile::TempDir::new()?;
    symlink(source("examples"), scratch.path().join("examples"))?;
    let path = format!("{}:{}", built.display(), env::var("PATH")?);
    let start = |number: usize, line: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {line}")]).env("PATH", &path).current_dir(scratch.path());
        Process::start(shell, &scratch.path().join(format!("{number}.log")))
    };
    let mut running = vec![start(0, "shardwright dev")];
    let is_up = async || (running[0].has_exited() || running[0].log().contains("is ready")).then_some(());
    eventually("dev has started", is_up).await;
    ensure!(!running[0].has_exited(), "{}", running[0].log());

    let blocks = readme.split("```console").skip(1).filter_map(|rest| rest.split("```").next());
    let steps: Vec<_> = blocks.flat_map(|block| block.split("\n$ ").skip(1)).collect();
    ensure!(!steps.is_empty(), "the README has no tour");
    for (number, step) in (1..).zip(&steps) {
        let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
        let mut process = start(number, line.trim_end_matches('&'));
        let prints_it = |process: &Process| {
            let starts =
                |line: &str| line.split('…').next().is_some_and(|start| process.log().contains(start));
            shown.lines().all(starts)
        };
        if line.ends_with('&') {
            eventually(&format!("`{line}` prints {shown:?}"), async || prints_it(&process).then_some(()))
                .await;
            running.push(process);
        } else {
            ensure!(
                process.exited().await.success() && prints_it(&process),
                "`{line}` gave:\n{}",
                process.log()
            );
        }
    }
    for process in running.iter_mut().rev() {
        ensure!(process.terminate().await.success(), "{}", process.log());
    }
    println!("readme: {} passed, 0 failed", steps.len());
    Ok(())
}
