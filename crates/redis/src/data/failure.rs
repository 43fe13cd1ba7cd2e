//! Why a command has no result.

use std::io;

use crate::resp::Reply;

#[derive(Debug)]
pub enum Failure {
    /// The client gets this error. The command has changed nothing.
    Refused(String),
    /// This node's storage is broken, or the caller's own limits have stopped the command.
    Fault(io::Error),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn into_reply(self) -> io::Result<Reply> {
        match self {
            Self::Refused(message) => Ok(Reply::Error(message)),
            Self::Fault(error) => Err(error),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Fault(error)
    }
}

impl From<&str> for Failure {
    fn from(message: &str) -> Self {
        Self::Refused(message.to_owned())
    }
}

pub fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Failure::Refused(message.into()))
}

pub fn wrong_type<T>() -> Result<T> {
    refuse("WRONGTYPE Operation against a key holding the wrong kind of value")
}

/// For work that nothing refuses.
impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Fault(error) => error,
            Failure::Refused(reason) => Self::other(reason),
        }
    }
}
