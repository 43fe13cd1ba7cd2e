//! Inflicts one fault after another, and waits after each for the service to recover.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use indicatif::ProgressBar;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_client::{Batch, Status};
use tokio::time::{Instant, sleep};

use super::{
    faults::Fault,
    judge::{COPIES, SHARDS, Time, Violation, copy_name},
    probe::{Connection, Prober},
    relay::Link,
    testbed::Testbed,
};
use crate::render::text::ranges;

const POLL: Duration = Duration::from_millis(10);
/// How long a copy is questioned just after it has lost its shards, on top of twice the time that it takes to answer.
const QUESTIONING: Duration = Duration::from_millis(300);
/// These are on top of a few leases. They only have to tell a hang from a slow machine.
const EFFECT_PATIENCE: Duration = Duration::from_secs(10);
const RECOVERY_PATIENCE: Duration = Duration::from_secs(40);
/// A copy that exits by itself is started again, as a supervisor would, but not sooner than this.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// A service whose copies exit this often before it has ever served is not going to.
const FALSE_STARTS: u32 = 9;

/// A fault, its victim, and when it began.
pub type Episode = (Fault, usize, Time);

pub enum Ending {
    /// The time is up.
    Finished,
    Violation(Violation),
    /// Each says how things stood.
    NeverServed(String),
    NotRecovered(String),
    /// It takes this long to answer, and an owner that was halted for so long would lose its lease.
    TooSlow(Duration),
}

pub struct Nemesis<'a> {
    pub testbed: &'a mut Testbed,
    pub prober: &'a Prober<'a>,
    pub lease: Duration,
    pub progress: &'a ProgressBar,
    pub episodes: Vec<Episode>,
    /// How often each fault was seen to take effect.
    pub effects: BTreeMap<Fault, u32>,
    pub exits: u32,
}

impl Nemesis<'_> {
    pub async fn run(&mut self, seed: u64, length: Duration) -> Result<Ending> {
        self.progress.set_message("starting the copies");
        if let Err(state) = self.recover().await? {
            return Ok(Ending::NeverServed(state));
        }
        let (mut rng, end) = (SmallRng::seed_from_u64(seed), Instant::now() + length);
        if self.questioning() > self.lease * 3 / 5 {
            return Ok(Ending::TooSlow((self.questioning() - QUESTIONING) / 2));
        }
        // One that has no guard shows it while all is calm.
        for copy in 0..COPIES {
            self.question(copy, &Vec::from_iter(0..SHARDS), Vec::new()).await;
        }
        for round in 0.. {
            for fault in Fault::round(round == 0, &mut rng) {
                if let Some(violation) = self.violation().await {
                    return Ok(Ending::Violation(violation));
                }
                if Instant::now() >= end {
                    return Ok(Ending::Finished);
                }
                let victim = rng.random_range(0..COPIES);
                self.progress.set_message(fault.describe(&copy_name(victim)));
                self.episodes.push((fault, victim, self.prober.now()));
                let took_effect = self.inflict(fault, victim).await?;
                *self.effects.entry(fault).or_default() += u32::from(took_effect);
                if let Err(state) = self.recover().await? {
                    return Ok(self.violation().await.map_or(Ending::NotRecovered(state), Ending::Violation));
                }
            }
        }
        unreachable!("the time runs out")
    }

    async fn violation(&self) -> Option<Violation> {
        let (judge, now) = (self.prober.judge, self.prober.now());
        until(RECOVERY_PATIENCE, || judge.borrow().has_weighed(now)).await;
        judge.borrow().violation
    }

    fn questioning(&self) -> Duration {
        QUESTIONING + 2 * self.prober.judge.borrow().fastest.unwrap_or_default()
    }

    /// Tells whether the fault was seen to take effect. It mends whatever it broke.
    async fn inflict(&mut self, fault: Fault, victim: usize) -> Result<bool> {
        let (name, shards) = (copy_name(victim), self.prober.judge.borrow().shards_of(victim));
        let disturbed = self.testbed.copies[victim].relay.disturbed();
        let took_effect = match fault {
            Fault::Suspend => {
                let reserved = self.prober.reserve(victim, shards.first().copied().unwrap_or(0)).await;
                let took_effect = self.suspend(victim).await && self.until_emptied(victim).await;
                // So that it does not hear of its loss before it has been asked.
                self.set_link(victim, Link { holds_requests: true, holds_replies: true, ..Link::default() });
                self.question(victim, &shards, reserved).await;
                took_effect
            }
            Fault::Cut | Fault::ShortDelay | Fault::LongDelay => {
                let share = match fault {
                    Fault::ShortDelay => 0.185,
                    Fault::LongDelay if self.effects.get(&fault).is_none_or(|times| times % 2 == 0) => 0.6,
                    Fault::LongDelay => 0.39,
                    _ => 0.0,
                };
                let link = Link { reply_delay: self.lease.mul_f64(share), ..Link::default() };
                self.set_link(victim, link);
                sleep(link.reply_delay * 2).await;
                // A delayed reply that is on its way still arrives.
                self.set_link(
                    victim,
                    Link { holds_requests: true, holds_replies: fault == Fault::Cut, ..link },
                );
                let took_effect = self.until_emptied(victim).await;
                self.question(victim, &shards, Vec::new()).await;
                took_effect && self.testbed.copies[victim].relay.disturbed() > disturbed
            }
            Fault::Join | Fault::Drain => {
                let batch = if fault == Fault::Join {
                    Batch::new().leave(&*name)
                } else {
                    Batch::new().update(&*name, None, Some(0))
                };
                let took_effect =
                    self.testbed.map.apply(batch).await.is_ok() && self.until_emptied(victim).await;
                self.question(victim, &shards, Vec::new()).await;
                if fault == Fault::Join {
                    self.testbed.copies[victim].program.start().await?;
                }
                took_effect
            }
            Fault::Restart => {
                let program = &mut self.testbed.copies[victim].program;
                program.terminate(Instant::now() + EFFECT_PATIENCE).await;
                program.start().await.map(|()| true)?
            }
            Fault::Kill => {
                self.testbed.copies[victim].program.kill().await;
                self.prober.judge.borrow_mut().halt(victim, self.prober.now());
                let took_effect = self.until_emptied(victim).await;
                self.prober.judge.borrow_mut().end_halt(victim, self.prober.now());
                self.testbed.copies[victim].program.start().await.map(|()| took_effect)?
            }
            Fault::KillController => {
                self.testbed.controller.kill().await;
                sleep(self.lease.mul_f64(1.1)).await;
                self.testbed.controller.start().await.map(|()| true)?
            }
        };
        self.set_link(victim, Link::default());
        Ok(took_effect && !shards.is_empty())
    }

    fn set_link(&self, copy: usize, link: Link) {
        self.testbed.copies[copy].relay.link.send_replace(link);
    }

    async fn suspend(&self, copy: usize) -> bool {
        let has_stopped = self.testbed.copies[copy].program.suspend().await;
        if has_stopped {
            self.prober.judge.borrow_mut().halt(copy, self.prober.now());
        }
        has_stopped
    }

    fn resume(&self, copy: usize) {
        self.prober.judge.borrow_mut().end_halt(copy, self.prober.now());
        self.testbed.copies[copy].program.resume();
    }

    /// Asks a copy for `shards`, and wakes it once the requests are waiting for it. The others are halted meanwhile, so
    /// that an answer can only be its own.
    async fn question(&self, copy: usize, shards: &[usize], reserved: Vec<Connection>) {
        let others = (0..COPIES).filter(|&other| other != copy);
        for other in others.clone() {
            self.suspend(other).await;
        }
        let waking = async {
            sleep(2 * POLL).await;
            self.resume(copy);
            // Its last answer must be followed by a reading of the routes before it can get a shard back.
            sleep(QUESTIONING / 2).await;
        };
        tokio::join!(self.prober.burst(copy, shards, reserved, self.questioning()), waking);
        others.for_each(|other| self.resume(other));
    }

    /// Tells whether other copies came to hold all of its shards.
    async fn until_emptied(&self, copy: usize) -> bool {
        let judge = self.prober.judge;
        until(3 * self.lease + EFFECT_PATIENCE, || judge.borrow().shards_of(copy).is_empty()).await
    }

    /// Waits until each copy has its share and has served it. The inner error says how things stand instead.
    async fn recover(&mut self) -> Result<Result<(), String>> {
        let (since, deadline) = (self.prober.now(), Instant::now() + 3 * self.lease + RECOVERY_PATIENCE);
        loop {
            let status = self.testbed.map.status().await?;
            let unserved = self.prober.judge.borrow().unserved(since);
            let has_share = |copy| self.prober.judge.borrow().shards_of(copy).len() == SHARDS / COPIES;
            if status.settled && unserved.is_empty() && (0..COPIES).all(has_share) {
                return Ok(Ok(()));
            }
            if Instant::now() >= deadline || self.episodes.is_empty() && self.exits >= FALSE_STARTS {
                return Ok(Err(describe(&status, &unserved)));
            }
            // The drill has drained it, or has made it die so often that it would have to wait for its share.
            let weight = status.groups.iter().map(|it| it.weight).fold(1, u32::max);
            for group in status.groups.iter().filter(|it| it.weight == 0) {
                self.testbed.map.apply(Batch::new().update(&*group.name, None, Some(weight))).await.ok();
            }
            for copy in &mut self.testbed.copies {
                if copy.program.has_exited() && copy.program.started_at.elapsed() > RESTART_PAUSE {
                    self.exits += 1;
                    // The last one's words are kept, to say why.
                    if !self.episodes.is_empty() || self.exits + (COPIES as u32) <= FALSE_STARTS {
                        copy.program.start().await?;
                    }
                }
            }
            sleep(4 * POLL).await;
        }
    }
}

/// Tells whether it came to hold within `limit`.
async fn until(limit: Duration, holds: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !holds() && Instant::now() < deadline {
        sleep(POLL).await;
    }
    holds()
}

fn describe(status: &Status, unserved: &[u32]) -> String {
    let is_there = |name: &String| status.groups.iter().any(|it| *it.name == **name && it.held > 0);
    let absent: Vec<_> = (0..COPIES).map(copy_name).filter(|name| !is_there(name)).collect();
    let absent = (!absent.is_empty()).then(|| format!("No shard is held by {}. ", absent.join(", ")));
    let unserved =
        (!unserved.is_empty()).then(|| format!("No holder answered 2xx for shards {}. ", ranges(unserved)));
    format!(
        "{}{}The controller says: {}",
        absent.unwrap_or_default(),
        unserved.unwrap_or_default(),
        status.verdict
    )
}
