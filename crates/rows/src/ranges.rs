//! A set of key ranges, such as those that have been dropped.

use std::{iter, ops::Range};

use bytes::Bytes;
use imbl::OrdMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    pub fn order<'a, T>(
        self,
        items: impl DoubleEndedIterator<Item = T> + 'a,
    ) -> Box<dyn Iterator<Item = T> + 'a> {
        match self {
            Self::Forward => Box::new(items),
            Self::Backward => Box::new(items.rev()),
        }
    }
}

/// Each range's end by its start. Ranges that touch are joined. A clone is a cheap, independent copy.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ranges(OrdMap<Bytes, Bytes>);

impl Ranges {
    pub fn insert(&mut self, Range { mut start, mut end }: Range<Bytes>) {
        if start >= end {
            return;
        }
        while let Some((from, to)) = self.0.get_prev(&end).filter(|(_, to)| **to >= start) {
            let from = from.clone();
            end = end.max(to.clone());
            self.0.remove(&from);
            start = start.min(from);
        }
        self.0.insert(start, end);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        !self.is_empty() && self.0.get_prev(key).is_some_and(|(_, end)| key < end)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<Bytes>> {
        self.0.iter().map(|(start, end)| start.clone()..end.clone())
    }

    /// The parts of the range from `start` to `end` that are not in the set.
    pub fn gaps(
        &self,
        direction: Direction,
        start: &[u8],
        end: &[u8],
    ) -> impl Iterator<Item = Range<Bytes>> + use<> {
        let set = self.0.clone();
        let mut rest = Bytes::copy_from_slice(start)..Bytes::copy_from_slice(end);
        let next = move || {
            if rest.is_empty() {
                return None;
            }
            let mut gap = rest.clone();
            let nearest = match direction {
                Direction::Forward => set
                    .get_prev(&rest.start)
                    .filter(|(_, to)| **to > rest.start)
                    .or(set.get_next(&rest.start)),
                Direction::Backward => set.range(..rest.end.clone()).next_back(),
            };
            match (nearest, direction) {
                (None, _) => rest.start = rest.end.clone(),
                (Some((from, to)), Direction::Forward) => {
                    gap.end = gap.end.min(from.clone());
                    rest.start = to.clone();
                }
                (Some((from, to)), Direction::Backward) => {
                    gap.start = gap.start.max(to.clone());
                    rest.end = from.clone();
                }
            }
            Some(gap)
        };
        iter::from_fn(next).filter(|gap| !gap.is_empty())
    }
}

impl Extend<Range<Bytes>> for Ranges {
    fn extend<I: IntoIterator<Item = Range<Bytes>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}
