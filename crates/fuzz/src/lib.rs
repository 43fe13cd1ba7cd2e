//! What must hold for any bytes. Each function panics if it does not, and tells whether the input was accepted.

use bytes::BytesMut;
use shardwright_host::net::Address;
use shardwright_placement::{Name, keys::shard_of_key};
use shardwright_replica::backup::Backup;
use shardwright_store::{
    InMemoryStore,
    resp::{Frame, Parser, ProtocolError},
};

fn parse(input: &[u8], piece_bytes: usize) -> (Vec<Frame>, Option<ProtocolError>) {
    let mut parser = Parser::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for piece in input.chunks(piece_bytes) {
        buffer.extend_from_slice(piece);
        while let Some(parsed) = parser.next(&mut buffer).transpose() {
            match parsed {
                Ok(frame) => frames.push(frame),
                Err(error) => return (frames, Some(error)),
            }
        }
    }
    (frames, None)
}

/// How requests are cut into packets makes no difference.
pub fn resp(input: &[u8]) -> bool {
    let whole = parse(input, usize::MAX);
    assert_eq!(parse(input, 1 + input.len() % 5), whole);
    !whole.0.is_empty()
}

/// Options, numbers, floats and patterns: no command stops a node, and a refused one changes nothing.
pub fn commands(input: &[u8]) -> bool {
    let mut shard = InMemoryStore::default();
    let carried_out = |frame: &&Frame| matches!(frame, Frame::Command(args) if shard.run(args));
    parse(input, usize::MAX).0.iter().filter(carried_out).count() > 0
}

/// Every key has a shard, a name needs no escaping anywhere, and an address prints as itself.
pub fn names(input: &[u8]) -> bool {
    assert!([1, 10, 16_384, 1 << 20].into_iter().all(|shards| shard_of_key(input, shards) < shards));
    let text = String::from_utf8_lossy(input);
    if let Ok(name) = Name::new(&text) {
        assert!(name.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'\\/<>&$".contains(&byte)));
    }
    let Ok(address) = text.parse::<Address>() else { return false };
    assert_eq!(address.to_string().parse::<Address>().ok(), Some(address));
    true
}

/// A backup that is whole is no longer so with a byte less.
pub fn backup(input: &[u8]) -> bool {
    let is_whole = Backup::check(input).is_ok();
    assert!(!is_whole || Backup::check(&input[..input.len() - 1]).is_err());
    is_whole
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

    fn unescape(line: &str) -> Vec<u8> {
        let mut parts = line.trim_matches('"').split("\\x");
        let first = parts.next().unwrap().bytes();
        let escaped = parts
            .flat_map(|it| [u8::from_str_radix(&it[..2], 16).unwrap()].into_iter().chain(it[2..].bytes()));
        first.chain(escaped).collect()
    }

    #[test]
    fn random_strings_of_the_fuzzers_words() {
        let words: Vec<_> = include_str!("../words.dict").lines().map(unescape).collect();
        let targets = [
            (super::resp as fn(&[u8]) -> bool, 20),
            (super::commands, 30),
            (super::names, 3),
            (super::backup, 4),
        ];
        for (number, (target, most_words)) in targets.into_iter().enumerate() {
            let mut rng = SmallRng::seed_from_u64(0);
            let mut input = || -> Vec<u8> {
                (0..rng.random_range(1..=most_words))
                    .flat_map(|_| words.choose(&mut rng).unwrap().clone())
                    .collect()
            };

            assert!((0..20_000).filter(|_| target(&input())).count() > 0, "target {number} accepted nothing");
        }
    }
}
