//! The planner for maps with standbys. Each of its rules gives way to those above it:
//!
//! 1. A shard has K + 1 copies on different groups, or one on every group that has weight.
//! 2. A shard's copies are spread over zones as evenly as the zones' sizes allow ([`zones`]).
//! 3. Copies follow weight, to the floor or the ceiling of each group's share ([`shares`]).
//! 4. The fewest copies are made ([`holders`]).
//! 5. Primaries follow weight too, each chosen among its shard's copies, with few changes ([`primaries`]).
//!
//! Rules 4 and 5 are both minimum-cost flows, which [`flow`] solves.

mod flow;
pub(crate) mod holders;
pub(crate) mod primaries;
pub(crate) mod shares;
pub(crate) mod table;
pub(crate) mod zones;

use crate::config::Config;
use table::Table;
use zones::Zones;

/// How much of a map a batch may rearrange.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// The primaries that are on groups which are away.
    Failover,
    /// Any primary, and any copy.
    Copies,
}

/// Plans for `standbys` standbys, which may be fewer than the config has.
/// With `keep_primaries`, every primary that can stay does, as if it were pinned.
pub(crate) fn rebalance(
    config: &mut Config,
    standbys: u32,
    scope: Scope,
    keep_primaries: bool,
    takes_runs: bool,
) {
    let zones = Zones::of(config, standbys);
    let mut table = Table::read(config, &zones, keep_primaries);
    if scope == Scope::Copies {
        holders::choose(&mut table, &zones, takes_runs);
    }
    primaries::choose(&mut table, &zones, scope);
    table.write(config, &zones, scope);
}
