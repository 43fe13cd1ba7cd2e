//! The sorted set commands: those about members, those about ranges, and those that combine several keys.

pub(super) mod combine;
pub(super) mod members;
pub(super) mod ranges;

use crate::{data::Scored, resp::Reply};

fn listed(members: Vec<Scored>, with_scores: bool) -> Reply {
    match with_scores {
        true => Reply::Pairs(
            members.into_iter().flat_map(|(member, score)| [member.into(), score.into()]).collect(),
        ),
        false => Reply::array(members.into_iter().map(|(member, _)| member)),
    }
}
