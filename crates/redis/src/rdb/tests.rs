//! Round trips, and damage of every kind. `xtask copy` reads and writes real servers' files.

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;

fn values() -> Vec<Vec<Part>> {
    let text = |length| Bytes::from(vec![b'x'; length]);
    let pending = vec![Pending { id: Id::new(5, 1), delivered_at: 7, deliveries: 2 }];
    let consumers = vec![Consumer { name: "c".into(), seen_at: 9, active_at: 0, pending }];
    let entries = [0, 63, 64, 122, 123, 16_377, 16_378].into_iter().chain([1; 120]).zip(0u64..);
    let stream = entries
        .map(|(length, place)| Part::Entry(Id::new(place << 56, 200 - place), vec![text(1), text(length)]));
    let ending = [
        Part::Counters { last_id: Id::MAX, max_deleted_id: Id(3), entries_added: 500 },
        Part::Group(Group { name: "g".into(), last_delivered: Id(4), entries_read: None, consumers }),
    ];
    vec![
        vec![Part::Text(text(20_000))],
        vec![Part::Element(text(0)), Part::Element(text(64))],
        vec![Part::Member(text(3))],
        vec![Part::Scored(text(1), f64::NEG_INFINITY)],
        vec![Part::Field(text(1), text(2), 0), Part::Field(text(2), text(2), 1 << 50)],
        stream.chain(ending).collect(),
    ]
}

fn file() -> Vec<u8> {
    let mut writer = Writer::default();
    writer.bytes.extend(Writer::header(VALKEY_VERSION).bytes());
    for (database, parts) in (0..).zip(values()) {
        writer.key(database / 2, b"key", database, Payload::open(&payload(&parts)).unwrap());
    }
    writer.end();
    let sum = CHECKSUM.checksum(&writer.bytes);
    [&writer.bytes[..], &sum.to_le_bytes()].concat()
}

fn read(file: &[u8]) -> io::Result<Vec<Vec<Part>>> {
    let (mut reader, mut values) = (Reader::open(file)?, Vec::new());
    while reader.record()?.is_some() {
        let mut parts = Vec::new();
        reader.value(&mut |part| {
            parts.push(part);
            Ok(())
        })?;
        values.push(parts);
    }
    Ok(values)
}

#[test]
fn what_is_written_is_read_back() {
    assert_eq!(read(&file()).unwrap(), values());
}

#[test]
fn a_file_that_is_cut_or_changed_is_refused() {
    let (file, mut rng) = (file(), SmallRng::seed_from_u64(1));
    for _ in 0..300 {
        let (mut changed, place) = (file.clone(), rng.random_range(0..file.len()));
        changed[place] ^= 1 << rng.random_range(0..8);
        assert!(read(&changed).is_err() && read(&file[..place]).is_err(), "at {place}");
    }
}

#[test]
fn random_values_of_every_type_take_no_more_memory_than_their_bytes_justify() {
    let (mut rng, mut accepted) = (SmallRng::seed_from_u64(2), 0);
    for _ in 0..100_000 {
        let mut body = vec![rng.random_range(0..28)];
        let byte = |_| match rng.random_range(0..4) {
            0 => rng.random(),
            1 => [0x80, 0x81, 0xc3, 0xf0, 0xff][rng.random_range(0..5)],
            _ => rng.random_range(0..16),
        };
        body.extend((0..48).map(byte));
        if let Ok(parts) = (Payload { version: [12, VALKEY_VERSION][accepted % 2], body: &body }).parts() {
            assert!(parts.iter().map(Part::size).sum::<usize>() < 64 << 10, "{body:?}");
            accepted += 1;
        }
    }
    assert!(accepted > 1000);
}
