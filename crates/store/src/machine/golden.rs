//! A log of feature level 1 or 2 must give the rows and the replies that it gave in the release that wrote it.

use std::{collections::BTreeSet, sync::Arc};

use bytes::BytesMut;
use shardwright_redis::{
    commands::table::{self, Action, COMMANDS},
    data::read_stats,
    resp::{Protocol, Reply},
};
use shardwright_replica::{
    Command, Level, Machine, Stamp, Txn, decode,
    disk::MemoryRows,
    transcript::{Player, replay_histories},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{Answer, State, StoreMachine};
use crate::{
    pb::{self, command::Kind},
    published::Published,
};

const TRANSCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/formats/1/store.transcript");
const MAX_SHOWN_BYTES: usize = 200;

/// `ONCE` stores a reply in both protocols, so even an error's wording must stay the same.
fn describe(answer: Answer) -> String {
    let replies = match answer {
        Answer::Done | Answer::Swept(..) => return "done".to_owned(),
        Answer::Refused(reason) => return format!("refused: {reason}"),
        Answer::Replies(replies) => replies,
    };
    let mut encoded = BytesMut::new();
    replies.iter().for_each(|reply| reply.encode(Protocol::Resp2, &mut encoded));
    let shown = encoded[..encoded.len().min(MAX_SHOWN_BYTES)].escape_ascii().to_string();
    replies.iter().for_each(|reply| reply.encode(Protocol::Resp3, &mut encoded));
    format!("{shown} {:08x}", xxh3_64(&encoded) as u32)
}

#[test]
fn level_1_gives_the_rows_and_replies_of_release_0_1() {
    let transcript = std::fs::read_to_string(TRANSCRIPT).unwrap();
    let commands =
        Player::new(StoreMachine::new(Arc::new(Published::default()))).replay(&transcript, describe);
    assert!(commands.len() > 1000);

    let mut unused: BTreeSet<_> = COMMANDS
        .iter()
        .filter(|spec| spec.level == Level::ONE && matches!(spec.action, Action::Read(_) | Action::Write(_)))
        .map(|spec| spec.name.as_bytes().to_vec())
        .collect();
    for command in commands {
        let kind = decode::<pb::Command>(command).unwrap().kind.unwrap();
        if let Kind::Requests(pb::Requests { requests }) = kind {
            let names = requests.iter().filter_map(|request| request.args.first());
            names.for_each(|name| _ = unused.remove(&name.to_ascii_lowercase()));
        }
    }
    let unused: Vec<_> = unused.iter().map(|name| name.escape_ascii().to_string()).collect();
    assert!(unused.is_empty(), "release 0.1 does not have {unused:?}, so they need a higher level");
}

#[test]
fn level_2_gives_the_rows_and_replies_of_release_0_2() {
    let path = TRANSCRIPT.replace("formats/1/", "formats/2/");
    let machine = || StoreMachine::new(Arc::new(Published::default()));
    let mut unused: BTreeSet<_> = COMMANDS
        .iter()
        .filter(|spec| spec.level == Level::TWO && matches!(spec.action, Action::Write(_)))
        .map(|spec| spec.name)
        .collect();
    for command in replay_histories(&path, Level::TWO, machine, describe) {
        let kind = decode::<pb::Command>(command).unwrap().kind.unwrap();
        if let Kind::Requests(pb::Requests { requests }) = kind {
            let specs = requests.iter().filter_map(|request| table::find(request.args.first()?));
            specs.for_each(|spec| _ = unused.remove(spec.name));
        }
    }
    assert!(unused.is_empty(), "release 0.2 does not have {unused:?}, so they need a higher level");
}

#[test]
fn a_log_that_stopped_release_0_2_is_applied() {
    let (mut machine, mut rows) = (StoreMachine::new(Arc::new(Published::default())), MemoryRows::default());
    let request = |number, line: &str| {
        let args = line.split(' ').map(|word| word.to_owned().into()).collect();
        let once = Some(pb::Once { client: "c".into(), number, internal: true });
        Kind::Requests(pb::Requests { requests: vec![pb::Request { args, once, ..Default::default() }] })
    };
    let mut index = 0;
    let answers = [
        Kind::Bind(pb::Binding { map_id: 1, shards: 1, standalone: true }),
        Kind::Transition(pb::Transition {
            shards: 0,
            shard: 0,
            epoch: 1,
            step: Some(pb::transition::Step::Acquire(false)),
        }),
        request(1, "SETRANGE k 16777215 x"),
        request(2, &format!("MGET{}", " k".repeat(16))),
        request(3, "STRLEN k"),
    ]
    .map(|kind| {
        let mut txn = Txn::at_level(Arc::new(rows.clone()), Level::TWO);
        index += 1;
        let answer = machine.apply(&mut txn, Stamp { index, ..Default::default() }, kind.encode()).unwrap();
        rows.apply(&txn.into_changes());
        answer
    });
    assert!(matches!(&answers[4], Answer::Replies(replies) if *replies == [Reply::Integer(16 << 20)]));
    let retries = State::load(&rows).unwrap().served_copy(0).unwrap().0.retries;
    assert_eq!(
        read_stats(&rows, retries).unwrap().level,
        0,
        "a replica on release 0.2 would have other rows"
    );
}
