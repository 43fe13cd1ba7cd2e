//! Runs every write once, on the leader, and logs the rows that it changed.
//!
//! One task takes all of a group's writes in turn: commands, transactions, scripts, sweeps and the steps of a hand-off.
//! Each sees the committed rows and, above them, the changes before its own. What runs while an entry is on its way
//! shares the next one.
//!
//! | Module | Job |
//! |---|---|
//! | `session` | the loop: runs work, proposes entries, and answers when they commit |
//! | `batch` | one connection's jobs on their way through that loop |
//! | `draft` | the rows with the changes that are not committed yet, and the entries made of those |
//! | `run`, `calls` | runs one job on a snapshot, within its limits |
//! | `surroundings`, `result` | what a job needs of its node, and what comes of it |
//! | `tracked` | tells which keys a job read, and whether it needs the disk |
//! | `claims` | keeps other writes off the keys of a slow job |
//!
//! Why it is safe, and where each argument stands in full:
//!
//! 1. No reply leaves before all that its job saw is committed: [`session`].
//! 2. An entry is applied only on the rows that it was computed on: `State::apply_changes`.
//! 3. A leader starts from all that its predecessors committed, and forgets what it could not commit: [`find_footing`].
//! 4. A freeze is in order with the writes: [`draft::Draft::obey`].
//! 5. Replicas have the same rows when the log turns to row changes: `check_rows_are_equal`, in the replica's `upgrade.rs`.
//! 6. Reads do not come here, and trust no clock: [`StoreNode::read`].

mod batch;
mod calls;
mod claims;
mod draft;
mod in_memory;
mod result;
mod run;
mod session;
mod surroundings;
#[cfg(test)]
mod tests;
mod tracked;

use std::{collections::VecDeque, iter, sync::Arc};

use shardwright_host::Bug;
use shardwright_replica::{Level, WriteError};

use self::{batch::Work, draft::Footing, session::Session};
pub use self::{in_memory::InMemoryStore, run::QUICK_WORK};
pub(crate) use self::{
    result::Halt,
    run::{Allowance, Basis},
    surroundings::Surroundings,
};
use crate::{
    machine::Answer,
    node::StoreNode,
    pb::{self, command::Kind},
    pubsub::Hub,
    submission::Submissions,
};

pub(crate) async fn execute(
    node: Arc<StoreNode>,
    hub: Arc<Hub>,
    surroundings: Arc<Surroundings>,
    mut submissions: Submissions,
) {
    let mut last: Option<Footing> = None;
    let mut ready = VecDeque::<Work>::new();
    while let Some(first) = submissions.recv().await {
        ready.push_back(first.into());
        let mut snapshot = node.published.latest();
        let holds = |it: &Footing| {
            it.level == node.replica.level() && it.holds(&snapshot, node.replica.status().term)
        };
        if !last.as_ref().is_some_and(holds) {
            last = find_footing(&node).await.ok();
            Bug::StartFromOldRows.skips_if(true, || snapshot = node.published.latest());
        }
        if let Some(footing) =
            last.filter(|it| it.holds(&node.published.latest(), node.replica.status().term))
        {
            let session = Session::new(&node, &hub, &surroundings, footing, &snapshot, &mut ready);
            drop(snapshot);
            last = session.run(&mut submissions).await;
        } else {
            ready.extend(iter::from_fn(|| submissions.try_recv().ok()).map(Work::from));
        }
        ready.drain(..).for_each(|work| work.fail(pb::Chain::default()));
    }
}

/// Logs an entry that changes nothing, and waits until it is applied here.
///
/// By then this node has applied all that earlier leaders committed, and all of its own earlier entries that will ever
/// count. So the executor does this before its first job, and after any entry that failed. It then starts from the
/// committed rows alone, and whatever it had proposed before is forgotten.
async fn find_footing(node: &StoreNode) -> Result<Footing, WriteError> {
    let term = node.replica.barrier().await.map_err(|_| WriteError::NotLeader)?;
    let footing = Footing { level: node.replica.level(), term, head: node.host.random() >> 1 | 1 };
    let first = match footing.level {
        // The replica raises it by itself.
        Level::ONE => return Err(WriteError::NotLeader),
        Level::TWO => Kind::Requests(pb::Requests::default()),
        _ => Kind::Changes(pb::RowChanges { id: footing.head, ..Default::default() }),
    };
    node.replica.write(first).await.map(|_: Answer| footing)
}
