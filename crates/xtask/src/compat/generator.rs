//! Random commands: mostly well formed, on few keys, with edge values and mistakes mixed in.
//!
//! Deadlines are either long past or far off, so that the two servers' clocks do not matter.

use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};

/// A capital letter stands for a random argument of that kind. After `|` come options, of which some are added.
const SHAPES: &[&str] = &[
    "get K",
    "set K V",
    "set K V",
    "set K I",
    "set K F",
    "set K V | nx,xx,get,keepttl,ex T,px T,exat A,pxat A,ifeq V",
    "append K V",
    "setnx K V",
    "setex K T V",
    "psetex K T V",
    "getset K V",
    "getdel K",
    "getex K | persist,ex T,px T,exat A,pxat A,nx",
    "mget K K K",
    "mset K V K V",
    "msetnx K V K V",
    "strlen K",
    "getrange K I I",
    "setrange K O V",
    "delifeq K V",
    "getbit K O",
    "getbit K I",
    "setbit K O 1",
    "setbit K O I",
    "incr K",
    "decr K",
    "incrby K I",
    "decrby K I",
    "incrbyfloat K F",
    "del K K",
    "unlink K",
    "exists K K",
    "type K",
    "rename K K",
    "renamenx K K",
    "keys G",
    "dbsize",
    "scan 0 count 1000 | match G,type hash,type string,type what,count 0,novalues",
    "expire K T",
    "pexpire K T",
    "expireat K A | nx,xx",
    "pexpireat K A | nx,xx",
    "pexpireat K A | gt,lt,nx,xx,soon",
    "ttl K",
    "pttl K",
    "expiretime K",
    "pexpiretime K",
    "persist K",
    "hset K H V",
    "hset K H I H F",
    "hmset K H V",
    "hsetnx K H V",
    "hget K H",
    "hmget K H H",
    "hdel K H H",
    "hgetall K",
    "hkeys K",
    "hvals K",
    "hlen K",
    "hexists K H",
    "hstrlen K H",
    "hincrby K H I",
    "hincrbyfloat K H F",
    "hscan K 0 | match G,count 500,count I,novalues,type hash",
    "hscan K x",
    "multi",
    "exec",
    "exec",
    "exec",
    "discard",
    "watch K",
    "unwatch",
    "ping",
    "ping V",
    "echo V",
    "select I",
    "cluster keyslot V",
    "client setname H",
    "client getname",
    "client setinfo lib-name V",
    "nosuch V",
    "mget K other",
    "auth V",
    "readwrite",
];

fn choices(kind: &str) -> Option<&'static [&'static str]> {
    Some(match kind {
        "K" => &["{t}a", "{t}b", "{t}c", "{t}d", "{t}", "{t}a b"],
        "H" => &["f", "g", "h", "", "a b"],
        "V" => &["", "v", "value", "12", "-1", " 1", "a\r\nb\0", "LONG", "1.5"],
        "I" => &[
            "0",
            "1",
            "-1",
            "2",
            "-3",
            "7",
            "5000",
            "-100",
            "9223372036854775807",
            "-9223372036854775808",
            "01",
            "+1",
            "1.0",
            "",
        ],
        "F" => &[
            "0.1",
            "-0.25",
            "1e3",
            "3.0e-5",
            "1e30",
            "-0",
            ".5",
            "5.",
            "inf",
            "nan",
            "1e5000",
            "0x1p4",
            "1 ",
            "",
            "12345678.9012345678",
        ],
        "O" => &["0", "1", "9", "4095", "16383", "20000", "-1", "x", "16777217"],
        "T" => &["100000000", "200000000", "0", "-5", "x", "9223372036854775807"],
        "A" => {
            &["4102444800000", "4102444801000", "4202444800000", "1", "0", "-1", "x", "9223372036854775807"]
        }
        "G" => &["*", "{t}?", "*[a-c]", "*[^a]", "?", "f*", "\\{t}*", "[", "*a*b"],
        _ => return None,
    })
}

pub fn command(rng: &mut SmallRng) -> Vec<Vec<u8>> {
    let shape = if rng.random_ratio(1, 2000) {
        "flushall | sync,async,now"
    } else {
        SHAPES[rng.random_range(0..SHAPES.len())]
    };
    let (fixed, options) = shape.split_once(" | ").unwrap_or((shape, ""));
    let options: Vec<_> = options.split(',').filter(|option| !option.is_empty()).collect();
    let added: Vec<_> = (0..rng.random_range(0..4)).filter_map(|_| options.choose(rng).copied()).collect();
    let words = [fixed].into_iter().chain(added).flat_map(|part| part.split(' '));
    let mut args: Vec<_> = words
        .map(|word| match choices(word).and_then(|choices| choices.choose(rng).copied()) {
            Some("LONG") => (0..rng.random_range(4000..20_000)).map(|n| b'a' + (n % 23) as u8).collect(),
            Some(chosen) => chosen.into(),
            None if rng.random() => word.to_ascii_uppercase().into(),
            None => word.into(),
        })
        .collect();
    match rng.random_range(0..40) {
        0 if args.len() > 1 => drop(args.pop()),
        1 => args.push(b"{t}extra".into()),
        _ => {}
    }
    args
}
