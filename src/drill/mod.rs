//! `drill`: runs three copies of a user's service under faults, and looks for two owners of one shard.
//!
//! | Module | Job |
//! |---|---|
//! | `testbed`, `program`, `relay` | a private controller, the copies, and the links between them |
//! | `faults`, `nemesis` | what is done to them, and in what order |
//! | `probe` | asking every copy for keys, all the while |
//! | `judge` | whether an answer proves a mistake |
//! | `report` | the result |

mod faults;
mod judge;
mod nemesis;
mod probe;
mod program;
mod relay;
mod report;
mod testbed;

use std::{cell::RefCell, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use nemesis::Nemesis;
use probe::{Prober, Template};
use report::{Report, Verdict};
use testbed::{Testbed, keep_reading_routes, keep_unparking};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    args::{DrillArgs, Global},
    process::Signals,
    render::{self, Inconclusive},
};

pub async fn run(global: &Global, args: DrillArgs) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "a drill needs Linux, to find all of a copy's processes");
    ensure!(
        (Duration::from_secs(1)..=Duration::from_secs(60)).contains(&args.lease),
        "--lease must be from 1s to 60s"
    );
    let (template, mut signals, mut hangups) =
        (Template::new(&args)?, Signals::listen()?, signal(SignalKind::hangup())?);
    let directory = tempfile::TempDir::with_prefix("shardwright-drill-")?;
    let mut testbed = Testbed::new(&args, directory.path()).await?;
    let progress = ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")?);
    progress.enable_steady_tick(Duration::from_millis(200));
    let report = tokio::select! {
        report = signals.unless_interrupted(drill(&args, template, &mut testbed, &progress)) => report,
        _ = hangups.recv() => Err(anyhow!("interrupted")),
    };
    testbed.stop().await;
    progress.finish_and_clear();
    drop(directory);

    let report = report?;
    render::show(global.json, &report, Report::for_people);
    match report.verdict {
        Verdict::Passed => Ok(()),
        Verdict::Incomplete => bail!(Inconclusive("the drill could not test everything".to_owned())),
        Verdict::Violation | Verdict::NotRecovered => bail!("the service failed the drill"),
    }
}

async fn drill(
    args: &DrillArgs,
    template: Template,
    testbed: &mut Testbed,
    progress: &ProgressBar,
) -> Result<Report> {
    let seed = args.seed.unwrap_or_else(|| rand::random::<u32>().into());
    testbed.start(args.lease).await?;
    let (judge, client, map) = (RefCell::default(), testbed.client.clone(), testbed.map.clone());
    let prober =
        &Prober::new(template, std::array::from_fn(|copy| testbed.copies[copy].port.address()), &judge);
    let mut nemesis = Nemesis {
        testbed,
        prober,
        lease: args.lease,
        progress,
        episodes: Vec::new(),
        effects: Default::default(),
        exits: 0,
    };
    let ending = tokio::select! {
        ending = nemesis.run(seed, args.length) => ending?,
        never = prober.keep_asking() => match never {},
        never = keep_reading_routes(&client, prober) => match never {},
        never = keep_unparking(map) => match never {},
    };
    Ok(Report::new(&nemesis, ending, seed))
}
