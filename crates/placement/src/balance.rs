//! Evens out a map with the fewest moves, in two passes over its shards.
//!
//! A group's share is `shards × weight / total weight`. Its quota, the number of shards that it ends with, is the floor
//! or the ceiling of that. The quotas decide how many shards move, because a group gives up exactly what it holds
//! beyond its quota. So the only choice is which groups get a ceiling, and a ceiling saves a move exactly when its
//! group already holds more than its floor.

use std::cmp::Reverse;

use crate::{
    config::Config,
    seats::{GroupIndex, NOBODY, ShardEntry},
};

#[derive(Clone, Copy, Default)]
struct Tally {
    held: u32,
    pinned: u32,
}

/// Reassigns shards until every group is at its quota. Shards of groups that left or have no weight are
/// freed, pinned or not. With `keep`, every other shard stays, as if it were pinned.
pub(crate) fn rebalance(config: &mut Config, keep: bool) {
    let mut tallies = vec![Tally::default(); config.slot_count()];
    for (_, page) in config.seats.pages() {
        for seat in page {
            let tally = &mut tallies[seat.slot()];
            tally.held += 1;
            tally.pinned += u32::from(seat.pinned() || keep);
        }
    }
    tallies[NOBODY].held -= config.shard_count() - config.shards_in_use();
    let weights: Vec<(GroupIndex, u64)> = config.weights().collect();
    let quotas = quotas(config.shards_in_use(), &weights, &tallies);

    // Groups over their quota give up their highest shards.
    let mut surplus: Vec<u32> = tallies.iter().zip(&quotas).map(|(t, q)| t.held.saturating_sub(*q)).collect();
    let mut freed = Vec::with_capacity(surplus.iter().sum::<u32>() as usize);
    for (first, page) in config.seats.pages().rev() {
        for (offset, seat) in page.iter().enumerate().rev() {
            let slot = seat.slot();
            if surplus[slot] > 0 && (!seat.pinned() || quotas[slot] == 0) && *seat != ShardEntry::UNUSED {
                surplus[slot] -= 1;
                freed.push(first + offset as u32);
            }
        }
    }

    // Groups under it, in name order, take them in ascending order.
    for slot in weights.iter().map(|&(slot, _)| slot).chain([NOBODY]) {
        let wanted = quotas[slot].saturating_sub(tallies[slot].held) as usize;
        for shard in freed.drain(freed.len() - wanted..) {
            config.seats.set(shard, ShardEntry::new(slot, false));
        }
    }
}

/// How many shards each slot must end with. `weights` is in name order.
fn quotas(shards: u32, weights: &[(GroupIndex, u64)], tallies: &[Tally]) -> Vec<u32> {
    let mut quotas = vec![0; tallies.len()];
    // Shards stay below 2²¹ and the total weight below 2⁴⁸, so only their product needs 128 bits.
    let mut left = u64::from(shards);
    let mut total: u64 = weights.iter().map(|(_, weight)| weight).sum();
    if total == 0 {
        quotas[NOBODY] = shards;
        return quotas;
    }

    // A group with more pins than its share keeps just its pins, which shrinks every other share. Groups are checked in
    // descending order of pins per weight, so once one is within its share, all the rest are too.
    let pins = |slot: GroupIndex| u64::from(tallies[slot].pinned);
    let mut pinned: Vec<_> = weights.iter().copied().filter(|&(slot, _)| pins(slot) > 0).collect();
    pinned.sort_by(|&(a, a_weight), &(b, b_weight)| (pins(b) * a_weight).cmp(&(pins(a) * b_weight)));
    for (slot, weight) in pinned {
        if u128::from(pins(slot)) * u128::from(total) <= u128::from(left * weight) {
            break;
        }
        quotas[slot] = tallies[slot].pinned;
        left -= pins(slot);
        total -= weight;
    }

    let mut spare = left;
    let mut candidates = Vec::new();
    for (place, &(slot, weight)) in weights.iter().enumerate() {
        if quotas[slot] > 0 {
            continue;
        }
        let floor = left * weight / total;
        let remainder = left * weight % total;
        quotas[slot] = floor as u32;
        spare -= floor;
        if remainder > 0 {
            let saves_a_move = u64::from(tallies[slot].held) > floor;
            candidates.push((Reverse(saves_a_move), Reverse(remainder), place));
        }
    }
    candidates.sort_unstable();
    for &(_, _, place) in &candidates[..spare as usize] {
        quotas[weights[place].0] += 1;
    }
    quotas
}
