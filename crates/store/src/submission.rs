//! How work reaches the executor, and how its result comes back.

use shardwright_replica::WriteError;
use tokio::sync::{mpsc, oneshot};

use crate::{
    job::{Attempt, Job},
    machine::Answer,
    pb::command::Kind,
};

pub(crate) enum Submission {
    /// Part of one client's pipeline.
    Jobs(Vec<Job>, oneshot::Sender<Attempt>),
    /// The group's own work.
    Command(Box<Kind>, oneshot::Sender<Result<Answer, WriteError>>),
}

/// It has no bound of its own: each sender waits for its answer, and has counted the memory of what it sent.
pub(crate) struct Submitter(mpsc::UnboundedSender<Submission>);
pub(crate) type Submissions = mpsc::UnboundedReceiver<Submission>;

impl Submitter {
    pub fn new() -> (Self, Submissions) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub async fn jobs(&self, jobs: Vec<Job>) -> Attempt {
        let (reply, replied) = oneshot::channel();
        self.0.send(Submission::Jobs(jobs, reply)).ok();
        replied.await.unwrap_or(Attempt::Unknown)
    }

    pub async fn command(&self, kind: Kind) -> Result<Answer, WriteError> {
        let (reply, replied) = oneshot::channel();
        self.0.send(Submission::Command(Box::new(kind), reply)).ok();
        replied.await.unwrap_or(Err(WriteError::Unknown))
    }
}
