//! Why a command has no result.

use std::io;

#[derive(Debug)]
pub enum Failure {
    /// The client gets this error, and every replica agrees on it. The command has changed nothing.
    Refused(String),
    /// This node's storage is broken.
    Fault(io::Error),
}

pub type Result<T> = std::result::Result<T, Failure>;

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
