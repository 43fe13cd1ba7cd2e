//! A leader's term: it attaches to the controller as its group's process, and runs the group's background work.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures::FutureExt;
use shardwright_client::{Client, Code, GroupStatus, Map, Worker};
use shardwright_host::Backoff;
use shardwright_replica::{Fault, Status};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{
    binding::{AttachError, find_map, join_if_first},
    copy::Copier,
    leaderless,
    leftovers::drop_leftovers,
    orders::Orders,
    rollback,
    sweeper::sweep,
    topology::TopologyTracker,
};
use crate::{
    node::{Standing, StoreNode},
    pb::{Binding, Report, command::Kind, transition::Step},
};

/// How long after a restored group has started the old one may still be heard from.
const OLD_GROUP_GRACE_MS: u64 = 5000;
const OUT_OF_TOUCH: Duration = Duration::from_secs(2);
/// How long a group that has just started waits for the controller to confirm its data, before it serves without that.
const CHECK_WAIT: Duration = Duration::from_secs(1);

pub(crate) async fn lead(node: Arc<StoreNode>, controller: Option<Client>) {
    let reporting = async {
        match &controller {
            Some(controller) => leaderless::report(&node, controller).await,
            None => pending().await,
        }
    };
    let fault = tokio::select! {
        biased;
        fault = wrong_form(&node) => fault,
        never = reporting => match never {},
        fault = serve_terms(&node, controller.as_ref()) => fault,
    };
    node.replica.fail(fault);
}

/// A new node learns its group's form only from the log.
async fn wrong_form(node: &StoreNode) -> Fault {
    let mut changes = node.published.routing.subscribe();
    loop {
        if let Err(fault) = node.check_form() {
            return fault;
        }
        changes.changed().await.ok();
    }
}

/// Returns only with a fault that must stop the node.
async fn serve_terms(node: &Arc<StoreNode>, controller: Option<&Client>) -> Fault {
    let mut status = node.replica.watch_status();
    loop {
        if status.wait_for(|status| status.leader.is_some()).await.is_ok_and(|status| !status.is_leader()) {
            // The leader has made the check, and this node can take over from it with no delay.
            assume_current(node);
        }
        status.wait_for(|status| status.is_leader()).await.ok();
        let Ok(term) = node.replica.barrier().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let tracker = Arc::new(TopologyTracker::new(node.clone()));
        tokio::select! {
            biased;
            () = deposed(&mut status, term) => {}
            never = tracker.report_own_group() => match never {},
            never = tracker.replicate() => match never {},
            never = tracker.probe() => match never {},
            never = stop_waiting_for_check(node) => match never {},
            never = sweep(node) => match never {},
            fault = stay_attached(node, &tracker, controller) => return fault,
        }
        node.report.send_replace(None);
    }
}

fn assume_current(node: &StoreNode) {
    let mut standing = node.standing.write();
    if *standing == Standing::Unchecked {
        *standing = Standing::Current;
    }
}

async fn stop_waiting_for_check(node: &StoreNode) -> Infallible {
    sleep(CHECK_WAIT).await;
    assume_current(node);
    pending().await
}

/// A slow disk can put a leader out of touch for a moment, and that should not cost it the copies under way.
async fn deposed(status: &mut watch::Receiver<Status>, term: u64) {
    loop {
        status.wait_for(|now| !now.is_leader() || now.term > term).await.ok();
        let is_back = async {
            status.wait_for(|now| now.is_leader() || now.term > term).await.is_ok_and(|now| now.term == term)
        };
        if timeout(OUT_OF_TOUCH, is_back).await != Ok(true) {
            return;
        }
    }
}

/// Returns only with a fault that must stop the node.
async fn stay_attached(
    node: &Arc<StoreNode>,
    tracker: &Arc<TopologyTracker>,
    controller: Option<&Client>,
) -> Fault {
    let Some(controller) = controller else {
        assume_current(node);
        match take_the_shard(node).await {}
    };
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
    let mut last_logged = String::new();
    loop {
        match run_worker(node, tracker, controller).await {
            Err(AttachError::Fatal(reason)) => return Fault::Mismatch(reason),
            Err(AttachError::Retry(error)) if error != last_logged => {
                tracing::warn!(group = %node.settings.group, error, "not attached to the controller; no shard can move");
                last_logged = error;
            }
            _ => {}
        }
        backoff.pause(&node.host).await;
    }
}

/// The Redis addresses of the group's nodes.
fn servers(report: &Option<Report>) -> Vec<String> {
    let nodes = report.iter().flat_map(|report| &report.nodes);
    nodes.map(|node| node.redis.clone()).filter(|address| !address.is_empty()).collect()
}

/// Runs the group's [`Worker`]. Returns `Ok` when the group's addresses, its feature level or its number of shards
/// change, because it takes a new worker to register them.
async fn run_worker(
    node: &Arc<StoreNode>,
    tracker: &Arc<TopologyTracker>,
    controller: &Client,
) -> Result<(), AttachError> {
    let binding = find_map(node, controller).await?;
    if node.published.latest().state.meta.binding.is_none() {
        node.command(Kind::Bind(binding)).await.map_err(AttachError::Retry)?;
    }
    node.grow(binding.shards).await.map_err(AttachError::Retry)?;
    let (shards, level) = (node.published.latest().state.shards.len(), node.replica.level());
    // A controller with fewer shards was restored from before a growth. It knows of no step, and grows at the attach.
    let is_restored = node.replica.is_restored() && node.published.latest().state.served().next().is_none();
    if shards == binding.shards as usize && !is_restored {
        rollback::check(node, controller).await?;
    }
    let mut report = node.report.subscribe();
    let listed = report.wait_for(Option::is_some).await.map(|report| servers(&report)).unwrap_or_default();
    let map = controller.map(&*node.settings.map);
    let worker = Worker::builder(map.clone(), &*node.settings.group)
        .servers(&listed)
        .identity(node.identity())
        .map_id(binding.map_id)
        .restored(is_restored)
        .shards(shards as u32)
        // A copy takes as long as its shard is large, and the other steps have time limits of their own.
        .prepare_timeout(Duration::MAX)
        .step_timeout(Duration::MAX)
        .start(Orders::new(controller.clone(), Copier::new(node.clone(), tracker.clone()), shards))
        .await?;
    join_if_first(node, &map, &listed).await?;

    let publish_reports = async {
        while report.changed().await.is_ok()
            && servers(&report.borrow()) == listed
            && node.replica.level() == level
        {
            worker.renew_now();
        }
    };
    let mut routing = node.published.routing.subscribe();
    let has_grown = |_: &()| node.published.latest().state.shards.len() != shards;
    tokio::select! {
        biased;
        () = routing.wait_for(has_grown).map(drop) => Ok(()),
        stopped = worker.stopped() => stopped.map_err(|error| match (error.code, &error.help) {
            (Code::Forbidden, Some(help)) => AttachError::Fatal(format!("{error}, so {help}")),
            _ => error.into(),
        }),
        () = publish_reports => Ok(()),
        reason = old_group_runs_on(node, &map, &worker), if is_restored => Err(AttachError::Fatal(reason)),
        never = tracker.note_renewals(&worker) => match never {},
        never = tracker.follow_routes(&map) => match never {},
        never = tracker.follow_reports(&map) => match never {},
        never = drop_leftovers(node, controller, &worker) => match never {},
    }
}

/// Resolves if this restored group cannot attach because the store that it is to replace is alive. If it went on waiting,
/// it would take over at that store's next outage, as a trial restore must never do.
async fn old_group_runs_on(node: &StoreNode, map: &Map, worker: &Worker) -> String {
    let (group, started) = (&node.settings.group, Instant::now());
    while worker.since_renewal().is_none() {
        let waited_ms = started.elapsed().as_millis() as u64;
        let is_alive = |it: &GroupStatus| {
            (it.name == *group || it.held > 0)
                && it.last_heard_ms.is_some_and(|age| age + OLD_GROUP_GRACE_MS < waited_ms)
        };
        if map.status().await.is_ok_and(|status| status.groups.iter().any(is_alive)) {
            // The answer to this group's own attach may be on its way.
            sleep(OUT_OF_TOUCH * 2).await;
            if worker.since_renewal().is_none() {
                return format!(
                    "this is a restored copy of group {group}, whose store still runs under this controller. To replace the store, \
                     stop all its groups first. To replace only this group, or to try the copy out, restore a controller for it"
                );
            }
        }
        sleep(Duration::from_millis(500)).await;
    }
    pending().await
}

/// A standalone store with no controller has one shard, which never moves. So its leader grants that to itself, when
/// the group is new or was restored.
async fn take_the_shard(node: &StoreNode) -> Infallible {
    loop {
        let state = node.published.latest().state.clone();
        let step = match state.shards.first() {
            None => node.command(Kind::Bind(Binding { map_id: 0, shards: 1, standalone: true })).await,
            Some(shard) if shard.serving == 0 => node.step(1, 0, shard.epoch + 1, Step::Acquire(false)).await,
            Some(_) => return pending().await,
        };
        if let Err(error) = step {
            tracing::warn!(error, "the store is not serving yet");
            sleep(Duration::from_millis(100)).await;
        }
    }
}
