//! A flow network with costs. Each node has a price, and an edge is *free* if its cost equals the rise in price along it.
//! No edge with room ever costs less than that, so a flow along free edges is a cheapest one.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

pub(super) type Node = usize;
pub(super) type Edge = usize;
pub(super) type Cost = i128;

pub(super) const UNLIMITED: u32 = u32::MAX;
const CUT_OFF: u32 = u32::MAX;

/// An edge's reverse has the neighbouring index.
struct Arc {
    to: Node,
    room: u32,
    cost: Cost,
}

#[derive(Default)]
pub(super) struct Network {
    arcs: Vec<Arc>,
    leaving: Vec<Vec<Edge>>,
    prices: Vec<Cost>,
    /// What each node has to send or, if it is negative, to receive.
    pub excess: Vec<i64>,
}

impl Network {
    pub fn node(&mut self, excess: impl Into<i64>) -> Node {
        self.leaving.push(Vec::new());
        self.prices.push(0);
        self.excess.push(excess.into());
        self.excess.len() - 1
    }

    /// `cost` is not negative.
    pub fn edge(&mut self, from: Node, to: Node, room: u32, cost: Cost) -> Edge {
        let edge = self.arcs.len();
        self.arcs.extend([Arc { to, room, cost }, Arc { to: from, room: 0, cost: -cost }]);
        self.leaving[from].push(edge);
        self.leaving[to].push(edge + 1);
        edge
    }

    pub fn flow(&self, edge: Edge) -> u32 {
        self.arcs[edge + 1].room
    }

    /// Takes an edge out, and gives its flow.
    pub fn close(&mut self, edge: Edge) -> u32 {
        self.arcs[edge].room = 0;
        std::mem::take(&mut self.arcs[edge + 1].room)
    }

    fn surcharge(&self, from: Node, edge: Edge) -> Option<Cost> {
        let arc = &self.arcs[edge];
        (arc.room > 0).then(|| arc.cost + self.prices[from] - self.prices[arc.to])
    }

    fn senders(&self) -> impl Iterator<Item = Node> {
        (0..self.excess.len()).filter(|&node| self.excess[node] > 0)
    }

    /// Sends every excess, at the least cost.
    pub fn solve(&mut self) {
        self.push();
        while self.raise_prices() {
            self.push();
        }
    }

    /// Makes the cheapest path to a node that lacks anything free. Tells whether there is one.
    fn raise_prices(&mut self) -> bool {
        let mut distances = vec![Cost::MAX; self.excess.len()];
        let mut queue: BinaryHeap<_> = self.senders().map(|node| Reverse((0, node))).collect();
        self.senders().for_each(|node| distances[node] = 0);
        while let Some(Reverse((distance, node))) = queue.pop() {
            if self.excess[node] < 0 {
                self.prices.iter_mut().zip(distances).for_each(|(price, own)| *price += own.min(distance));
                return true;
            }
            for &edge in if distance == distances[node] { &self.leaving[node][..] } else { &[] } {
                let (to, surcharge) = (self.arcs[edge].to, self.surcharge(node, edge));
                if let Some(further) = surcharge.map(|it| distance + it).filter(|&it| it < distances[to]) {
                    distances[to] = further;
                    queue.push(Reverse((further, to)));
                }
            }
        }
        false
    }

    /// Sends all that it can along free edges. Gives, for each node, whether an excess that is left can reach it.
    pub fn push(&mut self) -> Vec<bool> {
        loop {
            let levels = self.levels();
            if !(0..levels.len()).any(|node| self.excess[node] < 0 && levels[node] != CUT_OFF) {
                return levels.into_iter().map(|level| level != CUT_OFF).collect();
            }
            let mut tried = vec![0; levels.len()];
            for sender in self.senders().collect::<Vec<_>>() {
                while self.excess[sender] > 0 && self.send(sender, &levels, &mut tried) {}
            }
        }
    }

    /// How many free edges each node is from an excess.
    fn levels(&self) -> Vec<u32> {
        let mut levels = vec![CUT_OFF; self.excess.len()];
        let mut queue: VecDeque<_> = self.senders().collect();
        queue.iter().for_each(|&node| levels[node] = 0);
        while let Some(node) = queue.pop_front() {
            for &edge in &self.leaving[node] {
                let to = self.arcs[edge].to;
                if levels[to] == CUT_OFF && self.surcharge(node, edge) == Some(0) {
                    levels[to] = levels[node] + 1;
                    queue.push_back(to);
                }
            }
        }
        levels
    }

    /// Fills one path that rises a level with each edge. `tried` counts each node's edges that lead nowhere.
    fn send(&mut self, sender: Node, levels: &[u32], tried: &mut [usize]) -> bool {
        let (mut path, mut node) = (Vec::new(), sender);
        while self.excess[node] >= 0 {
            match self.leaving[node].get(tried[node]) {
                Some(&edge)
                    if levels[self.arcs[edge].to] == levels[node] + 1
                        && self.surcharge(node, edge) == Some(0) =>
                {
                    path.push(edge);
                    node = self.arcs[edge].to;
                    continue;
                }
                Some(_) => {}
                None => match path.pop() {
                    Some(edge) => node = self.arcs[edge ^ 1].to,
                    None => return false,
                },
            }
            tried[node] += 1;
        }
        let rooms = path.iter().map(|&edge| i64::from(self.arcs[edge].room));
        let amount = rooms.fold(self.excess[sender].min(-self.excess[node]), i64::min);
        for edge in path {
            self.arcs[edge].room -= amount as u32;
            self.arcs[edge ^ 1].room += amount as u32;
        }
        self.excess[sender] -= amount;
        self.excess[node] += amount;
        true
    }
}
