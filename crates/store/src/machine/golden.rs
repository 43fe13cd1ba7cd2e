//! At each feature level, every command must change the same rows and give the same reply as in the release that added it.

use std::{collections::BTreeSet, sync::Arc};

use bytes::BytesMut;
use shardwright_replica::{
    Command, Level, decode,
    transcript::{Player, replay_histories},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{Answer, StoreMachine};
use crate::{
    commands::table::{self, Action, COMMANDS},
    pb::{self, command::Kind},
    published::Published,
    resp::Protocol,
};

const TRANSCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/formats/1/store.transcript");
const MAX_SHOWN_BYTES: usize = 200;

/// `ONCE` stores a reply in both protocols, so even an error's wording must stay the same.
fn describe(answer: Answer) -> String {
    let replies = match answer {
        Answer::Done => return "done".to_owned(),
        Answer::Refused(reason) => return format!("refused: {reason}"),
        Answer::Replies(replies) => replies.into_iter().map(|(reply, _)| reply).collect::<Vec<_>>(),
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

    // A client of release 0.1 must never be told to wait for an upgrade.
    let mut unused: BTreeSet<_> = COMMANDS
        .iter()
        .filter(|spec| spec.level == Level::ONE && matches!(spec.action, Action::Read(_) | Action::Write(_)))
        .map(|spec| spec.name.as_bytes().to_vec())
        .collect();
    for command in commands {
        let kind = decode::<pb::Command>(command).unwrap().kind.unwrap();
        assert_eq!(kind.level(), Level::ONE, "{kind:?}");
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
        assert!(kind.level() <= Level::TWO, "{kind:?}");
        if let Kind::Requests(pb::Requests { requests }) = kind {
            let specs = requests.iter().filter_map(|request| table::find(request.args.first()?));
            specs.for_each(|spec| _ = unused.remove(spec.name));
        }
    }
    assert!(unused.is_empty(), "release 0.2 does not have {unused:?}, so they need a higher level");
}
