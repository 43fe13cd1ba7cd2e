//! At each feature level, every command must change the same rows and give the same reply as in the release that added it.

use shardwright_proto::stored::reply;
use shardwright_replica::{
    Level,
    transcript::{Player, replay_histories},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{Applied, ControllerMachine};

const TRANSCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/formats/1/controller.transcript");

/// A refusal is stored with its request's id, so even its wording must stay the same.
fn describe(applied: Applied) -> String {
    let Applied::Operation(reply) = applied else { panic!("a released log has no decision") };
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
    let commands = Player::new(ControllerMachine::default()).replay(&transcript, describe);
    assert!(commands.len() > 1000);
}

#[test]
fn level_2_gives_the_rows_and_replies_of_release_0_2() {
    let path = TRANSCRIPT.replace("formats/1/", "formats/2/");
    let commands = replay_histories(&path, Level::TWO, ControllerMachine::default, describe);
    assert!(commands.len() > 500);
}
