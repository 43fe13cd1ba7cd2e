//! `check`: quorum, disks, clocks, settings, coverage, single ownership, and that replicas agree.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use futures::future::join_all;
use itertools::Itertools;
use serde::Serialize;
use shardwright_client::{Client, Cluster, Contact, Map, Member, Mode, Status};
use shardwright_proto::v1;
use shardwright_replica::{DiskFull, MAX_SKEW_MS};
use shardwright_store::Report;
use tokio::time::{sleep, timeout};

use super::{context::Context, lone_store::subject, members::group_client};
use crate::render::{
    namer::Namer,
    tables,
    text::{count, duration, table},
};

/// Each replica reads all of its data. `--timeout` replaces this.
const AUDIT_TIMEOUT: Duration = Duration::from_secs(3600);

/// A cluster that names no leader for this long has lost it.
const LEADER_SILENCE: Duration = Duration::from_secs(2);
const STOPPING_TIME: Duration = Duration::from_millis(500);
const SPARE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Default)]
struct Findings {
    ok: bool,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    check: &'static str,
    ok: bool,
    detail: String,
}

impl Findings {
    /// Tells whether the check passed.
    fn add(&mut self, subject: &str, check: &'static str, result: Result<String>) -> bool {
        let ok = result.is_ok();
        let detail = result.unwrap_or_else(|error| format!("{error:#}"));
        self.checks.push(Finding { subject: subject.to_owned(), check, ok, detail });
        ok
    }

    /// Tells whether the cluster has a leader that may be asked for more.
    async fn add_cluster(&mut self, cx: &Context<'_>, subject: &str, client: &Client) -> bool {
        self.add(subject, "quorum", quorum(client).await);
        let Ok(cluster @ Cluster { leader: Some(leader), .. }) = client.cluster().await else { return false };
        self.add(subject, "disks", disks(&cluster.members));
        self.add(subject, "clocks", clocks(&cluster));
        if let Some(archive) = &cluster.archive {
            let window = format!("its window is {}", tables::window(archive));
            let problem = &archive.problem;
            self.add(
                subject,
                "archive",
                if problem.is_empty() { Ok(window) } else { Err(anyhow!("{problem}; {window}")) },
            );
        }
        self.add(subject, "settings", settings(client, &cluster.members).await);
        let limit = cx.global.timeout.unwrap_or(AUDIT_TIMEOUT);
        if self.add(subject, "replicas", replicas(client, leader, limit).await) {
            return true;
        }
        // A node that could not read its data is about to stop.
        sleep(STOPPING_TIME).await;
        has_leader(client).await
    }
}

async fn has_leader(client: &Client) -> bool {
    timeout(LEADER_SILENCE, client.cluster())
        .await
        .is_ok_and(|answer| answer.is_ok_and(|it| it.leader.is_some()))
}

pub async fn run(cx: &Context<'_>) -> Result<()> {
    let mut findings = Findings::default();
    let maps = if findings.add_cluster(cx, subject(cx).await, &cx.client).await {
        cx.client.maps().await?
    } else {
        Vec::new()
    };
    if !maps.is_empty() && cx.global.map.is_some() {
        // Or a misspelt map would pass, with nothing checked.
        cx.map.info().await?;
    }
    for map in maps.iter().filter(|map| cx.global.map.as_ref().is_none_or(|name| *name == map.name)) {
        let subject = format!("map {}", map.name);
        let status = heard_status(&cx.client.map(map.name.as_str())).await?;
        findings.add(&subject, "coverage", coverage(&status));
        // A leased map's last worker may have been stopped on purpose.
        if status.map.mode != Mode::Table && status.groups.iter().any(|it| it.target > 0) {
            let health = if status.healthy {
                Ok(status.verdict.clone())
            } else {
                let mut faults = status.problems.iter().filter(|it| it.unhealthy).map(|it| it.text.as_str());
                Err(anyhow!(faults.join(" ")))
            };
            findings.add(&subject, "health", health);
        }
        let mut served = Vec::new();
        for group in status.groups.iter().filter(|group| Report::from_json(&group.report).is_some()) {
            let subject = format!("group {}", group.name);
            let client = group_client(cx, group)?;
            // A group with no shards may have been stopped on purpose.
            let is_spare = group.target + group.unfinished == 0;
            if is_spare && !timeout(SPARE_TIMEOUT, client.cluster()).await.is_ok_and(|answer| answer.is_ok())
            {
                continue;
            }
            if findings.add_cluster(cx, &subject, &client).await {
                let request = v1::RoutesRequest { map: map.name.to_string() };
                match client.transport().call(request).await {
                    Ok(routes) => served.push((group.name.as_str(), routes.epochs)),
                    Err(error) => _ = findings.add(&subject, "ownership", Err(error.into())),
                }
            }
        }
        if !served.is_empty() {
            let routes = cx.client.transport().call(v1::RoutesRequest { map: map.name.to_string() }).await?;
            findings.add(&subject, "ownership", ownership(&status, &routes.epochs, &served));
        }
    }
    let failed = findings.checks.iter().filter(|finding| !finding.ok).count();
    findings.ok = failed == 0;
    cx.show(&findings, |findings| {
        let row = |it: &Finding| {
            [
                if it.ok { "ok" } else { "FAILED" }.into(),
                it.subject.clone(),
                it.check.into(),
                it.detail.clone(),
            ]
        };
        table(["RESULT", "SUBJECT", "CHECK", "DETAIL"], findings.checks.iter().map(row))
    });
    ensure!(failed == 0, "{} failed", count(failed, "check"));
    Ok(())
}

/// After an election, each group soon renews or becomes overdue.
async fn heard_status(map: &Map) -> Result<Status> {
    loop {
        let status = map.status().await?;
        if status.groups.iter().all(|group| group.contact != Contact::Unheard) {
            return Ok(status);
        }
        sleep(Duration::from_millis(100)).await;
    }
}

async fn quorum(client: &Client) -> Result<String> {
    let cluster = client.cluster().await?;
    let Some(leader) = cluster.leader else { bail!("node {} can reach no leader", cluster.id) };
    let down: Vec<_> =
        cluster.members.iter().filter(|member| member.reachable == Some(false)).map(|it| it.id).collect();
    ensure!(down.is_empty(), "node {leader} leads, but cannot reach {down:?}");
    Ok(format!("node {leader} leads {}", count(cluster.members.len(), "member")))
}

fn disks(members: &[Member]) -> Result<String> {
    match members.iter().find(|member| member.disk_nearly_full) {
        Some(member) => Err(DiskFull(member.id).into()),
        None => Ok("none is nearly full".to_owned()),
    }
}

/// Asks each node about its own files. One that is down has failed the check of the quorum already.
async fn settings(client: &Client, members: &[Member]) -> Result<String> {
    let ask = async |member: &Member| match client
        .transport()
        .ask_node(&member.address, v1::NodeRequest {})
        .await
    {
        Ok(state) => Some(state.problems),
        Err(error) if error.is_transient() => None,
        Err(error) => Some(vec![format!("its tokens differ from the others': {}", error.message)]),
    };
    let answers = join_all(members.iter().map(ask)).await;
    let of_member = |(member, problems): (&Member, &Option<Vec<String>>)| {
        problems.iter().flatten().map(|problem| format!("node {}: {problem}", member.id)).collect::<Vec<_>>()
    };
    let problems: Vec<_> = members.iter().zip(&answers).flat_map(of_member).collect();
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    Ok(format!("{} of {} asked, and their files are in use", answers.iter().flatten().count(), members.len()))
}

fn clocks(cluster: &Cluster) -> Result<String> {
    let wrong = |member: &Member| Some(format!("node {}'s {}", member.id, tables::clock_problem(member)?));
    let wrong: Vec<_> = cluster.members.iter().filter_map(wrong).collect();
    ensure!(wrong.is_empty(), "{}", wrong.join("; "));
    if let Some(problem) = tables::time_problem(cluster) {
        bail!(problem);
    }
    let compared = cluster.members.iter().filter(|member| member.clock_skew_ms.is_some()).count();
    Ok(format!("{compared} of {} compared, and within {}", cluster.members.len(), duration(MAX_SKEW_MS)))
}

async fn replicas(client: &Client, leader: u64, limit: Duration) -> Result<String> {
    let lost = async {
        while has_leader(client).await {
            sleep(Duration::from_millis(250)).await;
        }
    };
    let audit = tokio::select! {
        audit = client.transport().call_within(v1::AuditRequest {}, limit, limit) => audit.with_context(|| {
            format!("node {leader} did not collect the hashes; large replicas may need a longer --timeout")
        })?,
        () = lost => bail!("node {leader} stopped leading meanwhile; see its log, and run `shardwright check` again"),
    };
    let hashes: BTreeSet<_> = audit.replicas.iter().map(|replica| replica.hash.as_ref()).collect();
    if let [Some(hash)] = hashes.into_iter().collect::<Vec<_>>()[..] {
        return Ok(format!("all have hash {hash} at index {}", audit.index));
    }
    let mut each = audit.replicas.iter().map(|it| format!("node {}: {}{}", it.id, it.hash(), it.error()));
    bail!("at index {}, {}", audit.index, each.join("; "))
}

fn coverage(status: &Status) -> Result<String> {
    if status.groups.iter().all(|group| group.target == 0) {
        return Ok("no group has joined".to_owned());
    }
    let down: Vec<_> =
        status.groups.iter().filter(|it| it.contact == Contact::Lost).map(|it| &it.name).collect();
    let exists = |shard: &u32| status.names.as_ref().is_none_or(|names| names[*shard as usize].is_some());
    let is_bare =
        |shard: &u32| status.holders[*shard as usize].as_ref().is_none_or(|holder| down.contains(&holder));
    let bare: Vec<_> = (0..status.holders.len() as u32).filter(exists).filter(is_bare).collect();
    ensure!(bare.is_empty(), "no live group holds {}", Namer::listed(&status.names).some(&bare));
    let mode = if status.map.mode == Mode::Table { "assigned" } else { "held" };
    Ok(format!("all {} are {mode}", count(status.map.shards as usize, "shard")))
}

/// Compares what store groups say that they serve with the ledger, read before and after they were asked.
fn ownership(before: &Status, epochs_after: &[u64], served: &[(&str, Vec<u64>)]) -> Result<String> {
    let at_rest = |shard: &usize| before.unsettled.binary_search(&(*shard as u32)).is_err();
    for shard in (0..before.holders.len()).filter(at_rest) {
        let claims = served
            .iter()
            .filter_map(|(group, epochs)| Some((*group, *epochs.get(shard).filter(|&&it| it > 0)?)));
        for (group, epoch) in claims {
            let holder = before.holders[shard].as_deref();
            let latest = epochs_after.get(shard).copied().unwrap_or(0);
            // A stranger with an epoch at least the ledger's last one got the shard while it was being asked.
            ensure!(
                holder == Some(group) || epoch == latest,
                "{group} serves shard {shard} at epoch {epoch}, and is not its holder"
            );
        }
    }
    Ok(format!("nothing is served against the ledger in {}", count(served.len(), "group")))
}
