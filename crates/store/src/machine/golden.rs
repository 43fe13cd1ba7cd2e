//! At feature level 1, every command must change the same rows and give the same reply as it did in release 0.1.

use std::sync::Arc;

use bytes::BytesMut;
use shardwright_replica::transcript::Player;
use xxhash_rust::xxh3::xxh3_64;

use super::{Answer, StoreMachine};
use crate::{published::Published, resp::Protocol};

const TRANSCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/formats/1/store.transcript");
const MAX_SHOWN_BYTES: usize = 200;

/// `ONCE` stores a reply in both protocols, so even an error's wording must stay the same.
pub(super) fn describe(answer: Answer) -> String {
    let replies = match answer {
        Answer::Done => return "done".to_owned(),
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
}
