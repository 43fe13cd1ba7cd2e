//! Keyspace notifications. They are worked out from the records that a command replaced, so no command reports its own.

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;

use crate::{
    commands::args::word,
    data::{Replaced, Summary},
};

/// The letter of each class of event, and then `K` and `E` for the two kinds of channel.
const LETTERS: &str = "g$lshzxetdnKEm";
/// What `A` stands for.
const ALL: &str = "g$lshzxetd";

/// The setting `notify-keyspace-events`: a bit for each of [`LETTERS`].
#[derive(Clone, Copy)]
pub struct Classes(pub u32);

pub struct Event {
    class: char,
    name: String,
    database: u8,
    key: Bytes,
}

impl Classes {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let letters = str::from_utf8(text).ok()?.replace('A', ALL);
        letters.chars().try_fold(0, |bits, letter| Some(bits | 1 << LETTERS.find(letter)?)).map(Self)
    }

    fn has(self, letter: char) -> bool {
        LETTERS.find(letter).is_some_and(|place| self.0 >> place & 1 == 1)
    }

    pub fn is_on(self) -> bool {
        self.has('K') || self.has('E')
    }

    /// The channels and the messages that announce `event`.
    pub fn messages(
        self,
        Event { class, name, database, key }: Event,
    ) -> impl Iterator<Item = (Bytes, Bytes)> {
        let name = Bytes::from(name);
        let kinds = [('K', "keyspace", key.clone(), name.clone()), ('E', "keyevent", name, key)];
        kinds.into_iter().filter(move |it| self.has(class) && self.has(it.0)).map(
            move |(_, kind, topic, message)| {
                ([format!("__{kind}@{database}__:").as_bytes(), &topic].concat().into(), message)
            },
        )
    }
}

impl fmt::Display for Classes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&LETTERS.chars().filter(|&it| self.has(it)).collect::<String>().replace(ALL, "A"))
    }
}

/// The events of a command that made these changes. A sweep has no `args`.
pub fn of(args: &[Bytes], changes: Vec<Replaced>) -> Vec<Event> {
    // A command may replace one record several times.
    let (mut merged, mut places) = (Vec::<Replaced>::new(), BTreeMap::new());
    for change in changes {
        match *places.entry((change.database, change.key.clone())).or_insert(merged.len()) {
            place if place < merged.len() => merged[place].after = change.after,
            _ => merged.push(change),
        }
    }
    let command = args.first().map(|name| word(name)).unwrap_or_default();
    let mut events = Vec::new();
    for Replaced { database, key, before, has_expired, after } in merged {
        let mut add = |class, name: &str| {
            events.push(Event { class, name: name.to_owned(), database, key: key.clone() })
        };
        match before.filter(|_| has_expired) {
            Some(Summary { is_emptied: true, .. }) => {
                [('h', "hexpired"), ('g', "del")].into_iter().for_each(|it| add(it.0, it.1))
            }
            Some(_) => add('x', "expired"),
            None => {}
        }
        let before = before.filter(|_| !has_expired);
        let Some(Summary { class, .. }) = after.or(before) else { continue };
        if before.is_none() {
            add('n', "new");
        }
        let names = names(&command, args, &key, before, after);
        names.iter().for_each(|name| add(if is_generic(name) { 'g' } else { class }, name));
        if after.is_none() && !names.iter().any(|name| name.ends_with("_from")) {
            add('g', "del");
        }
    }
    events
}

fn is_generic(name: &str) -> bool {
    ["expire", "persist", "restore"].contains(&name) || name.ends_with("_from") || name.ends_with("_to")
}

/// What a command did to one key, apart from creating or deleting it. Most go by their own names.
fn names(
    command: &str,
    args: &[Bytes],
    key: &Bytes,
    before: Option<Summary>,
    after: Option<Summary>,
) -> Vec<String> {
    let has = |option: &str| args.iter().skip(2).any(|arg| arg.eq_ignore_ascii_case(option.as_bytes()));
    let is_among = |place: usize| args.get(place) == Some(key);
    let [old, new] = [before, after].map(|it| it.map_or(0, |it| it.deadline));
    let side = |place: usize, default| {
        args.get(place).filter(|_| command.ends_with("lmove")).map_or(default, |it| it[0] | 32) as char
    };
    let shrank = after.map_or(0, |it| it.len) < before.map_or(0, |it| it.len);
    let name = match command {
        "" => "hexpired",
        "rename" | "renamenx" | "move" => {
            return vec![format!(
                "{}_{}",
                command.trim_end_matches("nx"),
                if after.is_some() { "to" } else { "from" }
            )];
        }
        "lmove" | "blmove" | "rpoplpush" | "brpoplpush" => {
            let steps = [(2, format!("{}push", side(4, b'l'))), (1, format!("{}pop", side(3, b'r')))];
            return steps.into_iter().filter(|(place, _)| is_among(*place)).map(|(_, name)| name).collect();
        }
        "xgroup" => return vec![format!("xgroup-{}", word(&args[1]))],
        "xadd" if after.map(|it| it.len) <= before.map(|it| it.len) => {
            return vec!["xadd".into(), "xtrim".into()];
        }
        "xack" | "xclaim" | "xautoclaim" | "xreadgroup" => return Vec::new(),
        "smove" if is_among(1) => "srem",
        "smove" => "sadd",
        "blpop" | "brpop" | "bzpopmin" | "bzpopmax" => &command[1..],
        "lmpop" | "blmpop" => {
            if has("left") {
                "lpop"
            } else {
                "rpop"
            }
        }
        "zmpop" | "bzmpop" => {
            if has("min") {
                "zpopmin"
            } else {
                "zpopmax"
            }
        }
        "hgetdel" => "hdel",
        "hexpire" | "hpexpire" | "hexpireat" | "hpexpireat" | "hgetex" | "hsetex" if shrank => "hexpired",
        "hgetex" if has("persist") => "hpersist",
        "hexpire" | "hpexpire" | "hexpireat" | "hpexpireat" | "hgetex" => "hexpire",
        "hsetex" if ["ex", "px", "exat", "pxat"].into_iter().any(has) => {
            return vec!["hset".into(), "hexpire".into()];
        }
        "lpop" | "rpop" | "lrem" | "ltrim" | "spop" | "srem" | "hdel" | "zrem" | "zpopmin" | "zpopmax" => {
            command
        }
        _ if command.starts_with("zremrange") => command,
        // Any other that leaves no value has only deleted its key.
        _ if after.is_none() => return Vec::new(),
        "expire" | "pexpire" | "expireat" | "pexpireat" | "getex" => {
            if new == 0 {
                "persist"
            } else {
                "expire"
            }
        }
        "set" | "setex" | "psetex" | "msetex" if new != 0 && (new != old || !has("keepttl")) => {
            return vec!["set".into(), "expire".into()];
        }
        "setnx" | "getset" | "mset" | "msetnx" | "msetex" | "bitop" => "set",
        "incr" | "decr" | "decrby" => "incrby",
        "bitfield" => "setbit",
        "copy" => "copy_to",
        "sort" => "sortstore",
        "lpushx" | "rpushx" => &command[..5],
        "hmset" | "hsetnx" | "hsetex" => "hset",
        "zincrby" => "zincr",
        "zadd" if has("incr") => "zincr",
        "geoadd" => "zadd",
        "georadius" | "georadiusbymember" => "georadiusstore",
        "pfmerge" => "pfadd",
        _ => command,
    };
    vec![name.to_owned()]
}
