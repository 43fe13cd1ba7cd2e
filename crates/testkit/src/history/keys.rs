//! Clients append unique tokens to a few keys, and read them. A key's text then shows every write, and its place.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use futures::future::join_all;
use porcupine_rs::Model;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::sleep;

use super::linearizable::{Clock, NEVER, Timed, is_linearizable};
use crate::{
    guarantee,
    redis::{ClusterClient, Value},
};

/// The impatient give up on a node that is stopped, so they write elsewhere and then come back to read from it.
const IMPATIENT: Duration = Duration::from_millis(150);

#[derive(Debug, Clone)]
enum Call {
    /// With the length that it replied, or `None` if its outcome is unknown.
    Append(String, Option<usize>),
    Get(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    /// Sends each write under `ONCE` until it has a reply, and once more after that.
    Once,
    Plain,
    Impatient,
    /// Impatient, only reads, and starts each time from any node.
    Wandering,
}

pub struct KeyHistory {
    keys: Vec<(String, RefCell<Vec<Timed<Call>>>)>,
    clock: Clock,
    is_over: Cell<bool>,
}

impl KeyHistory {
    /// `keys` must not exist yet.
    pub fn new(keys: impl IntoIterator<Item = String>) -> Self {
        let keys = keys.into_iter().map(|key| (key, RefCell::default())).collect();
        Self { keys, clock: Clock::default(), is_over: Cell::new(false) }
    }

    /// Runs five clients, each pausing for up to `pause` between calls, until [`KeyHistory::stop`].
    pub async fn run(&self, connect: impl Fn() -> ClusterClient, seed: u64, pause: Duration) {
        let habits = [Habit::Once, Habit::Once, Habit::Plain, Habit::Impatient, Habit::Wandering];
        let mut rng = SmallRng::seed_from_u64(seed);
        join_all(habits.map(|habit| self.client(connect(), habit, SmallRng::from_rng(&mut rng), pause)))
            .await;
    }

    pub fn stop(&self) {
        self.is_over.set(true);
    }

    /// How many calls were answered, and how many writes have an unknown outcome.
    pub fn counts(&self) -> (usize, usize) {
        let all = self.keys.iter().map(|(_, calls)| calls.borrow().len()).sum::<usize>();
        let unknown = |calls: &[Timed<Call>]| calls.iter().filter(|it| it.ended == NEVER).count();
        let unknown = self.keys.iter().map(|(_, calls)| unknown(&calls.borrow())).sum();
        (all - unknown, unknown)
    }

    fn record(&self, key: usize, began: i64, call: Call) {
        let ended = if matches!(call, Call::Append(_, None)) { NEVER } else { self.clock.tick() };
        self.keys[key].1.borrow_mut().push(Timed { call, began, ended });
    }

    async fn client(&self, mut redis: ClusterClient, habit: Habit, mut rng: SmallRng, pause: Duration) {
        let id = format!("{:x}", rng.random::<u32>());
        if matches!(habit, Habit::Impatient | Habit::Wandering) {
            redis.reply_timeout = IMPATIENT;
        }
        let mut repeatable = vec![None; self.keys.len()];
        for number in (1..).take_while(|_| !self.is_over.get()) {
            let key = rng.random_range(0..self.keys.len());
            let began = self.clock.tick();
            let name = self.keys[key].0.as_str();
            let token = format!("{id}.{number};");
            if habit == Habit::Wandering {
                redis.forget_routes();
            }
            if habit == Habit::Once {
                if let Some((command, first)) = repeatable[key].take() {
                    let again = redis.run(String::as_str(&command)).await;
                    guarantee!("ONCE runs once", again == first, "{command} gave {first:?}, then {again:?}");
                }
                let command = format!("ONCE {id}-{key} {number} APPEND {name} {token}");
                let reply = redis.run(&command).await;
                self.record(key, began, Call::Append(token, Some(length(&reply))));
                repeatable[key] = Some((command, reply));
            } else if habit == Habit::Wandering || rng.random() {
                match redis.try_call(name.as_bytes(), &["GET", name]).await {
                    Some(reply) if reply != "-CLUSTERDOWN" => {
                        self.record(key, began, Call::Get(text(&reply)))
                    }
                    _ => {}
                }
            } else {
                match redis.try_call(name.as_bytes(), &["APPEND", name, &token]).await {
                    Some(reply) if reply == "-CLUSTERDOWN" => {}
                    reply => self.record(key, began, Call::Append(token, reply.as_ref().map(length))),
                }
            }
            sleep(pause.mul_f64(rng.random())).await;
        }
    }

    /// Appends to every key and reads it, however long that takes.
    pub async fn touch_all(&self, redis: &mut ClusterClient) {
        for (key, (name, _)) in self.keys.iter().enumerate() {
            let began = self.clock.tick();
            let token = format!("last.{began};");
            let reply = redis.run(&format!("ONCE last-{name} {began} APPEND {name} {token}")).await;
            self.record(key, began, Call::Append(token, Some(length(&reply))));
            self.record(key, self.clock.tick(), Call::Get(text(&redis.run(&format!("GET {name}")).await)));
        }
    }

    /// Call it once the clients have stopped.
    pub async fn check(&self, redis: &mut ClusterClient) {
        self.touch_all(redis).await;
        for (name, calls) in &self.keys {
            guarantee!(
                "linearizable keys",
                holds(&calls.borrow()),
                "no order fits {name}: {:.2000}",
                format!("{calls:?}")
            );
        }
    }
}

fn length(reply: &Value) -> usize {
    reply.integer().unwrap_or_else(|| panic!("APPEND gave {reply:?}")) as usize
}

fn text(reply: &Value) -> String {
    assert_eq!(reply.error(), None, "GET failed");
    String::from_utf8_lossy(reply.bytes().unwrap_or_default()).into_owned()
}

/// The history must end with a read that began after every write.
fn holds(history: &[Timed<Call>]) -> bool {
    let Some(Timed { call: Call::Get(last), .. }) = history.last() else { return false };
    let mut end = 0;
    let ends: BTreeSet<_> =
        last.split_inclusive(';').map(|token| (token, (end += token.len(), end).1)).collect();
    // The last read shows where each unknown write went, which spares the checker from trying every place. One that
    // is not there can go after everything else, and is left out.
    let settled = history.iter().cloned().filter_map(|timed| match timed.call {
        Call::Append(token, None) => {
            let (_, end) = *ends.range((token.as_str(), 0)..=(token.as_str(), usize::MAX)).next()?;
            Some(Timed { call: Call::Append(token.clone(), Some(end)), ..timed })
        }
        _ => Some(timed),
    });
    is_linearizable::<Text>(settled)
}

#[derive(Clone)]
struct Text;

impl Model for Text {
    type State = String;
    type Op = Call;
    type Metadata = ();

    fn init() -> String {
        String::new()
    }

    fn step(text: &String, call: &Call) -> (bool, String) {
        match call {
            Call::Get(seen) => (seen == text, text.clone()),
            Call::Append(token, length) => {
                (*length == Some(text.len() + token.len()), format!("{text}{token}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_reads_and_lost_or_repeated_writes_are_caught() {
        let check = |outcome: Option<usize>, reads: &[&str]| {
            let append = Timed {
                call: Call::Append("x;".into(), outcome),
                began: 0,
                ended: outcome.map_or(NEVER, |_| 1),
            };
            let read = |(place, seen): (i64, &&str)| Timed {
                call: Call::Get(seen.to_string()),
                began: 2 * place,
                ended: 2 * place + 1,
            };
            holds(&[append].into_iter().chain((1..).zip(reads).map(read)).collect::<Vec<_>>())
        };
        assert!(check(Some(2), &["x;"]) && check(None, &["", "x;"]) && check(None, &[""]));
        assert!(!check(Some(2), &[""]) && !check(Some(2), &["", "x;"]));
        assert!(!check(None, &["x;x;"]) && !check(None, &["x;", ""]));
    }
}
