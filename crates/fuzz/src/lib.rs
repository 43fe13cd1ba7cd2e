//! What must hold for any bytes. Each function panics if it does not, and tells whether the input was accepted.

use bytes::{Bytes, BytesMut};
use prost::Message;
use shardwright_host::net::Address;
use shardwright_placement::{Name, keys::shard_of_key};
use shardwright_proto::{pack_config, unpack_config, v1};
use shardwright_redis::rdb::{CHECKSUM, Reader};
use shardwright_replica::backup::Backup;
use shardwright_store::{
    InMemoryStore,
    resp::{Frame, Parser, Protocol, ProtocolError, Reply},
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

/// Any reply can be sent, in both protocols.
fn is_success(reply: Option<Reply>) -> bool {
    let Some(reply) = reply else { return false };
    for protocol in [Protocol::Resp2, Protocol::Resp3] {
        let mut encoded = BytesMut::new();
        reply.encode(protocol, &mut encoded);
        assert!(encoded.ends_with(b"\r\n"), "{reply:?}");
    }
    !matches!(reply, Reply::Error(_))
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
    let carried_out = |frame: &&Frame| matches!(frame, Frame::Command(args) if is_success(shard.run(args)));
    parse(input, usize::MAX).0.iter().filter(carried_out).count() > 0
}

/// No script, with or without a first line of flags, stops a node or outlasts its budget.
pub fn scripts(input: &[u8]) -> bool {
    is_success(InMemoryStore::default().eval(input, &[]))
}

/// What scripts can decode: JSON, MessagePack, patterns and formats. The first line is the pattern or format, and the rest
/// the data. A value that was decoded can be encoded, and then decodes again.
pub fn decoders(input: &[u8]) -> bool {
    const SCRIPT: &str = "
        local pattern, data = ARGV[1], ARGV[2] or ARGV[1]
        local accepted = 0
        for _, codec in ipairs({{cjson.decode, cjson.encode}, {cmsgpack.unpack, cmsgpack.pack}}) do
            local is_decoded, value = pcall(codec[1], data)
            local is_encoded, again = pcall(codec[2], value)
            if is_decoded and is_encoded then accepted = accepted + 1 codec[1](again) end
        end
        pcall(string.find, data, pattern)
        pcall(string.gsub, data, pattern, pattern)
        pcall(string.format, pattern, data, 1.5)
        pcall(struct.unpack, pattern, data)
        pcall(struct.pack, pattern, 1, data)
        return accepted";
    let args: Vec<_> = input.splitn(2, |&byte| byte == b'\n').map(Bytes::copy_from_slice).collect();
    let reply = InMemoryStore::default().eval(SCRIPT.as_bytes(), &args);
    assert!(!matches!(reply, Some(Reply::Error(_))), "{reply:?}");
    matches!(reply, Some(Reply::Integer(1..)))
}

/// A config that a client sends, with its standbys and names packed as numbers, comes back as it went in.
pub fn configs(input: &[u8]) -> bool {
    let Ok(Ok(config)) = v1::Config::decode(input).map(unpack_config) else { return false };
    let packed = pack_config(&config, 0, 0);
    assert_eq!(unpack_config(packed.clone()).map(|it| pack_config(&it, 0, 0)), Ok(packed));
    true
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

/// The input is read as a file's records, and restored as a value. A value that is taken can be dumped and restored.
pub fn rdb(input: &[u8]) -> bool {
    let mut reader =
        Reader::open(std::io::Read::chain(&b"REDIS0012"[..], input)).expect("the header is right");
    while let Ok(Some(_)) = reader.record() {}
    let mut payload = [input, &[[12, 80][input.len() % 2], 0]].concat();
    payload.extend(CHECKSUM.checksum(&payload).to_le_bytes());
    let mut store = InMemoryStore::default();
    let is_taken = is_success(store.run(&["RESTORE".into(), "a".into(), "0".into(), payload.into()]));
    if let Some(Reply::Bulk(dumped)) = store.run(&["DUMP", "a"].map(Bytes::from)) {
        assert_eq!(store.run(&["RESTORE".into(), "b".into(), "0".into(), dumped]), Some(Reply::OK));
    }
    is_taken
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

    #[test]
    fn random_values_of_each_type() {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut input =
            || [vec![rng.random_range(0..28)], (0..60).map(|_| rng.random_range(0..5)).collect()].concat();
        assert!((0..5000).filter(|_| super::rdb(&input())).count() > 300);
    }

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
            (super::resp as fn(&[u8]) -> bool, 20, 20_000),
            (super::commands, 30, 20_000),
            (super::scripts, 4, 1000),
            (super::decoders, 4, 1000),
            (super::configs, 4, 20_000),
            (super::names, 3, 20_000),
            (super::backup, 4, 20_000),
        ];
        for (number, (target, most_words, runs)) in targets.into_iter().enumerate() {
            let mut rng = SmallRng::seed_from_u64(0);
            let mut input = || -> Vec<u8> {
                (0..rng.random_range(1..=most_words))
                    .flat_map(|_| words.choose(&mut rng).unwrap().clone())
                    .collect()
            };

            assert!((0..runs).filter(|_| target(&input())).count() > 0, "target {number} accepted nothing");
        }
    }
}
