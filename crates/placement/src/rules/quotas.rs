//! Decides how many copies of each class each group gets. Each of these aims gives way to those above it:
//!
//! 1. As many shards as possible have a primary, and then as many standbys are placed as possible.
//! 2. As few rules as possible give way.
//! 3. A shard's copies are spread over zones.
//! 4. The groups are as even, by weight, as those aims allow.
//! 5. The fewest copies are made.
//!
//! Copies flow from their class, through a zone and through the rule that keeps them apart, to a group. A first flow
//! meets aims 1 to 3. Shifting it along free edges then shows how even the groups can be. A second flow, within those
//! bounds, meets aim 5.

use std::collections::BTreeMap;

use super::{
    classes::Class,
    network::{Cost, Edge, Network, Node, UNLIMITED},
};
use crate::copies::zones::Zones;

/// Each is more than any path's sum of those below it.
const NEW_COPY: Cost = 1;
const SAME_ZONE: Cost = 1 << 24;
const GIVING_WAY: Cost = 1 << 48;
const NO_STANDBY: Cost = 1 << 80;
const NO_PRIMARY: Cost = 1 << 104;

/// Groups that share some copies by weight. Each ends with the floor or the ceiling of its share.
struct Tier {
    places: Vec<usize>,
    copies: u64,
}

impl Tier {
    fn bounds(&self, zones: &Zones) -> Vec<(u32, u32)> {
        let weight = |place: &usize| zones.groups[*place].weight;
        let total: u64 = self.places.iter().map(weight).sum();
        let parts = self.places.iter().map(|place| self.copies * weight(place));
        parts.map(|part| ((part / total) as u32, part.div_ceil(total) as u32)).collect()
    }
}

/// By class, and then by place.
pub(super) fn decide(classes: &[Class], zones: &Zones, copies: u32) -> Vec<Vec<u32>> {
    let tiers = Problem::new(classes, zones, copies, 0).tiers(zones);
    let Problem { mut network, groups, unplaced, total, routes } =
        Problem::new(classes, zones, copies, NEW_COPY);
    for tier in tiers {
        let ceilings = network.node(-(tier.copies as i64));
        network.excess[unplaced] += tier.copies as i64;
        for (&place, (floor, ceiling)) in tier.places.iter().zip(tier.bounds(zones)) {
            network.excess[groups[place]] -= i64::from(floor);
            network.excess[ceilings] += i64::from(floor);
            network.edge(groups[place], ceilings, ceiling - floor, 0);
        }
    }
    network.excess[unplaced] -= total;
    network.solve();
    let mut quotas: Vec<_> = classes.iter().map(|class| class.staying().to_vec()).collect();
    routes.iter().for_each(|&(class, place, edge)| quotas[class][place] += network.flow(edge));
    quotas
}

impl Class {
    fn staying(&self) -> &[u32] {
        if self.is_fixed { &self.held } else { &self.pinned }
    }
}

/// The network up to the groups.
struct Problem {
    network: Network,
    /// By place.
    groups: Vec<Node>,
    unplaced: Node,
    total: i64,
    /// The edges that take a class's copies to a place.
    routes: Vec<(usize, usize, Edge)>,
}

impl Problem {
    fn new(classes: &[Class], zones: &Zones, copies: u32, new_copy: Cost) -> Self {
        let mut network = Network::default();
        let groups: Vec<_> = zones.groups.iter().map(|_| network.node(0)).collect();
        let unplaced = network.node(0);
        let (mut routes, mut gates) = (Vec::new(), BTreeMap::new());
        for (number, class) in classes.iter().enumerate().filter(|(_, class)| class.shards > 0) {
            if class.is_fixed {
                groups.iter().zip(&class.held).for_each(|(&it, &held)| network.excess[it] += i64::from(held));
                continue;
            }
            let (shards, pins) = (class.shards, class.pinned.iter().sum::<u32>());
            let source = network.node(shards * copies - pins);
            network.edge(source, unplaced, shards * (copies - 1), NO_STANDBY);
            network.edge(source, unplaced, shards - pins, NO_PRIMARY);
            for zone in &zones.zones {
                let places = zone.places.start as usize..zone.places.end as usize;
                let mut entrance = source;
                if copies > 1 && places.len() > 1 {
                    entrance = network.node(0);
                    let pins = class.pinned[places.clone()].iter().sum::<u32>();
                    network.edge(source, entrance, shards - pins, 0);
                    (1..copies).for_each(|beside| {
                        _ = network.edge(source, entrance, shards, SAME_ZONE * Cost::from(beside))
                    });
                }
                for place in places {
                    let Some(giving_way) = class.giving_way[place] else { continue };
                    let mut exit = groups[place];
                    if let Some(apart) = class.apart {
                        exit = *gates.entry((apart, place)).or_insert_with(|| network.node(0));
                    }
                    let (held, pinned) = (class.held[place], class.pinned[place]);
                    network.excess[exit] += i64::from(pinned);
                    for (room, cost) in
                        [(held - pinned, 0), (shards - held, new_copy)].into_iter().filter(|it| it.0 > 0)
                    {
                        let edge =
                            network.edge(entrance, exit, room, cost + GIVING_WAY * Cost::from(giving_way));
                        routes.push((number, place, edge));
                    }
                }
            }
        }
        for ((apart, place), gate) in gates {
            network.edge(gate, groups[place], 1, 0);
            if apart.is_preferred {
                network.edge(gate, groups[place], UNLIMITED, GIVING_WAY);
            }
        }
        Self { total: network.excess.iter().sum(), network, groups, unplaced, routes }
    }

    /// Groups are in one tier unless rules or pins keep some of them fuller than the others.
    fn tiers(self, zones: &Zones) -> Vec<Tier> {
        let Self { mut network, groups, unplaced, total, .. } = self;
        let sink = network.node(-total);
        let ends: Vec<_> =
            groups.iter().chain([&unplaced]).map(|&node| network.edge(node, sink, UNLIMITED, 0)).collect();
        network.solve();
        let mut loads: Vec<i64> = ends.into_iter().map(|edge| network.close(edge).into()).collect();
        let (mut open, mut tiers) = (vec![Vec::from_iter(0..groups.len())], Vec::new());
        while let Some(places) = open.pop() {
            let tier = Tier { copies: places.iter().map(|&place| loads[place] as u64).sum(), places };
            let (floors, ceilings): (Vec<_>, Vec<_>) = tier.bounds(zones).into_iter().unzip();
            // Gives the groups that stay above `marks`, and those that they can pass copies to, unless all is `well`.
            let mut level = |marks: &[u32], is_well: fn(i64) -> bool| {
                let marked = || tier.places.iter().zip(marks).map(|(&place, &mark)| (place, i64::from(mark)));
                marked().for_each(|(place, mark)| network.excess[groups[place]] = loads[place] - mark);
                let is_reached = network.push();
                let are_well = marked().all(|(place, _)| is_well(network.excess[groups[place]]));
                marked().for_each(|(it, mark)| {
                    loads[it] = mark + std::mem::take(&mut network.excess[groups[it]])
                });
                (!are_well).then_some(is_reached)
            };
            match level(&ceilings, |over| over <= 0).or_else(|| level(&floors, |over| over >= 0)) {
                Some(is_full) => {
                    let (fuller, emptier) = tier.places.iter().partition(|&&place| is_full[groups[place]]);
                    open.extend([fuller, emptier]);
                }
                None => tiers.push(tier),
            }
        }
        tiers
    }
}
