//! The parts of the worker protocol that stay out of the log: renewals, reports and fetching orders.

use std::time::Duration;

use shardwright_host::Bug;
use shardwright_placement::{Name, Shard};
use shardwright_proto::{
    MAX_ORDERS,
    access::Caller,
    model::{Place, Step},
    v1,
};
use shardwright_replica::Level;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    admission::Cost,
    dispatch::{Handle, Service, needs},
    loads,
};
use crate::{
    failure::{Failure, Result},
    ledger::{Entry, Order},
    state::{Map, State, Topic},
};

pub(crate) const MAX_REPORT_BYTES: usize = 4 << 10;
const MAX_IGNORED_LISTED: usize = 1000;
const MAX_WAIT_MS: u64 = 60_000;

impl Handle for v1::RenewRequest {
    needs!(Work(map), Exempt);

    fn answer_anywhere(&self, service: &Service) -> Option<Result<v1::Standing>> {
        let term = service.state.leases.term();
        let has_led = term == service.node().status().term && self.leaderless_identity.is_empty();
        (has_led && Bug::RenewOnDeposedLeader.passes(false))
            .then(|| renew(service, self, &service.state.local().state, term))
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Standing> {
        if !self.leaderless_identity.is_empty() {
            return note_leaderless(service, self);
        }
        if self.crashed_incarnation != 0 {
            let snapshot = service.state.read().await?;
            let map = snapshot.state.map(&self.map)?;
            map.attached(&self.group, self.crashed_incarnation)?;
            service.state.leases.end_now(service.node().status().term, map, &Name::new(&self.group)?)?;
            return Ok(v1::Standing::default());
        }
        // Restart the lease timer before the read barrier as well as after it, so that a slow barrier cannot make the
        // lease expire. Only the renewal after the barrier is acknowledged.
        let term = service.node().status().term;
        record_renewal(service, self, &service.state.local().state, term).ok();
        // A renewal need not wait for this term's writes, and another map's may take seconds to apply. The one write that
        // could end the lease is an expiry, which `Leases` knows of before it is proposed.
        let term = service.node().confirm_leadership().await?;
        let snapshot = service.state.local();
        let snapshot = if snapshot.state.is_ready() { snapshot } else { service.state.read().await? };
        let standing = renew(service, self, &snapshot.state, term)?;
        // `Leases` forgets an expiry once that is applied, which may have been since the snapshot was taken.
        service.state.local().state.map(&self.map)?.attached(&self.group, self.incarnation)?;
        Ok(standing)
    }
}

fn note_leaderless(service: &Service, request: &v1::RenewRequest) -> Result<v1::Standing> {
    let snapshot = service.state.local();
    let (map, group) = (snapshot.state.map(&request.map)?, Name::new(&request.group)?);
    let is_its_data =
        map.ledger.group(&group).is_some_and(|it| it.record.identity == request.leaderless_identity);
    if is_its_data && request.report.len() <= MAX_REPORT_BYTES {
        service.state.leases.note_leaderless(map, &group, &request.report);
    }
    Ok(v1::Standing::default())
}

fn record_renewal(service: &Service, request: &v1::RenewRequest, state: &State, term: u64) -> Result<Place> {
    let map = state.map(&request.map)?;
    let group = Name::new(&request.group)?;
    let group_state = map.attached(&group, request.incarnation)?;
    if service.state.leases.record_renewal(term, map, &group)? {
        Ok(group_state.place())
    } else {
        Err(map.lease_lost(&group).into())
    }
}

fn renew(service: &Service, request: &v1::RenewRequest, state: &State, term: u64) -> Result<v1::Standing> {
    let place = record_renewal(service, request, state, term)?;
    let map = state.map(&request.map)?;
    let report_dropped = request.report.len() > MAX_REPORT_BYTES;
    let report = if report_dropped { "" } else { &request.report };
    service.state.leases.publish(map, &Name::new(&request.group)?, report, &request.failing);
    let holds =
        |shard| map.ledger.entry(shard).and_then(Entry::holder_name).is_some_and(|it| **it == request.group);
    let own = |it: &v1::ShardLoad| Some((loads::shard_of(map, it).filter(|&shard| holds(shard))?, it.load));
    service.state.loads.record(map, request.loads.iter().filter_map(own));
    let load_interval_ms = loads::round(map).as_millis() as u64;
    Ok(v1::Standing {
        place: place.into(),
        report_dropped,
        keep_serving: map.info.keep_serving,
        load_interval_ms,
    })
}

/// Waits for `changes`, and tells whether it came before `deadline`.
async fn long_poll(service: &Service, changes: &mut watch::Receiver<()>, deadline: Instant) -> Result<bool> {
    tokio::select! {
        biased;
        () = sleep_until(deadline) => Ok(false),
        _ = changes.changed() => Ok(true),
        () = service.closing.cancelled() => Ok(false),
        () = service.state.deposed() => Err(Failure::NotLeader),
    }
}

fn deadline(wait_ms: u64) -> Instant {
    Instant::now() + Duration::from_millis(wait_ms.min(MAX_WAIT_MS))
}

/// A reply with up to `MAX_ORDERS` of `orders`, and the cursor to ask for the rest with.
fn page<'a>(
    map: &Map,
    orders: impl Iterator<Item = (Shard, Order<'a>)>,
    mut cursor: u64,
    place: Place,
) -> v1::Orders {
    let orders = orders.take(MAX_ORDERS).map(|(shard, order)| {
        cursor = order.number;
        let peer = order.peer.and_then(|peer| map.ledger.group(peer));
        let entry = map.ledger.entry(shard);
        let held = entry.and_then(|entry| entry.holder.as_ref());
        let growth = map.last_growth().filter(|_| entry.is_some_and(|it| it.needs_parent(order.group)));
        v1::Order {
            held_epoch: held.filter(|_| order.step == Step::Release).map(|grant| grant.epoch),
            shards: (!map.info.named).then_some(map.info.shards),
            parent: growth.map(|it| it.parent(shard)),
            group: order.group.to_string(),
            shard,
            epoch: order.epoch,
            step: order.step.into(),
            name: map.shard_name(shard).map(Name::to_string).unwrap_or_default(),
            peer: order.peer.map(Name::to_string).unwrap_or_default(),
            servers: peer.map(|group_state| group_state.record.servers.clone()).unwrap_or_default(),
        }
    });
    v1::Orders { orders: orders.collect(), cursor, place: place.into() }
}

/// One page of the pending orders of all groups whose numbers are above `cursor`, oldest first.
pub fn all_orders(map: &Map, cursor: u64) -> v1::Orders {
    let each =
        map.ledger.groups().flat_map(|(group, _)| map.ledger.orders_of(group, cursor).take(MAX_ORDERS));
    let mut orders: Vec<_> = each.collect();
    orders.sort_unstable_by_key(|(_, order)| order.number);
    page(map, orders.into_iter(), cursor, Place::Joined)
}

impl Handle for v1::OrdersRequest {
    needs!(Read(map));

    fn cost(&self) -> Cost {
        if self.group.is_empty() { Cost::WholeMap } else { Cost::Exempt }
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Orders> {
        let mut reply = wait_for_orders(service, self).await?;
        // A worker sends it back, perhaps through a node of release 0.2, which would refuse that.
        if service.node().level() < Level::THREE {
            reply.orders.iter_mut().for_each(|order| order.shards = None);
        }
        Ok(reply)
    }
}

async fn wait_for_orders(service: &Service, request: &v1::OrdersRequest) -> Result<v1::Orders> {
    let deadline = deadline(request.wait_ms);
    let map = service.state.read().await?.state.map(&request.map)?.clone();
    map.check_has_handoffs()?;
    if request.group.is_empty() {
        return Ok(all_orders(&map, request.cursor));
    }

    let group = Name::new(&request.group)?;
    let mut changes = service.state.published.subscribe(Topic::Group(map.name.clone(), group.clone()));
    drop(map);
    let mut known_place = request.place;
    loop {
        let orders = {
            let snapshot = service.state.local();
            let map = snapshot.state.map(&request.map)?;
            if request.incarnation != 0 {
                map.attached(&group, request.incarnation)?;
            }
            let place = map.ledger.group(&group).map_or(Place::Left, |group_state| group_state.place());
            page(map, map.ledger.orders_of(&group, request.cursor), request.cursor, place)
        };
        let is_news = !orders.orders.is_empty() || *known_place.get_or_insert(orders.place) != orders.place;
        if is_news || !long_poll(service, &mut changes, deadline).await? {
            return Ok(orders);
        }
    }
}

impl Handle for v1::ReportsRequest {
    needs!(Read(map), Exempt);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Reports> {
        let deadline = deadline(self.wait_ms);
        let mut changes = service.state.leases.reported.subscribe();
        let map = service.state.read().await?.state.map(&self.map)?.clone();
        loop {
            let (reports, cursor) = service.state.leases.reports(&map, self.cursor);
            if !reports.is_empty() || !long_poll(service, &mut changes, deadline).await? {
                return Ok(v1::Reports { reports, cursor });
            }
        }
    }
}

impl Handle for v1::LoadsRequest {
    needs!(Work(map));

    fn cost(&self) -> Cost {
        Cost::Shards(self.loads.len() as u32)
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::LoadsTaken> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let mut ignored = Vec::new();
        let mut known = Vec::new();
        for load in &self.loads {
            match loads::shard_of(map, load) {
                Some(shard) => known.push((shard, load.load)),
                None if ignored.len() == MAX_IGNORED_LISTED => {}
                None => ignored.push(if load.name.is_empty() {
                    load.shard.to_string()
                } else {
                    load.name.clone()
                }),
            }
        }
        let accepted = known.len() as u32;
        service.state.loads.record(map, known);
        Ok(v1::LoadsTaken { accepted, ignored })
    }
}
