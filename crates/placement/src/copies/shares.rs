//! Divides copies and primaries among groups by weight, exactly, where zones and pins set limits.

use super::zones::Zones;

/// A fraction. Shards stay below 2²¹ and the total weight below 2⁴⁸, so 128 bits hold every product.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    numerator: u128,
    denominator: u128,
}

impl Share {
    pub fn floor(self) -> u32 {
        (self.numerator / self.denominator) as u32
    }

    pub fn ceiling(self) -> u32 {
        self.numerator.div_ceil(self.denominator) as u32
    }

    /// How far `count` is over the share, in millionths.
    pub fn exceeded_by(self, count: u32) -> i64 {
        i64::from(count) * 1_000_000 - (self.numerator * 1_000_000 / self.denominator) as i64
    }
}

/// What one group or zone may have.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub weight: u64,
    pub least: u64,
    pub most: u64,
}

/// Divides `total` by weight, giving nobody less than its least or more than its most. The shares have one denominator.
pub(crate) fn divide(mut total: u64, claims: &[Claim]) -> Vec<Share> {
    let mut fixed = vec![None; claims.len()];
    loop {
        let open = || claims.iter().enumerate().filter(|&(i, _)| fixed[i].is_none());
        let denominator = open().map(|(_, claim)| u128::from(claim.weight)).sum::<u128>().max(1);
        let by_weight = |claim: &Claim| u128::from(total) * u128::from(claim.weight);
        let capped = to_cap(open().map(|(i, claim)| (i, *claim, by_weight(claim))), denominator);
        if capped.is_empty() {
            let share = |(claim, fixed): (&Claim, &Option<u64>)| Share {
                numerator: fixed.map_or(by_weight(claim), |amount| u128::from(amount) * denominator),
                denominator,
            };
            return claims.iter().zip(&fixed).map(share).collect();
        }
        for (i, amount) in capped {
            fixed[i] = Some(amount);
            total = total.saturating_sub(amount);
        }
    }
}

/// Of the claims whose amounts (over `denominator`) break their limits, those that are sure to end at the limit.
///
/// If more is over than under, capping frees more than it takes. Then every other amount will rise, and those that are
/// over would only be further over. The other way round is alike.
fn to_cap(amounts: impl Iterator<Item = (usize, Claim, u128)>, denominator: u128) -> Vec<(usize, u64)> {
    let (mut over, mut over_by, mut under, mut under_by) = (Vec::new(), 0, Vec::new(), 0);
    for (i, claim, amount) in amounts {
        let [least, most] = [claim.least, claim.most].map(|limit| u128::from(limit) * denominator);
        if amount > most {
            over.push((i, claim.most));
            over_by += amount - most;
        } else if amount < least {
            under.push((i, claim.least));
            under_by += least - amount;
        }
    }
    if over_by >= under_by { over } else { under }
}

/// Each group's share of the copies of `shards` shards. `pins` is the least that each must have.
pub(crate) fn of_copies(zones: &Zones, shards: u32, pins: &[u32]) -> Vec<Share> {
    let shards = u64::from(shards);
    let claims: Vec<_> = (zones.groups.iter().zip(pins))
        .map(|(group, &pins)| Claim { weight: group.weight, least: pins.into(), most: shards })
        .collect();
    let places = |zone: usize| zones.zones[zone].places.clone().map(|place| place as usize);
    let mut shares = vec![Share { numerator: 0, denominator: 1 }; claims.len()];
    let mut share_out = |total: u64, among: &[usize]| {
        let members: Vec<_> = among.iter().flat_map(|&zone| places(zone)).collect();
        let divided = divide(total, &members.iter().map(|&place| claims[place]).collect::<Vec<_>>());
        members.iter().zip(&divided).for_each(|(&place, &share)| shares[place] = share);
        divided
    };

    // The zones are capped as `divide` caps groups. A capped zone divides its own total.
    let mut total = shards * zones.copies as u64;
    let mut open: Vec<usize> = (0..zones.zones.len()).collect();
    while !open.is_empty() {
        let divided = share_out(total, &open);
        let mut rest = divided.iter();
        let amounts = open.iter().map(|&i| {
            let zone = &zones.zones[i];
            let [least, most] = [zone.least, zone.most].map(|copies| shards * u64::from(copies));
            let amount = rest.by_ref().take(zone.places.len()).map(|share| share.numerator).sum();
            (i, Claim { weight: 0, least, most }, amount)
        });
        let capped = to_cap(amounts, divided[0].denominator);
        if capped.is_empty() {
            break;
        }
        for &(zone, amount) in &capped {
            share_out(amount, &[zone]);
            total = total.saturating_sub(amount);
        }
        open.retain(|zone| capped.binary_search_by_key(zone, |&(i, _)| i).is_err());
    }
    shares
}
