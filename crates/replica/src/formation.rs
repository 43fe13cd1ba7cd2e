//! How a cluster comes to exist, and how a node that lost its disk is kept from voting.
//!
//! Each founder asks the others for their disk ids. Once it has them all, the cluster's id is their hash: random,
//! and the same for every founder. A founder that meets a formed cluster joins it only if its own disk is among
//! the founders'. Otherwise it has been here before with another disk, and has forgotten how it voted.
//!
//! A cluster starts at the highest feature level that all its founders know. That level is in the hash too, so founders
//! that disagree about it never take each other for members.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Duration};

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    core::Core, error::Fault, identity::founding_level, level::Level, pb, raft::codec::peers,
    settings::Origin, status::NodeId,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const FIRST_WARNING: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Returns once the node has a cluster, or is waiting to be invited into one.
pub(crate) async fn form(core: &Core) -> Result<(), Fault> {
    let Core { identity, settings, .. } = core;
    if identity.cluster() == 0 {
        let founders = match &settings.origin {
            Origin::Learner => None,
            Origin::Alone => meet(core, &BTreeMap::from([(identity.node, settings.address.clone())])).await?,
            Origin::Founders(founders) => meet(core, founders).await?,
        };
        let Some(founders) = founders else {
            core.takes_invitations.store(true, Relaxed);
            return Ok(());
        };
        core.levels.raise_format(founding_level(&founders))?;
        identity.bind(cluster_id(&founders), founders, identity.get().lineage)?;
    }
    // Every founder writes the same first entry before it lets Raft's messages in, so any majority of them can
    // elect a leader. On a restart there is a log already, and openraft declines.
    let founders = identity.get().founders;
    if !founders.is_empty() && !core.raft.is_initialized().await.unwrap_or(true) {
        core.raft.initialize(peers(founders)).await.ok();
    }
    core.open();
    Ok(())
}

fn cluster_id(founders: &[pb::Member]) -> u64 {
    let mut hash = Xxh3::new();
    founders
        .iter()
        .flat_map(|founder| [founder.id, founder.disk])
        .for_each(|n| hash.update(&n.to_be_bytes()));
    if founding_level(founders) > Level::ONE {
        hash.update(&founding_level(founders).number().to_be_bytes());
    }
    hash.digest().max(1)
}

/// Gives the founders, or `None` if this node is to wait until it is added.
async fn meet(core: &Core, wanted: &BTreeMap<NodeId, String>) -> Result<Option<Vec<pb::Member>>, Fault> {
    let me = core.identity.get();
    if !wanted.contains_key(&me.node) {
        return Err(Fault::Mismatch(format!(
            "--bootstrap does not list this node, whose --id is {}",
            me.node
        )));
    }
    let mut warn_at = Instant::now() + FIRST_WARNING;
    loop {
        let others = wanted.iter().filter(|&(&id, _)| id != me.node);
        let greet =
            |(&id, address)| async move { (id, core.caller.hello(id, address, pb::Hello::default()).await) };
        let mut disks = BTreeMap::from([(me.node, me.disk)]);
        let mut missing = Vec::new();
        // Restored state keeps the level that it had.
        let mut level = if me.seed == 0 { core.settings.max_level } else { Level::ONE };
        for (id, greeted) in join_all(others.map(|(id, address)| greet((id, address.as_str())))).await {
            match greeted
                .map_or_else(|error| Meeting::Mismatch(error.to_string()), |it| classify(&me, wanted, id, it))
            {
                Meeting::Founder { disk, max_level } => {
                    disks.insert(id, disk);
                    level = level.min(max_level);
                }
                Meeting::Formed(founders) => return Ok(Some(founders)),
                Meeting::KnewAnotherDisk | Meeting::FormedWithoutMe if core.settings.join_if_formed => {
                    tracing::warn!(
                        "this node is empty, and its cluster has formed already. To add it, run `shardwright member remove \
                         {0}` if that is listed, and then `shardwright member add {0}={1}`, with --group for a store",
                        me.node,
                        core.settings.address
                    );
                    return Ok(None);
                }
                Meeting::KnewAnotherDisk => return Err(Fault::Wiped(me.node)),
                Meeting::FormedWithoutMe => missing.push(format!(
                    "node {id} at {}: it belongs to a cluster that this node is no part of",
                    wanted[&id]
                )),
                Meeting::Mismatch(why) => missing.push(format!("node {id} at {}: {why}", wanted[&id])),
            }
        }
        if missing.is_empty() {
            let member = |(id, disk)| pb::Member {
                id,
                address: wanted[&id].clone(),
                disk,
                founding_level: level.to_field(),
            };
            return Ok(Some(disks.into_iter().map(member).collect()));
        }
        if Instant::now() >= warn_at {
            tracing::warn!(
                "the cluster forms once all founders have met; waiting for {}",
                missing.join("; ")
            );
            warn_at += WARNING_INTERVAL;
        }
        sleep(RETRY_INTERVAL).await;
    }
}

enum Meeting {
    Founder { disk: u64, max_level: Level },
    Formed(Vec<pb::Member>),
    KnewAnotherDisk,
    FormedWithoutMe,
    Mismatch(String),
}

fn classify(
    me: &pb::Identity,
    wanted: &BTreeMap<NodeId, String>,
    id: NodeId,
    met: pb::Introduction,
) -> Meeting {
    let other = met.identity.unwrap_or_default();
    if other.purpose != me.purpose || other.node != id {
        return Meeting::Mismatch(format!("it is node {} of the {}", other.node, other.purpose));
    }
    let mut known = other.founders.iter().chain(&met.members);
    if other.founders.iter().any(|founder| (founder.id, founder.disk) == (me.node, me.disk)) {
        Meeting::Formed(other.founders)
    } else if known.any(|member| member.id == me.node) {
        Meeting::KnewAnotherDisk
    } else if other.cluster != 0 {
        Meeting::FormedWithoutMe
    } else if !met.bootstrap.iter().eq(wanted.keys()) {
        Meeting::Mismatch(format!("its --bootstrap lists the nodes {:?}", met.bootstrap))
    } else if other.seed != me.seed {
        Meeting::Mismatch("it was not restored from the same source as this node".to_owned())
    } else {
        Meeting::Founder { disk: other.disk, max_level: Level::new(met.max_level) }
    }
}
