//! When two replies count as the same.

use shardwright_testkit::Value;

/// Their replies are random, or describe how a value is kept. Only the shapes are compared.
const UNPREDICTABLE: [&str; 10] = [
    "dump",
    "hrandfield",
    "memory",
    "object",
    "randomkey",
    "spop",
    "srandmember",
    "time",
    "xadd *",
    "zrandmember",
];
/// Facts of XINFO that are times, or are about Valkey's own trees.
const OWN_FACTS: [&str; 6] =
    ["radix-tree-keys", "radix-tree-nodes", "idle", "inactive", "seen-time", "active-time"];

/// After it the two servers have different values in its key.
pub fn changes_at_random(command: &str) -> bool {
    matches!(command, "spop" | "xadd *")
}

/// Equal, but for what has no order, for chance, and for the time that passed between the two calls.
pub fn agree(command: &str, ours: &Value, theirs: &Value) -> bool {
    match (command, ours.integer().zip(theirs.integer())) {
        ("ttl" | "expiretime", Some((ours @ 0.., theirs @ 0..))) => ours.abs_diff(theirs) <= 5,
        ("pttl" | "pexpiretime", Some((ours @ 0.., theirs @ 0..))) => ours.abs_diff(theirs) <= 5000,
        ("httl" | "hpttl" | "hexpiretime" | "hpexpiretime", _)
            if ours.items().len() == theirs.items().len() && !ours.items().is_empty() =>
        {
            ours.items().iter().zip(theirs.items()).all(|(ours, theirs)| agree(&command[1..], ours, theirs))
        }
        _ => normal(command, ours) == normal(command, theirs),
    }
}

fn normal(command: &str, reply: &Value) -> Value {
    let with = |marker: &u8, items: Vec<Value>| Value::Items(*marker, items);
    match (command, reply) {
        _ if UNPREDICTABLE.contains(&command) => shape(reply),
        ("keys" | "smembers" | "sunion" | "sinter" | "sdiff", _) => sorted(reply),
        ("scan" | "sscan", Value::Items(marker, parts)) => with(marker, parts.iter().map(sorted).collect()),
        // Valkey writes some scores with more digits, but they are the same numbers.
        ("zscan", _) => normal("scan", &with_numbers_as(reply, |score| score.to_string())),
        // A hash with deadlines has no order in Valkey.
        ("hgetall E", Value::Items(marker, items)) => {
            sorted(&with(marker, items.chunks(2).map(|it| with(marker, it.into())).collect()))
        }
        // It writes a coordinate with more digits than it has.
        _ if command.starts_with("geo") => with_numbers_as(reply, |number| format!("{number:.12}")),
        ("xinfo", _) => without_own_facts(reply),
        // In the long form, the third field of each entry is how long it has been idle.
        ("xpending", Value::Items(marker, entries))
            if entries.iter().all(|entry| entry.items().len() == 4) =>
        {
            with(
                marker,
                entries
                    .iter()
                    .flat_map(|entry| [0, 1, 3].map(|field| entry.items()[field].clone()))
                    .collect(),
            )
        }
        _ => reply.clone(),
    }
}

fn with_numbers_as(reply: &Value, write: fn(f64) -> String) -> Value {
    let rewrite = |text: &[u8]| str::from_utf8(text).ok()?.parse().ok().map(write);
    match reply {
        Value::Items(marker, items) => {
            Value::Items(*marker, items.iter().map(|it| with_numbers_as(it, write)).collect())
        }
        Value::Blob(marker, text) if let Some(text) = rewrite(text) => Value::Line(*marker, text),
        Value::Line(b',', text) if let Some(text) = rewrite(text.as_bytes()) => Value::Line(b',', text),
        _ => reply.clone(),
    }
}

fn sorted(reply: &Value) -> Value {
    let mut reply = reply.clone();
    if let Value::Items(_, items) = &mut reply {
        items.sort();
    }
    reply
}

fn shape(reply: &Value) -> Value {
    match reply {
        Value::Items(marker, items) => Value::Items(*marker, items.iter().map(shape).collect()),
        Value::Blob(marker, _) | Value::Line(marker @ (b':' | b','), _) => {
            Value::Line(*marker, String::new())
        }
        Value::Line(..) => reply.clone(),
    }
}

fn without_own_facts(reply: &Value) -> Value {
    const YEAR_2020_MS: i64 = 1_577_836_800_000;
    match reply {
        Value::Items(marker, items) => {
            let follows_own = |place: usize| {
                place > 0 && OWN_FACTS.iter().any(|name| items[place - 1].bytes() == Some(name.as_bytes()))
            };
            let kept = |(place, item)| if follows_own(place) { shape(item) } else { without_own_facts(item) };
            Value::Items(*marker, items.iter().enumerate().map(kept).collect())
        }
        _ if reply.integer() > Some(YEAR_2020_MS) => shape(reply),
        _ => reply.clone(),
    }
}
