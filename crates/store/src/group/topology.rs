//! The leader's knowledge of where every shard and every node is, which it keeps in the log for its followers.
//!
//! Holders come from the controller's routes. Each group's nodes and leader come from its report, through the
//! controller; or, while that is out of reach, from asking the group itself.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use shardwright_client::{Growth, Map, Worker};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{
    machine::repeated,
    node::StoreNode,
    pb::{Archive, Node, Progress, Report, Topology, command::Kind},
    peers::describe,
};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// After this long with no renewal, the controller counts as out of reach.
const CONTROLLER_SILENCE: Duration = Duration::from_secs(3);

const LEVEL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Changes that come within this time after one share the next log entry.
const COALESCE: Duration = Duration::from_millis(2);
/// Keeps a report under its limit.
const MAX_COPIES_REPORTED: usize = 24;

#[derive(Default)]
struct Known {
    reports: BTreeMap<String, Report>,
    /// Each shard's holder and epoch.
    routes: Vec<(String, u64)>,
}

pub(super) struct TopologyTracker {
    node: Arc<StoreNode>,
    known: watch::Sender<Known>,
    /// The shards being copied in.
    pub copies: Mutex<BTreeMap<u32, Progress>>,
    last_renewal: Mutex<Option<Instant>>,
}

impl TopologyTracker {
    pub fn new(node: Arc<StoreNode>) -> Self {
        let topology = node.published.latest().state.topology.clone();
        let name = |place: u32| {
            topology.groups.get((place as usize).wrapping_sub(1)).map(|it| it.store_group.clone())
        };
        let known = Known {
            reports: topology
                .groups
                .iter()
                .chain(&topology.others)
                .map(|report| (report.store_group.clone(), report.clone()))
                .collect(),
            routes: topology
                .holders
                .iter()
                .map(|&place| name(place).unwrap_or_default())
                .zip(topology.epochs.clone())
                .collect(),
        };
        Self {
            node,
            known: watch::Sender::new(known),
            copies: Mutex::default(),
            last_renewal: Mutex::new(None),
        }
    }

    /// The node port of a group's leader, once that is known.
    pub async fn leader_of(&self, group: &str) -> String {
        let address =
            |known: &Known| known.reports.get(group).and_then(|it| Some(it.node(it.leader)?.address.clone()));
        let mut known = self.known.subscribe();
        let found = known.wait_for(|known| address(known).is_some()).await;
        found.ok().and_then(|known| address(&known)).unwrap_or_default()
    }

    fn learn(&self, report: &Report) {
        let report = report.addresses();
        self.known.send_if_modified(|known| {
            known.reports.insert(report.store_group.clone(), report.clone()) != Some(report)
        });
    }

    /// Keeps this group's own report up to date.
    pub async fn report_own_group(&self) -> Infallible {
        let node = &self.node;
        let group = &*self.node.settings.group;
        // The first round trusts the last leader's survey if it can, so that news of this one goes out at once.
        let mut trusting = true;
        loop {
            let status = node.replica.status().clone();
            let last = self.known.borrow().reports.get(group).cloned();
            let members = node.replica.members();
            let nodes = status.members.iter().map(async |member| {
                let before = last.as_ref().and_then(|report| report.node(member.id)).cloned();
                let up = members.iter().any(|it| it.id == member.id && it.reachable());
                let listed = match before {
                    _ if member.id == status.id => Some(node.describe_self()),
                    Some(before) if trusting => Some(Node { up, ..before }),
                    before => {
                        let described = describe(node, group, &member.address).await.and_then(|it| it.node);
                        described
                            .filter(|node| node.id == member.id)
                            .or(before.map(|before| Node { up: false, ..before }))
                    }
                };
                Node { id: member.id, address: member.address.clone(), ..listed.unwrap_or_default() }
            });
            let nodes = join_all(nodes).await;
            let (keys, bytes) = node.or_fail(node.published.latest().stored_totals()).unwrap_or_default();
            let copies = self.copies.lock().values().take(MAX_COPIES_REPORTED).copied().collect();
            let report = Report {
                store_group: group.to_owned(),
                term: status.term,
                leader: status.id,
                nodes,
                keys,
                bytes,
                copies,
                level: node.replica.level().number(),
                full_nodes: node.replica.full_members(),
                rolled_back: node.standing.read().evidence().unwrap_or_default().to_owned(),
                repaired_at_ms: members.iter().filter_map(|it| Some((it.id, it.repaired_at_ms?))).collect(),
                archive: node.replica.archive().map(|it| Archive {
                    window: it.window.iter().flat_map(|span| [span.from_ms, span.to_ms]).collect(),
                    problem: it.problem,
                }),
            };
            self.learn(&report);
            node.report.send_if_modified(|old| old.replace(report.clone()) != Some(report));
            trusting = false;
            sleep(REPORT_INTERVAL).await;
        }
    }

    /// Tells [`probe`](Self::probe) when the controller last answered.
    pub async fn note_renewals(&self, worker: &Worker) -> Infallible {
        loop {
            *self.last_renewal.lock() = worker.since_renewal().map(|age| Instant::now() - age);
            sleep(REPORT_INTERVAL / 2).await;
        }
    }

    /// Finds the other groups' leaders while the controller cannot say.
    pub async fn probe(&self) -> Infallible {
        loop {
            sleep(REPORT_INTERVAL).await;
            if self.last_renewal.lock().is_some_and(|at| at.elapsed() < CONTROLLER_SILENCE) {
                continue;
            }
            let topology = self.node.published.latest().state.topology.clone();
            let others = topology.groups.iter().filter(|it| it.store_group != *self.node.settings.group);
            join_all(others.map(|it| self.ask(&it.store_group))).await;
        }
    }

    /// Asks a group's own nodes which of them leads.
    pub async fn ask(&self, group: &str) {
        let nodes = self.known.borrow().reports.get(group).map(|it| it.nodes.clone()).unwrap_or_default();
        let answers = join_all(nodes.iter().map(|node| describe(&self.node, group, &node.address))).await;
        let reports = answers.into_iter().filter_map(|answer| answer?.report);
        reports.max_by_key(|report| report.term).inspect(|report| self.learn(report));
    }

    /// Learns each other group's nodes and leader from the reports that it sends the controller.
    pub async fn follow_reports(&self, map: &Map) -> Infallible {
        let mut cursor = 0;
        loop {
            let Ok(news) = map.reports(cursor).await else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            cursor = news.cursor;
            for (group, json) in news.reports.iter().filter(|(group, _)| **group != self.node.settings.group)
            {
                Report::from_json(json)
                    .iter()
                    .filter(|it| it.store_group == **group)
                    .for_each(|it| self.learn(it));
            }
        }
    }

    pub async fn follow_routes(&self, map: &Map) -> Infallible {
        let mut router = loop {
            match map.router().await {
                Ok(router) => break router,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
        loop {
            // A group that holds no shard gets no order to tell it of a growth.
            if self.node.grow(router.shard_count()).await.is_err() {
                sleep(RETRY_PAUSE).await;
                continue;
            }
            let shards = self.node.published.latest().state.shards.len();
            self.known.send_modify(|known| {
                known.fit(shards);
                for (shard, known) in (0..).zip(&mut known.routes) {
                    // Epochs only rise, so a view that is behind, or from an unrelated controller, teaches nothing.
                    let route = router.route_shard(shard);
                    if let Some(holder) = route
                        .holder
                        .filter(|_| route.epoch > known.1 && router.shard_count() as usize == shards)
                    {
                        *known = (holder.to_string(), route.epoch);
                    }
                }
            });
            router.changed().await;
        }
    }

    /// Logs the topology whenever it differs from what the log has.
    pub async fn replicate(&self) -> Infallible {
        let mut known = self.known.subscribe();
        loop {
            let shards = self.node.published.latest().state.shards.len();
            self.known.send_if_modified(|known| !known.routes.is_empty() && known.fit(shards));
            let topology = known.borrow_and_update().topology(&self.node.settings.group);
            let is_logged = *self.node.published.latest().state.topology == topology;
            let is_logged = is_logged || self.node.command(Kind::Topology(topology)).await.is_ok();
            sleep(COALESCE).await;
            if is_logged {
                // The feature level can rise with no other change.
                timeout(LEVEL_CHECK_INTERVAL, known.changed()).await.ok();
            }
        }
    }
}

impl Known {
    /// Gives each child its parent's route. Tells whether that changed anything.
    fn fit(&mut self, shards: usize) -> bool {
        let growth = Growth { from: self.routes.len() as u32, to: shards as u32 };
        match growth.from {
            0 => self.routes.resize(shards, Default::default()),
            from if from < growth.to => self.routes = repeated(&self.routes, growth),
            _ => return false,
        }
        true
    }

    fn topology(&self, own: &str) -> Topology {
        let names = self.routes.iter().map(|(holder, _)| holder.as_str()).chain([own]);
        let groups: BTreeMap<_, _> = names.filter_map(|name| Some((name, self.reports.get(name)?))).collect();
        let places: BTreeMap<_, _> = groups.keys().copied().zip(1..).collect();
        let (holders, epochs) = self
            .routes
            .iter()
            .map(|(it, epoch)| places.get(it.as_str()).map_or((0, 0), |at| (*at, *epoch)))
            .unzip();
        let others =
            self.reports.values().filter(|it| !groups.contains_key(&*it.store_group)).cloned().collect();
        Topology { groups: groups.into_values().cloned().collect(), holders, epochs, others }
    }
}
