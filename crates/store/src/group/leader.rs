//! A leader's term: it attaches to the controller as its group's process, and runs the group's background work.

use std::{convert::Infallible, sync::Arc, time::Duration};

use shardwright_client::{
    Client, Code, Error, Mode, NewMap,
    internal::{Backoff, Session},
};
use shardwright_placement::keys::SLOTS;
use shardwright_proto::v1;
use shardwright_replica::{Fault, Status};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{atlas::Atlas, copy::Copier, orders::Orders, sweeper::sweep};
use crate::{
    pb::{Binding, Report, command::Kind},
    shared::Shared,
};

const DEFAULT_SHARDS: u32 = 256;
const OUT_OF_TOUCH: Duration = Duration::from_secs(2);

pub(crate) async fn lead(shared: Arc<Shared>, controller: Client) {
    let mut status = shared.replica.watch_status();
    loop {
        status.wait_for(|status| status.is_leader()).await.ok();
        let Ok(term) = shared.replica.barrier().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let atlas = Arc::new(Atlas::new(shared.clone()));
        tokio::select! {
            biased;
            () = deposed(&mut status, term) => {}
            never = atlas.survey() => match never {},
            never = atlas.replicate() => match never {},
            never = atlas.probe() => match never {},
            never = sweep(&shared) => match never {},
            fault = stay_attached(&shared, &atlas, &controller) => return shared.replica.fail(fault),
        }
        shared.report.send_replace(None);
    }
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

/// Why a session is over.
enum End {
    /// Attach again. The shards that are here stay served meanwhile.
    Retry(Error),
    Fatal(String),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Retry(error)
    }
}

fn retry(reason: impl ToString) -> End {
    End::Retry(Error::new(Code::Unavailable, reason.to_string()))
}

async fn stay_attached(shared: &Arc<Shared>, atlas: &Arc<Atlas>, controller: &Client) -> Fault {
    let (mut backoff, mut complaint) =
        (Backoff::new(Duration::from_millis(50), Duration::from_secs(1)), String::new());
    loop {
        let Err(end) = one_session(shared, atlas, controller).await;
        match end {
            End::Fatal(reason) => return Fault::Mismatch(reason),
            End::Retry(error) if error.code == Code::LeaseLost || error.message == complaint => {}
            End::Retry(error) => {
                tracing::warn!(group = %shared.settings.group, %error, "not attached to the controller; no shard can move");
                complaint = error.message;
            }
        }
        backoff.pause(&shared.host).await;
    }
}

fn servers(report: &Option<Report>) -> Vec<String> {
    let nodes = report.iter().flat_map(|report| &report.nodes);
    nodes.map(|node| node.redis.clone()).filter(|address| !address.is_empty()).collect()
}

async fn one_session(
    shared: &Arc<Shared>,
    atlas: &Arc<Atlas>,
    controller: &Client,
) -> Result<Infallible, End> {
    let binding = find_map(shared, controller).await?;
    let mut report = shared.report.subscribe();
    let listed = report.wait_for(Option::is_some).await.map(|report| servers(&report)).unwrap_or_default();
    // A deposed leader must not take the attachment back from its successor.
    shared.replica.barrier().await.map_err(retry)?;
    let state = shared.published.latest().state.clone();
    let held = (0..)
        .zip(state.shards.iter())
        .map(|(shard, it)| v1::Holding { shard, epoch: it.serving.max(it.restored) });
    let request = v1::AttachRequest {
        map: shared.settings.map.to_string(),
        group: shared.settings.group.to_string(),
        servers: listed.clone(),
        identity: format!("{:016x}", shared.replica.status().cluster),
        map_id: binding.map_id,
        holdings: held.filter(|holding| holding.epoch > 0).collect(),
        ..Default::default()
    };
    let session =
        Session::attach(controller, request).await.map_err(|error| match (error.code, &error.help) {
            (Code::Forbidden, Some(help)) => End::Fatal(format!("{error}, so {help}")),
            _ => End::Retry(error),
        })?;
    if state.meta.binding.is_none() {
        shared.command(Kind::Bind(binding)).await.map_err(retry)?;
    }

    let publish = async {
        while report.changed().await.is_ok() && servers(&report.borrow()) == listed {
            session.renew_now.notify_one();
        }
    };
    let (orders, map) =
        (Orders::new(Copier::new(shared.clone(), atlas.clone())), controller.map(&*shared.settings.map));
    tokio::select! {
        biased;
        error = session.run(Arc::new(orders), Vec::new()) => Err(error.into()),
        () = publish => Err(Error::new(Code::LeaseLost, "the group's servers have changed").into()),
        never = atlas.follow_routes(&map) => match never {},
        never = atlas.follow_reports(controller) => match never {},
    }
}

/// Checks the controller's map, creating it for a group that has none yet.
async fn find_map(shared: &Shared, controller: &Client) -> Result<Binding, End> {
    let (name, bound) = (&*shared.settings.map, shared.published.latest().state.meta.binding);
    let info = match controller.map(name).info().await {
        Err(error) if error.code == Code::NotFound && bound.is_none() => {
            match controller.create_map(NewMap::new(name, DEFAULT_SHARDS, Mode::Durable)).await {
                Err(error) if error.code == Code::Conflict => controller.map(name).info().await,
                created => created,
            }
        }
        found => found,
    };
    let found = info.as_ref().map(|info| Binding { map_id: info.id, shards: info.shards });
    if bound.is_some()
        && found.map_or_else(|error| error.code == Code::NotFound, |found| Some(found) != bound)
    {
        return Err(retry(format!(
            "this controller does not have the map {name} that the group's data belongs to. Check --endpoints, or \
             `shardwright restore` the controller"
        )));
    }
    match info? {
        info if info.mode == Mode::Durable && info.shards <= SLOTS => {
            Ok(Binding { map_id: info.id, shards: info.shards })
        }
        info => Err(End::Fatal(format!(
            "a store needs a durable map of at most {SLOTS} shards, and {name} is a {} map of {}. Choose another --map",
            info.mode, info.shards
        ))),
    }
}
