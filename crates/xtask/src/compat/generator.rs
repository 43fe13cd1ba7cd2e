//! Random commands: mostly well formed, on few keys, with edge values and mistakes mixed in.
//!
//! Deadlines are either long past or far off, so that the two servers' clocks do not matter.

use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};

use super::{scripts::SCRIPTS, shapes::SHAPES};

/// They empty everything, so they are rare.
const FLUSHES: [&str; 2] = ["flushall | sync,async,now", "flushdb"];
/// The kinds of key that are meant for one type. Now and then any key takes their place.
const TYPED_KEYS: [&str; 4] = ["L", "S", "Z", "X"];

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
        "O" => &["0", "1", "9", "4095", "16383", "20000", "-1", "x", "2097153", "4294967296"],
        "T" => &["100000000", "200000000", "0", "-5", "x", "9223372036854775807"],
        "A" => {
            &["4102444800000", "4102444801000", "4202444800000", "1", "0", "-1", "x", "9223372036854775807"]
        }
        "G" => &["*", "{t}?", "*[a-c]", "*[^a]", "?", "f*", "\\{t}*", "[", "*a*b"],
        "L" => &["{t}l1", "{t}l2"],
        "S" => &["{t}s1", "{t}s2", "{t}s3"],
        "Z" => &["{t}z1", "{t}z2", "{t}z3"],
        "X" => &["{t}x1", "{t}x2"],
        // A range of members has a meaning only if they all have one score.
        "LEX" => &["{t}lex"],
        "M" => &["a", "b", "c", "d", "ab", "", "a\x01", "1", "2.5"],
        "N" => &["0", "1", "1", "2", "3", "5", "-1", "-2"],
        // A negative offset gives nothing, but Valkey keeps to that only while a set has its compact form, as LEX does.
        "SKIP" => &["0", "1", "1", "2", "5"],
        "C" => &["0", "1", "-1", "1.5", "0.1", "1e17", "3e-7", "inf", "-inf", "nan", "x"],
        "B" => &["-inf", "+inf", "0", "(0", "1", "(1", "2.5", "(5", "(", "x"],
        "W" => &["-", "+", "[a", "(a", "[ab", "(c", "[", "a"],
        "P" => &["0.001", "0.001", "0.001", "-1", "x"],
        "D" => &[
            "0",
            "0-1",
            "1",
            "2",
            "3-0",
            "4",
            "5-1",
            "6",
            "7-*",
            "9",
            "x",
            "18446744073709551615-18446744073709551615",
        ],
        "R" => &["-", "+", "-", "+", "2", "(2-0", "5", "(7", "(-", "x"],
        "FROM" => &["$", "0", "0", "2", "5-0", "+", ">"],
        "U" => &["g1", "g1", "g2"],
        "Y" => &["c1", "c2"],
        "SIDE" => &["left", "right", "LEFT", "RIGHT", "up"],
        "END" => &["min", "max", "MIN", "left"],
        "WHERE" => &["before", "after", "BEFORE", "at"],
        "FLAG" => &["nx", "xx", "gt", "lt", "ch", "incr"],
        "BIT" => &["0", "1", "0", "1", "2"],
        "OP" => &["and", "or", "xor", "not", "nor"],
        "TYPE" => &["u1", "u8", "i5", "i16", "u63", "i64", "u64", "x"],
        // Without the lowest integer, which Valkey saturates to a field's highest value.
        "OPERAND" => &["0", "1", "-1", "7", "5000", "-100", "9223372036854775807", "+1", ""],
        "AT" => &["0", "3", "#1", "#2", "100", "-1"],
        "SHA" => {
            &["930269f31393d0be681588b6ab08dccee7d6bb67", "930269F31393D0BE681588B6AB08DCCEE7D6BB67", "abc"]
        }
        "LUA" => SCRIPTS,
        "E" => &["{t}e1", "{t}e2"],
        "FNX" => &["fnx", "fxx", "nx", "xx"],
        "EXPIRY" => &["exat", "pxat", "PXAT"],
        "WHEN" => &["nx", "xx", "gt", "lt"],
        "HLL" => &["{t}p1", "{t}p2", "{t}p1", "{t}p2", "{t}l1"],
        "GEO" => &["{t}g1", "{t}g1", "{t}g1", "{t}g1", "{t}l1"],
        "UNIT" => &["km", "KM", "mi", "m", "ft", "km", "yd"],
        "FAR" => &["0", "100", "200", "2000", "9000", "-1", "x"],
        "ORDER" => &["asc", "desc"],
        "NAME" => &["f", "F", "g", "none"],
        "LIBRARY" => &[
            "#!lua name=l\nredis.register_function('f', function(keys, args) return redis.call('set', keys[1], args[1]) end)",
            "#!lua name=l\nredis.register_function{function_name='g', callback=function(keys) return keys end, flags={'no-writes'}}",
            "#!lua name=l\nredis.register_function('f', function() error('no') end)",
            "#!lua name=l\nreturn 1",
            "#!lua name=a-b\nreturn (",
            "#!lua\n",
            "return 1",
        ],
        _ => return None,
    })
}

pub fn shapes() -> impl Iterator<Item = &'static str> {
    SHAPES.iter().copied().chain(FLUSHES)
}

pub struct Generator {
    rng: SmallRng,
    /// Stream ids mostly rise, and start again from the low ones that other commands name.
    last_id: u32,
}

impl Generator {
    pub fn new(rng: SmallRng) -> Self {
        Self { rng, last_id: 0 }
    }

    pub fn command(&mut self) -> Vec<Vec<u8>> {
        let rng = &mut self.rng;
        let shapes = if rng.random_ratio(1, 1000) { &FLUSHES } else { SHAPES };
        let shape = shapes[rng.random_range(0..shapes.len())];
        let (fixed, options) = shape.split_once(" | ").unwrap_or((shape, ""));
        let options: Vec<_> = options.split(',').filter(|option| !option.is_empty()).collect();
        let added: Vec<_> =
            (0..rng.random_range(0..4)).filter_map(|_| options.choose(rng).copied()).collect();
        let mut args: Vec<_> = [fixed]
            .into_iter()
            .chain(added)
            .flat_map(|part| part.split(' '))
            .map(|word| self.argument(word))
            .collect();
        match self.rng.random_range(0..40) {
            // Without its last argument, a blocking command could take a key for a timeout of zero.
            0 if args.len() > 1 && !shape.contains(" P") => drop(args.pop()),
            1 => args.push(b"{t}extra".into()),
            _ => {}
        }
        args
    }

    fn argument(&mut self, mut word: &str) -> Vec<u8> {
        let rng = &mut self.rng;
        if TYPED_KEYS.contains(&word) && rng.random_ratio(1, 12) {
            word = "K";
        }
        match choices(word).and_then(|choices| choices.choose(rng).copied()) {
            Some("LONG") => (0..rng.random_range(4000..20_000)).map(|n| b'a' + (n % 23) as u8).collect(),
            Some(chosen) => chosen.into(),
            None if word == "NEXT" => {
                self.last_id = self.last_id % 40 + 1;
                format!("{}-{}", self.last_id.div_ceil(2), if rng.random() { "*" } else { "0" }).into()
            }
            None if rng.random() && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') => {
                word.to_ascii_uppercase().into()
            }
            None => word.into(),
        }
    }
}
