//! The faults, each with the mistake that it tends to show.

use rand::{Rng, seq::SliceRandom};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Suspend,
    Cut,
    /// Under a fifth of the lease, which even a hasty renewal waits for.
    ShortDelay,
    /// Three fifths of the lease or two, by turns. The first shows more, if a renewal waits that long.
    LongDelay,
    Join,
    Drain,
    Restart,
    Kill,
    KillController,
}

use Fault::*;

impl Fault {
    pub const ALL: [Self; 9] =
        [Suspend, Cut, ShortDelay, LongDelay, Join, Drain, Restart, Kill, KillController];

    /// The first round has every fault, and starts with those that find most. Later ones repeat those that are races:
    /// between a request and a timer, or a reply and a timeout. Each ends with a second long delay, of the other length.
    pub fn round(is_first: bool, rng: &mut impl Rng) -> Vec<Self> {
        let mut faults = Self::ALL.to_vec();
        faults.extend([Suspend, Suspend, Suspend, ShortDelay].into_iter().filter(|_| !is_first));
        faults[if is_first { 4 } else { 0 }..].shuffle(rng);
        faults.push(LongDelay);
        faults
    }

    /// What was done, with `copy` as its victim.
    pub fn describe(self, copy: &str) -> String {
        match self {
            Suspend => format!("{copy} is suspended past its lease"),
            Cut => format!("{copy} is cut off from the controller past its lease"),
            ShortDelay => format!("{copy} gets its replies a little late, and is then cut off"),
            LongDelay => format!("{copy} gets its replies very late, and is then cut off"),
            Join => format!("{copy} is made to leave, and joins anew"),
            Drain => format!("{copy} is drained"),
            Restart => format!("{copy} gets SIGTERM, and is started again"),
            Kill => format!("{copy} is killed"),
            KillController => "the controller is killed".to_owned(),
        }
    }

    /// Of a copy that went on serving a shard after this fault had taken it away.
    pub fn likely_mistake(self) -> &'static str {
        match self {
            Suspend => {
                "its lease is checked by a timer, which fires late, or its deadline is counted from a renewal's reply. Count from \
                 before the renewal is sent, and compare the clock with that deadline on each request"
            }
            Cut | KillController => {
                "it serves past its deadline, which may be checked by a timer, or counted from a renewal's reply. Stop at 90% of the \
                 lease from before the renewal was sent, and check that on each request"
            }
            ShortDelay | LongDelay => {
                "its deadline is counted from a renewal's reply, or is checked by a timer. Count from before the renewal is sent, \
                 and check on each request"
            }
            Join | Drain | Restart | Kill => {
                "it lets a shard go while it still serves it. Stop admitting requests before acknowledging the release"
            }
        }
    }
}

pub const NO_GUARD: &str = "it has no guard. On each request, check that this copy holds the key's shard";
