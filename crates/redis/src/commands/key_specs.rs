//! Which of a command's arguments are keys.

use bytes::Bytes;

use super::args::word;
use crate::resp;

#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// The first key, the last (negative to count from the end) and the step between them. All zero for no keys.
    Fixed(i32, i32, i32),
    /// The argument here says how many follow it.
    Counted(usize),
    /// A destination, and then as `Counted(2)`.
    DestinationAndCounted,
    /// The first half of what follows `STREAMS`.
    Streams,
    /// The first argument, and the one after `STORE`.
    Sort,
    /// The same for `STORE` or `STOREDIST`, among the options from this argument on.
    Radius(usize),
    /// The first argument says how many follow it, each with a value.
    CountedPairs,
}

impl Keys {
    /// Gives none where the arguments are malformed, which the command then reports.
    pub fn of(self, args: &[Bytes]) -> impl Iterator<Item = &Bytes> {
        let counted = |at: usize| {
            let count = args.get(at).and_then(|count| usize::try_from(resp::integer(count)?).ok());
            count.and_then(|count| args[at + 1..].get(..count)).unwrap_or_default()
        };
        let (single, keys, step) = match self {
            Self::Fixed(first, last, step) => {
                let end = if last < 0 {
                    args.len().saturating_add_signed(last as isize + 1)
                } else {
                    args.len().min(last as usize + 1)
                };
                (
                    None,
                    args.get(first as usize..end).filter(|_| first > 0).unwrap_or_default(),
                    step.max(1) as usize,
                )
            }
            Self::Counted(at) => (None, counted(at), 1),
            Self::DestinationAndCounted => (args.get(1), counted(2), 1),
            Self::Streams => {
                let rest = options(args, 1, &[("block", 1), ("count", 1), ("group", 2)])
                    .find(|(name, _)| name == "streams");
                (
                    None,
                    rest.filter(|(_, it)| it.len().is_multiple_of(2))
                        .map_or(&[][..], |(_, it)| &it[..it.len() / 2]),
                    1,
                )
            }
            Self::Sort => {
                let stores = options(args, 2, &[("limit", 2), ("by", 1), ("get", 1), ("store", 1)])
                    .filter(|(name, _)| name == "store");
                (args.get(1), stores.filter_map(|(_, rest)| rest.get(..1)).last().unwrap_or_default(), 1)
            }
            Self::Radius(from) => {
                let stores = options(args, from, &[("count", 1), ("store", 1), ("storedist", 1)])
                    .filter(|(name, _)| name.starts_with("store"));
                (args.get(1), stores.filter_map(|(_, rest)| rest.get(..1)).last().unwrap_or_default(), 1)
            }
            Self::CountedPairs => (None, args.get(2..2 + 2 * counted(1).len()).unwrap_or_default(), 2),
        };
        single.into_iter().chain(keys.iter().step_by(step))
    }

    /// As COMMAND gives them: the keys that are always in one place.
    pub fn fixed_part(self) -> [i32; 3] {
        match self {
            Self::Fixed(first, last, step) => [first, last, step],
            Self::DestinationAndCounted | Self::Sort | Self::Radius(_) => [1; 3],
            Self::Counted(_) | Self::CountedPairs | Self::Streams => [0; 3],
        }
    }
}

/// Each option from `from` on, with all that follows it. `values` says how many values to step over after an option.
fn options<'a>(
    args: &'a [Bytes],
    mut from: usize,
    values: &'a [(&str, usize)],
) -> impl Iterator<Item = (String, &'a [Bytes])> {
    std::iter::from_fn(move || {
        let (name, rest) = (word(args.get(from)?), &args[from + 1..]);
        from += 1 + values.iter().find(|(option, _)| *option == name).map_or(0, |(_, count)| *count);
        Some((name, rest))
    })
}
