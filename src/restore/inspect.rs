//! `archive list` and `archive verify`.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;
use shardwright_archive::{Bucket, Timeline, Verified, format_time, verify};

use super::sources::{open, rebuild};
use crate::{
    args::{ArchiveArgs, ArchiveCommand, Global},
    process::Signals,
    render::{
        self,
        text::{count, plain, table},
    },
};

#[derive(Serialize)]
struct Listed<'a> {
    purpose: &'a str,
    cluster: String,
    folder: &'a str,
    bytes: u64,
    window: Vec<Span>,
    problems: Vec<String>,
    /// These two only from `verify`.
    #[serde(skip_serializing_if = "Option::is_none")]
    bases_compared: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entries_replayed: Option<usize>,
}

#[derive(Serialize)]
struct Span {
    from: String,
    to: String,
}

fn list(timeline: &Timeline) -> Listed<'_> {
    let spans = timeline.window().into_iter();
    Listed {
        purpose: &timeline.provenance.purpose,
        cluster: format!("{:016x}", timeline.provenance.cluster),
        folder: timeline.folder(),
        bytes: timeline.bytes(),
        window: spans.map(|it| Span { from: format_time(it.from_ms), to: format_time(it.to_ms) }).collect(),
        problems: timeline.losses(),
        bases_compared: None,
        entries_replayed: None,
    }
}

pub async fn inspect_archive(global: &Global, args: ArchiveArgs) -> Result<()> {
    let url = args.archive.context("say which archive with --archive URL, as the nodes were given it")?;
    let timelines = Timeline::all(&Bucket::open(&url)?).await?;
    let mut clusters: Vec<_> = timelines.iter().map(list).collect();
    if let ArchiveCommand::Verify { scratch } = &args.command {
        ensure!(!timelines.is_empty(), "the archive is empty; check that it is what the nodes were given");
        let parent = scratch.clone().unwrap_or_else(std::env::temp_dir);
        let scratch = tempfile::Builder::new().prefix("shardwright-verify-").tempdir_in(&parent);
        let scratch =
            scratch.with_context(|| format!("cannot write in {}; choose a --scratch", parent.display()))?;
        let mut signals = Signals::listen()?;
        for (timeline, listed) in timelines.iter().zip(&mut clusters) {
            let verified = signals.unless_interrupted(verify_in(scratch.path(), timeline)).await?;
            (listed.bases_compared, listed.entries_replayed) = (Some(verified.bases), Some(verified.entries));
            listed.problems = verified.problems;
        }
    }
    let problems: usize = clusters.iter().map(|it| it.problems.len()).sum();
    render::show(global.json, &json!({ "ok": problems == 0, "clusters": clusters }), |_| {
        for_people(&clusters)
    });
    ensure!(
        problems == 0 || matches!(args.command, ArchiveCommand::List),
        "the archive has {}",
        count(problems, "problem")
    );
    Ok(())
}

async fn verify_in(scratch: &Path, timeline: &Timeline) -> Result<Verified> {
    let empty_state = || {
        let directory = scratch.join("data");
        fs::remove_dir_all(&directory).ok();
        rebuild(&timeline.provenance.purpose, open(&directory).map_err(io::Error::from)?)
    };
    Ok(verify(timeline, empty_state).await?)
}

fn for_people(clusters: &[Listed<'_>]) -> String {
    if clusters.is_empty() {
        return "The archive is empty.".to_owned();
    }
    let mut rows = Vec::new();
    for it in clusters {
        let verified = it.bases_compared.zip(it.entries_replayed);
        let verified =
            verified.map(|(bases, entries)| format!("{} and {entries} log entries", count(bases, "base")));
        let [from, to] = it
            .window
            .first()
            .map_or(["no base yet".into(), "-".into()], |it| [it.from.clone(), it.to.clone()]);
        let size = ByteSize(it.bytes).to_string();
        rows.push([it.purpose.to_owned(), it.cluster.clone(), from, to, size, verified.unwrap_or_default()]);
        let later = |it: &Span| ["  after a gap", "", &it.from, &it.to, "", ""].map(str::to_owned);
        rows.extend(it.window.iter().skip(1).map(later));
    }
    let problems = clusters.iter().flat_map(|it| &it.problems).map(|it| format!("\n{}.", plain(it)));
    table(["WHAT", "CLUSTER", "FROM", "TO", "SIZE", "VERIFIED"], rows) + &problems.collect::<String>()
}
