//! At each feature level, every command must change the same rows and give the same reply as in the release that added it.

use std::sync::Arc;

use shardwright_proto::stored::{self, reply};
use shardwright_replica::{
    Level, decode,
    transcript::{Player, replay_histories},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{ControllerMachine, level_of};

const TRANSCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/formats/1/controller.transcript");

/// A refusal is stored with its request's id, so even its wording must stay the same.
fn describe(reply: stored::Reply) -> String {
    match reply.result.expect("every reply has a result") {
        reply::Result::Done(encoded) => format!("done {:016x}", xxh3_64(&encoded)),
        reply::Result::Refused(refusal) => {
            format!("{} {:?} {:?}", refusal.code, refusal.message, refusal.help)
        }
    }
}

#[test]
fn level_1_gives_the_rows_and_replies_of_release_0_1() {
    let transcript = std::fs::read_to_string(TRANSCRIPT).unwrap();
    let commands = Player::new(ControllerMachine::new(Arc::default())).replay(&transcript, describe);
    assert!(commands.len() > 1000);

    for command in commands {
        let operation = decode::<stored::Command>(command).unwrap().operation;
        let kind = decode::<stored::Operation>(operation).unwrap().kind.unwrap();
        assert_eq!(level_of(&kind), Level::ONE, "{kind:?}");
    }
}

#[test]
fn level_2_gives_the_rows_and_replies_of_release_0_2() {
    let path = TRANSCRIPT.replace("formats/1/", "formats/2/");
    let commands = replay_histories(&path, Level::TWO, || ControllerMachine::new(Arc::default()), describe);
    assert!(commands.len() > 500);
    for command in commands {
        let operation = decode::<stored::Command>(command).unwrap().operation;
        let kind = decode::<stored::Operation>(operation).unwrap().kind.unwrap();
        assert!(level_of(&kind) <= Level::TWO, "{kind:?}");
    }
}
