//! `upgrade status` and `upgrade finish`, across the controller and every store group.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use futures::future::join_all;
use serde::Serialize;
use shardwright_client::{
    Client, Code, GroupStatus, Health, MapInfo, Mode, Name, NodeRelease, Place, Status, Upgrade,
};
use shardwright_proto::{FromWire, v1};
use shardwright_replica::Level;
use shardwright_store::Report;
use tokio::time::{Instant, sleep};

use super::{context::Context, lone_store::subject, members::group_client};
use crate::{
    args::UpgradeCommand,
    render::text::{or_dash, plain, table},
};

const POLL: Duration = Duration::from_millis(100);

#[derive(Serialize)]
struct Overview {
    /// Every cluster is at the highest level that this binary knows, and every node answers.
    finished: bool,
    latest_level: u32,
    clusters: Vec<ClusterStatus>,
}

#[derive(Serialize)]
struct ClusterStatus {
    /// `controller`, or a store group's name.
    name: String,
    /// Absent for the controller.
    map: Option<Name>,
    /// Absent if no node answered.
    level: Option<u32>,
    nodes: Vec<NodeRelease>,
    /// Why nothing is known of its nodes.
    error: Option<String>,
    #[serde(skip)]
    client: Option<Client>,
}

pub async fn run(cx: &Context<'_>, command: UpgradeCommand) -> Result<()> {
    let overview = match command {
        UpgradeCommand::Status => overview(cx).await?,
        UpgradeCommand::Finish => {
            finish(cx).await?;
            overview(cx).await?
        }
    };
    cx.show(&overview, describe);
    Ok(())
}

/// Raises the feature level of the controller, and then of each store group. It checks them all first, so that if any
/// node is still old, nothing is raised and every cluster can still be downgraded.
async fn finish(cx: &Context<'_>) -> Result<()> {
    let Overview { clusters, .. } = overview(cx).await?;
    let obstacles: Vec<_> = clusters.iter().flat_map(ClusterStatus::obstacles).collect();
    if !obstacles.is_empty() {
        bail!(
            "the upgrade cannot be finished yet. Nothing was changed.\n  {}\nStart each of these on the new release, or \
             remove it, and run this again",
            obstacles.join("\n  ")
        );
    }
    for (cluster, client) in clusters.iter().filter_map(|it| Some((it, it.client.as_ref()?))) {
        // Reported as a plain failure, whatever its code: running the command again is always the right next step.
        if let Err(error) = client.finish_upgrade().await {
            bail!("cannot raise {}: {error}. It is safe to run this again", cluster.title());
        }
    }
    Ok(())
}

async fn overview(cx: &Context<'_>) -> Result<Overview> {
    let endpoints = cx.global.endpoints.0.iter().map(ToString::to_string).collect();
    let controller = releases(&cx.client, endpoints).await?;
    let mut clusters =
        vec![ClusterStatus::new(subject(cx).await.to_owned(), None, Ok((cx.client.clone(), controller)))];
    match store_groups(cx).await {
        Ok(groups) => {
            clusters.extend(join_all(groups.iter().map(|(map, group)| ask_group(cx, map, group))).await)
        }
        Err(error) => clusters[0].error = Some(format!("its store groups cannot be listed: {error:#}")),
    }
    let latest_level = Level::LATEST.number();
    let finished =
        clusters.iter().all(|it| it.level >= Some(latest_level) && it.obstacles().next().is_none());
    Ok(Overview { finished, latest_level, clusters })
}

/// The groups of durable maps that are store groups, or may be.
///
/// A store group is recognised by the report that it sends with its renewals, and the controller forgets reports at
/// each election. So this waits for a group that has not renewed since then, and lists it if it stays silent.
async fn store_groups(cx: &Context<'_>) -> Result<Vec<(Name, GroupStatus)>> {
    let is_unheard = |group: &GroupStatus| {
        group.health != Health::Unattached && group.last_heard_ms.is_none() && group.report.is_null()
    };
    let once_heard = async |map: &MapInfo| -> Result<Status> {
        // A worker renews five times a lease.
        let deadline =
            Instant::now() + Duration::from_millis(map.lease_ms / 4).min(cx.client.transport().timeout);
        loop {
            let status = cx.client.map(map.name.as_str()).status().await?;
            if Instant::now() >= deadline
                || !status.groups.iter().any(|it| it.health == Health::Up && is_unheard(it))
            {
                return Ok(status);
            }
            sleep(POLL).await;
        }
    };
    let maps = cx.client.maps().await?;
    let mut found = Vec::new();
    for status in join_all(maps.iter().filter(|map| map.mode == Mode::Durable).map(once_heard)).await {
        let Status { map, groups, .. } = status?;
        let may_be_store = |group: &GroupStatus| match Report::from_json(&group.report) {
            // It has left the map and was stopped.
            _ if group.place == Place::Left && group.health != Health::Up => false,
            Some(_) => true,
            None => is_unheard(group),
        };
        found.extend(groups.into_iter().filter(may_be_store).map(|group| (map.name.clone(), group)));
    }
    Ok(found)
}

async fn ask_group(cx: &Context<'_>, map: &Name, group: &GroupStatus) -> ClusterStatus {
    let asked = async {
        let report = Report::from_json(&group.report)
            .context("it has been silent since the controller's last election, so its nodes are not known")?;
        let client = group_client(cx, group)?;
        let upgrade = releases(&client, report.nodes.into_iter().map(|node| node.address).collect()).await?;
        Ok((client, upgrade))
    };
    ClusterStatus::new(group.name.to_string(), Some(map.clone()), asked.await)
}

/// The feature level of one cluster, and the release of each of its nodes. Any node can answer for the whole cluster.
async fn releases(client: &Client, addresses: Vec<String>) -> Result<Upgrade> {
    let ask = |address| client.transport().ask_node(address, v1::UpgradeStatusRequest {});
    let answers = join_all(addresses.iter().map(String::as_str).map(ask)).await;
    let known = answers.iter().flatten().filter(|upgrade| !upgrade.nodes.is_empty());
    let best = known.max_by_key(|it| (it.level, it.nodes.iter().filter(|node| node.error.is_none()).count()));
    match (best, answers.iter().find(|it| it.as_ref().is_err_and(|it| it.code != Code::Unavailable))) {
        (Some(upgrade), _) => Ok(Upgrade::from_wire(upgrade.clone())?),
        (_, Some(Err(refusal))) => Err(refusal.clone().into()),
        _ => bail!("no node answers at {}", addresses.join(", ")),
    }
}

fn is_old(node: &NodeRelease) -> bool {
    node.max_level.is_some_and(|level| level < Level::LATEST.number())
}

impl ClusterStatus {
    fn new(name: String, map: Option<Name>, asked: Result<(Client, Upgrade)>) -> Self {
        match asked {
            Ok((client, Upgrade { level, nodes, .. })) => {
                Self { name, map, level: Some(level), nodes, error: None, client: Some(client) }
            }
            Err(error) => Self {
                name,
                map,
                level: None,
                nodes: Vec::new(),
                error: Some(format!("{error:#}")),
                client: None,
            },
        }
    }

    fn title(&self) -> String {
        self.map.as_ref().map_or_else(|| self.name.clone(), |map| format!("group {} of map {map}", self.name))
    }

    /// A line for each reason why this cluster cannot be raised.
    fn obstacles(&self) -> impl Iterator<Item = String> {
        let of_node = |node: &NodeRelease| {
            let name = format!("node {} at {}", node.id, node.address);
            match (&node.error, &node.release) {
                (Some(error), _) => Some(format!("{name} is unreachable ({error})")),
                (None, Some(release)) if is_old(node) => Some(format!("{name} still runs release {release}")),
                _ => None,
            }
        };
        let problems = self.error.clone().into_iter().chain(self.nodes.iter().filter_map(of_node));
        problems.map(|problem| format!("{}: {problem}", self.title()))
    }
}

fn describe(Overview { finished, latest_level, clusters }: &Overview) -> String {
    let obstacles: Vec<_> = clusters.iter().flat_map(ClusterStatus::obstacles).map(|it| plain(&it)).collect();
    let is_raised = clusters.iter().all(|cluster| cluster.level >= Some(*latest_level));
    let verdict = match obstacles.join("\n  ") {
        _ if *finished => format!("Finished: every cluster is at feature level {latest_level}."),
        none if none.is_empty() => {
            "Ready: every node runs the new release. Run `shardwright upgrade finish`.".to_owned()
        }
        list if is_raised => format!("Every cluster is at feature level {latest_level}, but:\n  {list}"),
        list => format!("Not ready for `shardwright upgrade finish`:\n  {list}"),
    };
    let rows = clusters.iter().flat_map(|cluster| {
        cluster.nodes.iter().map(|node| {
            let release = node.release.clone().unwrap_or_else(|| "unreachable".to_owned());
            [
                cluster.title(),
                or_dash(cluster.level.as_ref()),
                node.id.to_string(),
                node.address.clone(),
                release,
            ]
        })
    });
    format!("{verdict}\n\n{}", table(["CLUSTER", "LEVEL", "NODE", "ADDRESS", "RELEASE"], rows))
}
