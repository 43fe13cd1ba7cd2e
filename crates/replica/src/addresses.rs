//! Finds members that have restarted at new addresses.
//!
//! Addresses are in the log, so changing one takes a leader, and a leader takes addresses that work. When most members
//! have moved, `--bootstrap` breaks that circle. If a member does not answer at its recorded address, and a node with its
//! disk answers at the address on that list, then this node calls it there. A leader then records the new address.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{core::Core, pb, raft::types::Peer, settings::Origin, status::NodeId};

const INTERVAL: Duration = Duration::from_secs(1);
const FIRST_WARNING: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) async fn look_for_members(core: Arc<Core>) {
    let mut next_warning = Instant::now() + FIRST_WARNING;
    loop {
        let membership = core.membership();
        let looking =
            membership.nodes().map(async |(&id, peer)| Some((id, new_address(&core, id, peer).await?)));
        let moved = join_all(looking).await.into_iter().flatten().collect();
        *core.moved.lock() = moved;

        let recorded = membership.get_node(&core.identity.node).map(|me| &me.address);
        let address = &core.settings.address;
        if let Some(recorded) = recorded.filter(|&recorded| recorded != address)
            && core.status.borrow().leader.is_none()
            && Instant::now() >= next_warning
        {
            next_warning = Instant::now() + WARNING_INTERVAL;
            tracing::warn!(
                "this node is at {address}, but its cluster knows it at {recorded}, and no leader has reached it. If a \
                 majority still has its old addresses, run `shardwright member set-address {}={address}`. If not, \
                 restart every member on its own data with a --bootstrap that lists all the new addresses",
                core.identity.node
            );
        }
        sleep(INTERVAL).await;
    }
}

async fn new_address(core: &Core, id: NodeId, peer: &Peer) -> Option<String> {
    let Origin::Founders(listed) = &core.settings.origin else { return None };
    let listed = listed.get(&id).filter(|&listed| *listed != peer.address)?;
    let is_at = async |address: &str| {
        let answer = core.caller.hello(id, address, pb::Hello::default()).await;
        answer.is_ok_and(|it| it.identity.is_some_and(|it| (it.node, it.disk) == (id, peer.disk)))
    };
    (is_at(listed).await && !is_at(&peer.address).await).then(|| listed.clone())
}
