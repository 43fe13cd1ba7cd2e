//! Why an operation has no result.

use std::io;

use shardwright_placement::InvalidName;
use shardwright_proto::{Code, Error};
use shardwright_replica::{NotLeader, WriteError};

#[derive(Debug)]
pub(crate) enum Failure {
    /// An error to return to the caller. If the state machine refuses a command, every replica does so identically.
    Refused(Error),
    /// Nothing was done, and the leader should be asked.
    NotLeader,
    /// This node's storage is broken, and the node must stop.
    Fault(io::Error),
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<InvalidName> for Failure {
    fn from(error: InvalidName) -> Self {
        Self::Refused(error.into())
    }
}

impl From<NotLeader> for Failure {
    fn from(_: NotLeader) -> Self {
        Self::NotLeader
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Fault(error)
    }
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        Self::Refused(match error {
            WriteError::NotLeader => return Self::NotLeader,
            WriteError::LevelTooLow(_) => Error::new(Code::Conflict, error.to_string()),
            WriteError::Overloaded => {
                Error::new(Code::Overloaded, format!("{error}; nothing was changed")).with_help("try again")
            }
            WriteError::Unknown => Error::new(Code::Unknown, format!("{error}, but may still take effect"))
                .with_help("retry it with the same Idempotency-Key, or look in the history"),
        })
    }
}
