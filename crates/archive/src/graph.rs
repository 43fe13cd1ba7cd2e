//! The paths through one cluster's segments, and so the moments that it can be restored to.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_proto::v1::Span;

use crate::names::{Base, Name, Position, Segment};

/// Where a path ends: the time that it covers, and then the index, to break a tie.
pub(crate) type Reach = (u64, u64);

#[derive(Default)]
pub(crate) struct Graph {
    /// Oldest first.
    pub bases: Vec<Base>,
    /// In the order of `from`. A head counts as a segment with no entries.
    segments: Vec<Segment>,
    /// From each position: the furthest that a path gets, and its first segment.
    best: BTreeMap<Position, (Reach, Segment)>,
    /// Where paths begin.
    starts: BTreeSet<Position>,
}

impl Graph {
    /// `heads` are the position and the time of each.
    pub fn new(names: impl Iterator<Item = Name>, heads: impl Iterator<Item = (Position, u64)>) -> Self {
        let mut graph = Self::default();
        for name in names {
            match name {
                Name::Base(base) => graph.bases.push(base),
                Name::Segment(segment) => {
                    graph.starts.extend((segment.from == segment.to).then_some(segment.to));
                    graph.segments.push(segment);
                }
                Name::Chunk(_) | Name::Head { .. } => {}
            }
        }
        graph.segments.extend(heads.map(|(at, until)| Segment { from: at, to: at, until }));
        graph.bases.sort();
        graph.segments.sort();
        for &segment in graph.segments.iter().rev() {
            let onward = graph.best.get(&segment.to).filter(|_| segment.to != segment.from);
            let reach = onward.map_or((0, 0), |it| it.0).max((segment.until, segment.to.index));
            let best = graph.best.entry(segment.from).or_insert((reach, segment));
            *best = (reach, segment).max(*best);
        }
        graph
    }

    pub fn reach(&self, base: Base) -> Reach {
        self.best.get(&base.at).map_or((0, base.at.index), |it| it.0)
    }

    /// The end of the path that gets furthest, whether or not a base leads to it.
    pub fn end(&self) -> Reach {
        self.best.values().map(|it| it.0).max_by_key(|&reach| self.rank(reach)).unwrap_or_default()
    }

    /// Later is greater. An end that another path starts beyond is earlier, whatever a wrong clock has made its time.
    pub fn rank(&self, reach: Reach) -> (bool, Reach) {
        (self.starts.last().is_none_or(|start| start.index <= reach.1), reach)
    }

    pub fn window(&self) -> Vec<Span> {
        let mut window = Vec::<Span>::new();
        for &base in &self.bases {
            // A base is a moment younger than the segment that it ends, so it may be beyond the end of its own path.
            let (until, _) = self.reach(base);
            match window.last_mut().filter(|last| base.time.min(until) <= last.to_ms + 1) {
                Some(last) => last.to_ms = last.to_ms.max(until),
                None => window.push(Span { from_ms: base.time, to_ms: until.max(base.time) }),
            }
        }
        window
    }

    /// The newest base from which a path covers `time`, or with none, gets to the [`end`](Self::end).
    pub fn base_for(&self, time: Option<u64>) -> Option<Base> {
        let end = self.end();
        let fitting = self.bases.iter().copied().filter(|&base| match time {
            Some(time) => (base.time..=self.reach(base).0.max(base.time)).contains(&time),
            None => self.reach(base) == end,
        });
        fitting.max_by_key(|base| base.at.index)
    }

    /// The segments that follow `base`, until one covers `time`.
    pub fn path(&self, base: Base, time: u64) -> Vec<Segment> {
        let next = |at: Position| self.best.get(&at).map(|it| it.1).filter(|it| it.to != it.from);
        let onward = |last: &Segment| next(last.to).filter(|_| last.until < time);
        std::iter::successors(next(base.at), onward).collect()
    }

    /// Every position that a path from one of `bases` passes.
    pub fn reachable(&self, bases: &[Base]) -> BTreeSet<Position> {
        let mut reached: BTreeSet<_> = bases.iter().map(|base| base.at).collect();
        for segment in &self.segments {
            if reached.contains(&segment.from) {
                reached.insert(segment.to);
            }
        }
        reached
    }

    /// The positions that something goes on from, though nothing leads to them.
    pub fn loose_ends(&self) -> BTreeSet<Position> {
        let ends = self.segments.iter().filter(|it| it.to != it.from).map(|it| it.to);
        let known: BTreeSet<_> =
            ends.chain(self.bases.iter().map(|base| base.at)).chain(self.starts.iter().copied()).collect();
        // What is older than every base may be in the middle of being deleted.
        let oldest = self.bases.first().map_or(0, |base| base.time);
        let is_loose = |it: &&Segment| it.until > oldest && !known.contains(&it.from);
        self.segments.iter().filter(is_loose).map(|it| it.from).collect()
    }

    /// The bases that a restore to `cutoff` or later may start from. The newest is always among them.
    pub fn bases_needed(&self, cutoff: u64) -> Vec<Base> {
        let (mut needed, mut furthest) = (Vec::new(), (cutoff, 0));
        for &base in self.bases.iter().rev() {
            if needed.is_empty() || base.time > cutoff || self.reach(base) > furthest {
                needed.push(base);
            }
            if base.time <= cutoff {
                furthest = furthest.max(self.reach(base));
            }
        }
        needed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(index: u64) -> Position {
        Position { index, hash: index }
    }

    fn graph(bases: &[(u64, u64)], segments: &[(u64, u64, u64)], head: (u64, u64)) -> Graph {
        let bases = bases.iter().map(|&(index, time)| Name::Base(Base { time, at: at(index) }));
        let segments = segments
            .iter()
            .map(|&(from, to, until)| Name::Segment(Segment { from: at(from), to: at(to), until }));
        Graph::new(bases.chain(segments), [(at(head.0), head.1)].into_iter())
    }

    #[test]
    fn what_a_deposed_leader_adds_late_neither_shortens_the_window_nor_expires_what_it_needs() {
        // The base at 20, and the segment that leads to it, are the deposed leader's.
        let graph = graph(&[(10, 100), (20, 110)], &[(10, 20, 110), (10, 25, 115), (25, 30, 120)], (30, 150));
        assert_eq!(graph.window(), [Span { from_ms: 100, to_ms: 150 }]);
        for time in [Some(112), Some(150), None] {
            assert_eq!(graph.base_for(time).unwrap().at, at(10));
        }
        let ends = |time| graph.path(graph.bases[0], time).iter().map(|it| it.to.index).collect::<Vec<_>>();
        assert_eq!((ends(112), ends(140)), (vec![25], vec![25, 30]));
        assert!(graph.bases_needed(130).contains(&graph.bases[0]));
    }

    #[test]
    fn a_path_from_a_wrong_clock_gives_way_to_the_one_after_it() {
        let graph =
            graph(&[(10, 100), (21, 120)], &[(10, 20, 9000), (21, 21, 120), (21, 30, 130)], (30, 140));
        assert_eq!([graph.base_for(Some(135)), graph.base_for(None)], [Some(graph.bases[1]); 2]);
        assert_eq!(graph.end(), (140, 30));
    }

    #[test]
    fn a_lost_segment_is_a_gap_that_has_a_name() {
        let graph = graph(&[(10, 100), (40, 140)], &[(10, 20, 110), (30, 40, 139), (40, 50, 150)], (60, 160));
        assert_eq!(graph.window(), [Span { from_ms: 100, to_ms: 110 }, Span { from_ms: 140, to_ms: 150 }]);
        assert_eq!((graph.base_for(Some(120)), graph.base_for(None)), (None, None));
        assert_eq!(graph.loose_ends(), [at(30), at(60)].into());
        assert_eq!(graph.bases_needed(111), [graph.bases[1]]);
    }
}
