//! Clients take, renew and look at a lock with a short TTL, with commands, scripts and transactions.
//!
//! Clocks may be wrong, so the lock may expire at any moment. But once anyone has seen it gone, it is gone.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures::future::join_all;
use porcupine_rs::Model;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::sleep;

use super::linearizable::{Clock, Timed, is_linearizable};
use crate::{guarantee, redis::ClusterClient};

const CLIENTS: u64 = 3;
const KEY: &str = "{lock}";
const RENEW: &str =
    "return redis.call('get', KEYS[1]) == ARGV[1] and redis.call('pexpire', KEYS[1], ARGV[2]) or 0";

/// What a client sets the lock to. None is used twice.
type Token = u64;

#[derive(Debug, Clone)]
enum Call {
    /// Each with whether it succeeded.
    Take(Token, bool),
    Renew(Token, bool),
    Read(Option<Token>),
}

#[derive(Default)]
pub struct LeaseHistory {
    calls: RefCell<Vec<Timed<Call>>>,
    clock: Clock,
    is_over: Cell<bool>,
}

impl LeaseHistory {
    /// Runs the clients, each pausing for up to `pause` between calls, until [`LeaseHistory::stop`].
    pub async fn run(&self, connect: impl Fn() -> ClusterClient, seed: u64, pause: Duration) {
        let mut rng = SmallRng::seed_from_u64(seed);
        join_all((0..CLIENTS).map(|id| self.client(connect(), id, SmallRng::from_rng(&mut rng), pause)))
            .await;
    }

    pub fn stop(&self) {
        self.is_over.set(true);
    }

    async fn client(&self, mut redis: ClusterClient, id: u64, mut rng: SmallRng, pause: Duration) {
        let (client, ttl, mut own) = (format!("lock-{id}"), pause.as_millis().max(1).to_string(), None);
        for number in (1..).take_while(|_| !self.is_over.get()) {
            let (began, token) = (self.clock.tick(), own.unwrap_or(number * CLIENTS + id));
            let (number, text) = (number.to_string(), token.to_string());
            let once = |command: &[&str]| -> Vec<String> {
                ["ONCE", &client, &number].iter().chain(command).map(|&word| word.to_owned()).collect()
            };
            let (key, choice) = (KEY.as_bytes(), rng.random_range(0..4));
            let reply = match (choice, own) {
                (0, _) => redis.call(&["GET", KEY]).await,
                // It changes nothing, and runs among the writes all the same.
                (1, _) => {
                    redis.call_all(key, &[&["MULTI"], &["DEL", "{lock}none"], &["GET", KEY], &["EXEC"]]).await
                }
                (_, None) => redis.call_on(key, &once(&["SET", KEY, &text, "NX", "PX", &ttl])).await,
                (_, Some(_)) => redis.call_on(key, &once(&["EVAL", RENEW, "1", KEY, &text, &ttl])).await,
            };
            assert_eq!(reply.error(), None, "a call on the lock failed");
            let call = match (choice, own) {
                (0 | 1, _) => {
                    let seen = reply.items().last().unwrap_or(&reply).bytes();
                    Call::Read(seen.and_then(|it| String::from_utf8_lossy(it).parse().ok()))
                }
                (_, None) => Call::Take(token, reply.is_ok()),
                (_, Some(_)) => Call::Renew(token, reply.integer() == Some(1)),
            };
            if let Call::Take(_, holds) | Call::Renew(_, holds) = call {
                own = holds.then_some(token);
            }
            self.calls.borrow_mut().push(Timed { call, began, ended: self.clock.tick() });
            sleep(pause.mul_f64(rng.random())).await;
        }
    }

    /// Call it once the clients have stopped. Gives the number of calls.
    pub fn check(&self) -> usize {
        let calls = self.calls.borrow();
        let holds = is_linearizable::<Lock>(calls.iter().cloned());
        guarantee!("linearizable expiry", holds, "no order fits: {:.3000}", format!("{calls:?}"));
        calls.len()
    }
}

#[derive(Clone)]
struct Lock;

impl Model for Lock {
    /// The last holder, unless the lock was seen to have expired since.
    type State = Option<Token>;
    type Op = Call;
    type Metadata = ();

    fn init() -> Option<Token> {
        None
    }

    fn step(&holder: &Option<Token>, call: &Call) -> (bool, Option<Token>) {
        match *call {
            Call::Take(token, true) => (true, Some(token)),
            Call::Take(_, false) => (holder.is_some(), holder),
            Call::Renew(token, true) | Call::Read(Some(token)) => (holder == Some(token), holder),
            Call::Renew(token, false) => (true, holder.filter(|&it| it != token)),
            Call::Read(None) => (true, None),
        }
    }
}

#[test]
fn a_lock_that_comes_back_or_has_two_holders_is_caught() {
    use Call::*;
    let holds = |calls: &[Call]| {
        let timed = |(at, call): (i64, &Call)| Timed { call: call.clone(), began: 2 * at, ended: 2 * at + 1 };
        is_linearizable::<Lock>((0..).zip(calls).map(timed))
    };
    assert!(holds(&[
        Take(1, true),
        Take(2, false),
        Renew(1, true),
        Read(None),
        Renew(1, false),
        Take(3, true)
    ]));
    assert!(!holds(&[Take(1, true), Read(None), Renew(1, true)]));
    assert!(!holds(&[Take(1, true), Take(2, true), Read(Some(1))]));
}
