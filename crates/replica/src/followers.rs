//! What a leader has heard from its followers, and which of them its commits do not need.
//!
//! A follower is *spare* if enough others for a majority had an entry before it did. Its next append then waits a moment.
//! Under load it so takes several entries at a time, which saves it and the leader most of their syncs and messages. The first
//! to take the newest entry is never spare, so a commit waits for that moment only when another member has stalled.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{
    pb,
    raft::{
        log::size,
        types::{Entry, LogId},
    },
    status::{Member, NodeId},
};

pub(crate) const SPARE_LINGER: Duration = Duration::from_millis(2);
/// After a larger append a follower does not wait, since it may be catching up.
const SPARE_BYTES: usize = 128 << 10;

/// Clones share what they know.
#[derive(Clone, Default)]
pub(crate) struct Followers(Arc<Mutex<BTreeMap<NodeId, Follower>>>);

#[derive(Default)]
struct Follower {
    /// Its last answer to an append, which also says how its disk is.
    answer: pb::Appended,
    /// The last entry that it has taken from this node.
    stored: Option<LogId>,
    is_spare: bool,
}

impl Followers {
    pub fn note_answer(&self, node: NodeId, answer: pb::Appended) {
        self.0.lock().entry(node).or_default().answer = answer;
    }

    pub fn note_stored(&self, node: NodeId, entries: &[Entry], members: &[Member]) {
        let Some(last) = entries.last().map(|entry| Some(entry.log_id)) else { return };
        let (mut all, voters) = (self.0.lock(), members.iter().filter(|member| member.voter));
        let had_it = |member: &&Member| all.get(&member.id).is_some_and(|it| it.stored >= last);
        let is_spare = voters.clone().filter(had_it).count() >= (voters.count() / 2).max(1)
            && entries.iter().map(size).sum::<usize>() <= SPARE_BYTES;
        let follower = all.entry(node).or_default();
        (follower.stored, follower.is_spare) = (last, is_spare);
    }

    /// Whether its next append should wait.
    pub fn take_is_spare(&self, node: NodeId) -> bool {
        self.0.lock().get_mut(&node).is_some_and(|it| mem::take(&mut it.is_spare))
    }

    pub fn with_full_disks(&self) -> Vec<NodeId> {
        self.0.lock().iter().filter(|(_, it)| it.answer.disk_nearly_full).map(|(&id, _)| id).collect()
    }

    pub fn repaired_at_ms(&self, node: NodeId) -> Option<u64> {
        self.0.lock().get(&node).map(|it| it.answer.repaired_at_ms)
    }
}

#[cfg(test)]
mod tests {
    use openraft::EntryPayload;

    use super::*;
    use crate::raft::types::Payload;

    #[test]
    fn a_follower_waits_only_if_a_majority_did_without_it_and_it_is_not_catching_up() {
        // Node 1 leads five voters, and node 6 is a learner.
        let members: Vec<_> =
            (1..=6).map(|id| Member { id, address: String::new(), voter: id < 6 }).collect();
        let followers = Followers::default();
        let store = |node, index, bytes| {
            let payload = EntryPayload::Normal(Payload::Batch(vec![0; bytes].into()));
            followers.note_stored(
                node,
                &[Entry { log_id: LogId::new_term_index(1, index), payload }],
                &members,
            );
            followers.take_is_spare(node)
        };
        assert_eq!([6, 2, 3, 4, 5].map(|node| store(node, 1, 9)), [false, false, false, true, true]);
        assert_eq!([5, 4, 3].map(|node| store(node, 2, 9)), [false, false, true]);
        assert!(!store(2, 2, SPARE_BYTES) && !followers.take_is_spare(3));
    }
}
