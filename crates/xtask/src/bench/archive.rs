//! What a continuous backup costs the writes that it saves.

use std::path::Path;

use anyhow::Result;

use super::{
    load::{KEYS, Measured, ROUNDS, RUN, drive},
    versus::report,
};
use crate::systems::{Work, ours};

pub async fn cost(binary: &Path) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let flags = [format!("--archive file://{}", directory.path().display()), String::new()];
    let clusters = [ours::standalone(binary, &flags[0]).await, ours::standalone(binary, &flags[1]).await];
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..2 * ROUNDS + 1 {
        for (cluster, runs) in clusters.iter().zip(&mut runs) {
            let primaries = ours::primaries(cluster).await?;
            let nodes: Vec<_> = cluster.stores["g0"].iter().map(|(node, _)| node).collect();
            let run = drive(async |_| primaries.connect(Work::Write).await, 256, KEYS, RUN);
            runs.push(Measured::with_cpu(&nodes, run).await?);
            // The last second's upload must not fall on the other's run.
            tokio::time::sleep(RUN).await;
        }
    }
    report("SET, 256 clients, archived to a directory on the same disk", &["with no archive"], &runs);
    Ok(())
}
