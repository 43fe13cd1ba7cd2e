//! What takes two connections: blocking, and pub/sub.

use anyhow::{Context, Result};
use shardwright_testkit::{Connection, Value, eventually};

/// In each step the first connection (1) or the second (2) sends a command, and so many replies are then read from each.
/// A command with no reply yet is waited for until it has blocked.
const DIALOGUES: &[&[(u8, &str, [u8; 2])]] = &[
    &[(1, "blpop {t}a {t}b 0", [0, 0]), (2, "rpush {t}b x y", [1, 1])],
    &[
        (1, "brpop {t}a 0", [0, 0]),
        (2, "set {t}a v", [0, 1]),
        (2, "del {t}a", [0, 1]),
        (2, "lpush {t}a x", [1, 1]),
    ],
    &[
        (2, "set {t}b v", [0, 1]),
        (1, "blmove {t}a {t}b left left 0", [0, 0]),
        (2, "lpush {t}a x", [1, 1]),
        (2, "llen {t}a", [0, 1]),
    ],
    &[(1, "brpoplpush {t}a {t}b 0", [0, 0]), (2, "rpush {t}c x", [0, 1]), (2, "rename {t}c {t}a", [1, 1])],
    &[(1, "blmpop 0 1 {t}a right count 2", [0, 0]), (2, "rpush {t}a x y z", [1, 1])],
    &[(1, "bzpopmax {t}a 0", [0, 0]), (2, "zadd {t}a 1 x 2 y", [1, 1])],
    &[
        (1, "bzmpop 0 1 {t}a min", [0, 0]),
        (2, "eval return(redis.call('zadd',KEYS[1],1,'x')) 1 {t}a", [1, 1]),
    ],
    &[
        (2, "xadd {t}a 1 f v", [0, 1]),
        (1, "xread block 0 streams {t}a $", [0, 0]),
        (2, "xadd {t}a 2 f v", [1, 1]),
    ],
    &[
        (2, "xgroup create {t}a g $ mkstream", [0, 1]),
        (1, "xreadgroup group g c block 0 streams {t}a >", [0, 0]),
        (2, "xadd {t}a 1 f v", [1, 1]),
        (1, "xreadgroup group g c block 0 streams {t}a >", [0, 0]),
        (2, "xgroup destroy {t}a g", [1, 1]),
    ],
    &[
        (1, "xgroup create {t}a g 0 mkstream", [1, 0]),
        (1, "xclaim {t}a g c 0 1 lastid 9 lastid 2", [1, 0]),
        (1, "xreadgroup group g c block 0 streams {t}a >", [0, 0]),
        (2, "xadd {t}a 3 f v", [1, 1]),
    ],
    &[(1, "bitcount {t}a 0 x y", [1, 0]), (1, "function load a\n b", [1, 0])],
    &[
        (1, "watch {t}a", [1, 0]),
        (2, "flushall", [0, 1]),
        (1, "multi", [1, 0]),
        (1, "get {t}a", [1, 0]),
        (1, "exec", [1, 0]),
    ],
    &[
        (1, "xadd {t}a 1 f v", [1, 0]),
        (1, "watch {t}a", [1, 0]),
        (2, "xgroup create {t}a g 0", [0, 1]),
        (1, "xreadgroup group g c streams {t}a >", [1, 0]),
        (2, "xclaim {t}a g d 0 1 justid", [0, 1]),
        (2, "xsetid {t}a 5", [0, 1]),
        (1, "multi", [1, 0]),
        (1, "xack {t}a g 1", [1, 0]),
        (1, "exec", [1, 0]),
        (1, "watch {t}a", [1, 0]),
        (2, "xadd {t}a maxlen 1 6 f v", [0, 1]),
        (1, "multi", [1, 0]),
        (1, "xlen {t}a", [1, 0]),
        (1, "exec", [1, 0]),
    ],
    &[
        (1, "subscribe a b a", [3, 0]),
        (1, "psubscribe a*", [1, 0]),
        (2, "publish a hello", [2, 1]),
        (2, "pubsub numsub a c", [0, 1]),
        (2, "pubsub channels b*", [0, 1]),
        (2, "pubsub numpat", [0, 1]),
        (1, "ping", [1, 0]),
        (1, "get {t}a", [1, 0]),
        (2, "multi", [0, 1]),
        (2, "publish b queued", [0, 1]),
        (2, "exec", [1, 1]),
        (1, "unsubscribe a b c", [3, 0]),
        (1, "punsubscribe", [1, 0]),
        (1, "unsubscribe", [1, 0]),
    ],
    &[
        (2, "config set notify-keyspace-events EAn", [0, 1]),
        (1, "psubscribe __keyevent@*", [1, 0]),
        (2, "set {t}a 1 ex 100", [3, 1]),
        (2, "incr {t}a", [1, 1]),
        (2, "persist {t}a", [1, 1]),
        (2, "del {t}a {t}b", [1, 1]),
        (2, "rpush {t}a x", [2, 1]),
        (2, "lmove {t}a {t}b left right", [4, 1]),
        (2, "rpop {t}b", [2, 1]),
        (2, "hmset {t}a f v", [2, 1]),
        (2, "hexpire {t}a 100 fields 1 f", [1, 1]),
        (2, "zincrby {t}b 1 m", [2, 1]),
        (2, "pexpire {t}b 20", [2, 1]),
        (2, "config set notify-keyspace-events K", [0, 1]),
        (2, "config get notify-keyspace-events", [0, 1]),
        (1, "punsubscribe", [1, 0]),
    ],
    &[
        (1, "ssubscribe {t}a", [1, 0]),
        (2, "spublish {t}a hello", [1, 1]),
        (2, "pubsub shardchannels", [0, 1]),
        (2, "pubsub shardnumsub {t}a", [0, 1]),
        (1, "sunsubscribe", [1, 0]),
        (1, "subscribe a", [1, 0]),
        (1, "reset", [1, 0]),
        (2, "publish a unheard", [0, 1]),
    ],
];

/// These need RESP3.
const TRACKING: &[&[(u8, &str, [u8; 2])]] = &[
    &[
        (1, "client tracking on", [1, 0]),
        (1, "mget {t}a {t}b", [1, 0]),
        (2, "set {t}a 1", [1, 1]),
        (2, "set {t}a 2", [0, 1]),
        (1, "set {t}b 1", [2, 0]),
        (1, "client tracking off", [1, 0]),
    ],
    &[
        (1, "client tracking on optin", [1, 0]),
        (1, "get {t}a", [1, 0]),
        (1, "client caching yes", [1, 0]),
        (1, "client trackinginfo", [1, 0]),
        (1, "multi", [1, 0]),
        (1, "get {t}b", [1, 0]),
        (1, "exec", [1, 0]),
        (2, "mset {t}a 1 {t}b 1", [1, 1]),
        (1, "client tracking off", [1, 0]),
    ],
    &[
        (1, "client tracking on bcast prefix {t}a", [1, 0]),
        (2, "set {t}b 1", [0, 1]),
        (2, "set {t}ab 1 px 100", [2, 1]),
        (1, "client tracking off", [1, 0]),
    ],
];

pub fn commands() -> impl Iterator<Item = &'static str> {
    DIALOGUES.iter().copied().flatten().map(|(_, command, _)| *command)
}

/// Each command, with the replies that followed it.
pub async fn play(
    mut connections: [Connection; 2],
    protocol: u64,
) -> Result<Vec<(&'static str, Vec<Value>)>> {
    let mut transcript = Vec::new();
    for dialogue in TRACKING.iter().filter(|_| protocol == 3).chain(DIALOGUES) {
        connections[1].run("FLUSHALL").await;
        for &(sender, command, counts) in *dialogue {
            connections[usize::from(sender) - 1].send(&[command.split(' ').collect::<Vec<_>>()]).await?;
            let mut replies = Vec::new();
            for (connection, count) in connections.iter_mut().zip(counts) {
                for _ in 0..count {
                    let reply =
                        tokio::time::timeout(std::time::Duration::from_secs(20), connection.receive()).await;
                    replies
                        .push(reply.with_context(|| format!("too few replies to {command}: {replies:?}"))??);
                }
            }
            if replies.is_empty() {
                let is_blocked = async || {
                    String::from_utf8_lossy(connections[1].run("INFO clients").await.bytes()?)
                        .find("blocked_clients:1")
                };
                eventually("the command has blocked", is_blocked).await;
            }
            transcript.push((command, replies));
        }
    }
    Ok(transcript)
}
