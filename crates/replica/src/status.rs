//! What a node knows of its cluster.

/// A node's number within its cluster.
pub type NodeId = u64;

/// One node's opinion, which may be out of date. It is for finding the leader, never for proof.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    pub id: NodeId,
    /// Zero until the cluster has formed.
    pub cluster: u64,
    pub term: u64,
    /// The leader, while this node hears from it; or this node, while it hears from a quorum.
    pub leader: Option<NodeId>,
    /// Whether this node has applied all that was committed a few seconds ago.
    pub is_caught_up: bool,
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub id: NodeId,
    pub address: String,
    /// A member that does not vote is a learner.
    pub voter: bool,
}

impl Status {
    pub fn is_leader(&self) -> bool {
        self.leader == Some(self.id)
    }

    pub fn leader_address(&self) -> Option<&str> {
        self.members
            .iter()
            .find(|member| Some(member.id) == self.leader)
            .map(|member| member.address.as_str())
    }
}
