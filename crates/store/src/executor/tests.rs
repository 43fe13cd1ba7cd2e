use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_redis::{
    data::{Keyspace, layout, read_stats},
    limits::PANICKED,
    resp::Reply,
};
use shardwright_replica::{Command, Rows, Txn};

use super::InMemoryStore;
use crate::{
    machine::Answer,
    pb::{Sweep, command::Kind},
};

fn words(line: &str) -> Vec<Bytes> {
    line.split(' ').map(|word| Bytes::from(word.to_owned())).collect()
}

fn run(store: &mut InMemoryStore, line: &str) -> Reply {
    store.run(&words(line)).unwrap()
}

/// Runs a job, and keeps its changes without proposing them.
fn keep(store: &mut InMemoryStore, line: &str) -> Reply {
    let job = InMemoryStore::job(&words(line)).unwrap();
    let done = store.try_on(&store.draft.basis(0), &job);
    let (step, outcome) = store.draft.conclude(&job, done).unwrap();
    store.draft.keep(step);
    outcome.reply
}

fn area(store: &InMemoryStore) -> u64 {
    store.draft.state.served_copy(0).unwrap().0.keys
}

#[test]
fn an_entry_is_skipped_without_the_one_that_it_builds_on() {
    let mut store = InMemoryStore::default();
    let entries = ["INCR n", "INCR n", "INCR n"].map(|line| (keep(&mut store, line), store.draft.seal()));
    assert_eq!(entries.clone().map(|(reply, _)| reply), [1, 2, 3].map(Reply::Integer));
    let mut is_applied =
        |place: usize| matches!(store.replica.apply(1, entries[place].1.clone().encode()).0, Answer::Done);
    assert_eq!([1, 2, 0, 2, 0, 1].map(&mut is_applied), [false, false, true, false, false, true]);
}

#[test]
fn a_range_by_score_with_a_negative_offset_is_empty() {
    let mut store = InMemoryStore::default();
    run(&mut store, "ZADD z 1 a 2 b 3 c");
    for range in ["ZRANGEBYSCORE z 1 3", "ZREVRANGEBYSCORE z 3 1", "ZRANGE z 1 3 BYSCORE"] {
        let mut with = |offset: i64| run(&mut store, &format!("{range} LIMIT {offset} 1"));
        assert_eq!([with(1), with(-1)], [Reply::array(["b"]), Reply::Array(Vec::new())], "{range}");
    }
}

#[test]
fn a_bit_field_saturates_at_the_nearer_end() {
    let mut store = InMemoryStore::default();
    for (operand, expected) in [(i64::MIN, -16), (i64::MAX, 15)] {
        let reply = run(&mut store, &format!("BITFIELD a OVERFLOW SAT SET i5 0 {operand} GET i5 0"));
        assert_eq!(reply.items()[1], Reply::Integer(expected));
    }
}

#[test]
fn bits_are_counted_found_and_combined_across_the_parts_of_a_long_string() {
    let (mut store, part) = (InMemoryStore::default(), 8 << 16);
    let ones = [3, part + 2, part + 3, part + 300, 3 * part + 9];
    ones.iter().for_each(|bit| _ = run(&mut store, &format!("SETBIT a {bit} 1")));
    for line in ["BITOP NOT zeros a", "SETBIT short 3 1", "BITOP XOR x short a", "BITOP AND both a short"] {
        assert!(matches!(run(&mut store, line), Reply::Integer(_)));
    }
    for from in [0, 3, 4, part + 3, part + 4, part + 301] {
        let later: Vec<_> = ones.into_iter().filter(|&bit| bit >= from).collect();
        for (command, expected) in
            [("BITCOUNT a", later.len() as i64), ("BITPOS a 1", later[0]), ("BITPOS zeros 0", later[0])]
        {
            assert_eq!(
                run(&mut store, &format!("{command} {from} -1 BIT")),
                Reply::Integer(expected),
                "{command} {from}"
            );
        }
    }
    assert_eq!(["BITCOUNT x", "BITCOUNT both"].map(|line| run(&mut store, line)), [4, 1].map(Reply::Integer));
}

#[test]
fn a_page_of_a_collection_reads_only_what_it_gives() {
    let (mut store, large) = (InMemoryStore::default(), "x".repeat(600 << 10));
    for line in [format!("HSET h a {large} b {large} c {large}"), "RPUSH l a b c d e".to_owned()] {
        run(&mut store, &line);
    }
    let Reply::Array(page) = run(&mut store, "HSCAN h 0 COUNT 1 NOVALUES") else { panic!("it is no page") };
    assert_eq!(page[1].items().len(), 1);
    for (options, expected) in
        [("1 2", "b c"), ("1 2 DESC", "d c"), ("3 -1", "d e"), ("-1 1", "a"), ("4 9 DESC", "a")]
    {
        assert_eq!(
            run(&mut store, &format!("SORT l BY nosort LIMIT {options}")),
            Reply::array(words(expected))
        );
    }
}

#[test]
fn a_change_to_a_large_sorted_set_is_logged_as_edits() {
    let mut store = InMemoryStore::default();
    // Not in order, which would fill every page, so that the change would split some.
    (0..3000)
        .map(|it| it * 1237 % 3000)
        .for_each(|number| _ = keep(&mut store, &format!("ZADD z {number} member-{number}")));
    run(&mut store, "ZCARD z");
    keep(&mut store, "ZADD z 7.5 member-1500");
    let (whole, logged) = (store.draft.bytes, store.draft.seal().encode().len());
    assert!(logged * 3 < whole, "{logged} of {whole}");
}

#[test]
fn a_command_that_panics_fails_alone_and_writes_nothing() {
    let mut store = InMemoryStore::default();
    run(&mut store, "RPUSH from a");
    run(&mut store, &format!("RPUSH to {}", "b".repeat(1500)));
    // No command leaves a list with such a page.
    let mut txn = Txn::new(store.draft.basis(0).rows);
    let mut space = Keyspace::new(&mut txn, area(&store), 0);
    space.database = Some(0);
    let Some(shardwright_redis::pb::record::Value::List(tree)) =
        space.entry(&"to".into()).unwrap().value().cloned()
    else {
        panic!()
    };
    txn.put(layout::page(area(&store), &tree, tree.root), vec![0xff]);
    store.draft.keep(txn.into());
    assert_eq!(keep(&mut store, "LMOVE from to LEFT RIGHT"), Reply::error(PANICKED));
    assert_eq!(run(&mut store, "LRANGE from 0 -1"), Reply::array(["a"]));
}

#[test]
fn a_command_past_a_limit_is_refused_and_writes_nothing() {
    let mut store = InMemoryStore::default();
    store.run(&["RPUSH".into(), "l".into(), vec![b'x'; 1 << 20].into()]);
    for (gets, limit) in [(2500, "256 MiB"), (140, "128 MiB")] {
        let reply = run(&mut store, &format!("SORT l ALPHA{} STORE d", " GET #".repeat(gets)));
        assert!(matches!(&reply, Reply::Error(error) if error.contains(limit)), "{reply:?}");
    }
    assert_eq!(run(&mut store, "DBSIZE"), Reply::Integer(1));
}

#[test]
fn a_slow_job_gives_what_it_would_have_given_after_the_writes_that_passed_it() {
    const WRITES: [&str; 8] = [
        "SET K v",
        "SET K v PX 50",
        "DEL K",
        "RPUSH K a b",
        "LPOP K 2",
        "HSET K f v",
        "PEXPIRE K 20",
        "SETRANGE K 5000 x",
    ];
    for seed in 0..40 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut pick = |key: &str| WRITES[rng.random_range(0..WRITES.len())].replace('K', key);
        let (mut store, mut model) = (InMemoryStore::default(), InMemoryStore::default());
        for _ in 0..25 {
            let line = pick("slow");
            let job = InMemoryStore::job(&words(&line)).unwrap();
            let (basis, reservation) = store.draft.basis_apart(&job, 0).unwrap();
            store.draft.keep(reservation);
            let mut done = store.try_on(&basis, &job);
            for other in [pick("a"), pick("b"), pick("a")] {
                assert_eq!(keep(&mut store, &other), keep(&mut model, &other));
            }
            store.draft.catch_up(&job, &basis, &mut done).unwrap();
            assert_eq!(store.commit_job(&job, done), keep(&mut model, &line));
            let [ours, theirs] = [&mut store, &mut model].map(|it| {
                it.draft.now += 9;
                it.obey(Kind::Sweep(Sweep { shards: vec![0] }));
                let stats = read_stats(&it.replica.rows, area(it)).unwrap();
                let reads = [
                    "DBSIZE",
                    "LRANGE slow 0 -1",
                    "HGETALL slow",
                    "STRLEN slow",
                    "LRANGE a 0 -1",
                    "HGETALL b",
                ];
                (
                    stats.keys,
                    stats.bytes,
                    it.replica.rows.scan_prefix(layout::AREAS).count(),
                    reads.map(|line| keep(it, line)),
                )
            });
            assert_eq!(ours, theirs, "seed {seed}");
        }
    }
}

/// Of the key `k`.
fn version(store: &InMemoryStore) -> u64 {
    let mut txn = Txn::new(store.draft.basis(0).rows);
    let mut space = Keyspace::new(&mut txn, area(store), 0);
    space.database = Some(0);
    let entry = space.entry(&"k".into()).unwrap();
    space.version(&entry).unwrap()
}

/// A key that shares its bucket of deletions with `k`.
fn neighbour() -> String {
    let bucket = |key: &str| layout::deletions(1, &layout::stored_key(Some(0), &key.to_owned().into()), true);
    (0..).map(|number| format!("n{number}")).find(|key| bucket(key) == bucket("k")).unwrap()
}

#[test]
fn a_streams_version_rises_only_with_its_entries_even_in_a_slow_job() {
    let (mut store, neighbour) = (InMemoryStore::default(), neighbour());
    run(&mut store, "XADD k 1 f v");
    for command in ["INCR", "INCR", "DEL"] {
        run(&mut store, &format!("{command} {neighbour}"));
    }
    for (line, rises) in [
        ("XGROUP CREATE k g 0", false),
        ("XREADGROUP GROUP g c STREAMS k >", false),
        ("XACK k g 1", false),
        ("XADD k MAXLEN 1 2 f v", true),
        ("XDEL k 2", true),
    ] {
        let (job, basis, before) =
            (InMemoryStore::job(&words(line)).unwrap(), store.draft.basis(0), version(&store));
        let mut done = store.try_on(&basis, &job);
        assert!(!done.changes.is_empty(), "{line}");
        store.draft.catch_up(&job, &basis, &mut done).unwrap();
        store.commit_job(&job, done);
        assert_eq!(version(&store) > before, rises, "{line}");
    }
}

#[test]
fn a_key_that_a_slow_job_makes_has_a_later_version_than_any_watch_has_seen() {
    let (mut store, neighbour) = (InMemoryStore::default(), neighbour());
    let (job, basis) = (InMemoryStore::job(&words("SET k v")).unwrap(), store.draft.basis(0));
    let mut done = store.try_on(&basis, &job);
    for command in ["INCR", "INCR", "DEL"] {
        run(&mut store, &format!("{command} {neighbour}"));
    }
    let watched = version(&store);
    store.draft.catch_up(&job, &basis, &mut done).unwrap();
    store.commit_job(&job, done);
    assert!(version(&store) > watched);
}

#[test]
fn a_scan_notes_when_the_first_of_its_keys_expires() {
    let mut store = InMemoryStore::default();
    run(&mut store, "SET k v PXAT 5000");
    let done = store.try_on(&store.draft.basis(0), &InMemoryStore::job(&words("KEYS *")).unwrap());
    assert_eq!(done.earliest_deadline, 5000);
}

#[test]
fn an_approximate_trim_keeps_a_stream_short_under_any_limit() {
    for limit in [1, 50, 150] {
        let mut store = InMemoryStore::default();
        let lengths = (0..400).map(|_| {
            run(&mut store, &format!("XADD s MAXLEN ~ 20 LIMIT {limit} * f v"));
            let Reply::Integer(length) = run(&mut store, "XLEN s") else { panic!("it has no length") };
            length
        });
        assert_eq!(lengths.max(), Some(119), "LIMIT {limit}");
    }
}

#[test]
fn a_difference_with_many_small_sets_is_little_work() {
    for (add, score, subtract) in [("SADD", "", "SDIFF"), ("ZADD", " 1", "ZDIFF 202")] {
        let mut store = InMemoryStore::default();
        let members =
            |numbers: std::ops::Range<u32>| numbers.map(|it| format!("{score} {it}")).collect::<String>();
        run(&mut store, &format!("{add} first{}", members(0..300)));
        run(&mut store, &format!("{add} larger{}", members(201..600)));
        for number in 0..200 {
            run(&mut store, &format!("{add} small{number}{}", members(number..number + 1)));
        }
        let small: String = (0..200).map(|number| format!(" small{number}")).collect();
        let reply = store.run_quickly(&words(&format!("{subtract} first{small} larger"))).unwrap();
        assert!(
            matches!(&reply, Reply::Set(it) | Reply::Array(it) if *it == [Reply::from(Bytes::from("200"))]),
            "{reply:?}"
        );
    }
}
