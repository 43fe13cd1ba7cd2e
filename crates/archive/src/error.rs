//! What can go wrong with an archive.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be met, for this reason.
    #[error("{0}")]
    Refused(String),
    #[error("{0} is missing from the archive")]
    Missing(String),
    #[error("{0} in the archive is damaged")]
    Damaged(String),
    #[error("{0} in the archive is from a newer release. Run that one")]
    Newer(String),
    #[error("the archive cannot be used: {0}")]
    Store(String),
    /// This machine's own disk.
    #[error(transparent)]
    Local(#[from] io::Error),
}

impl From<object_store::Error> for Error {
    /// The deepest cause is the one that says what to put right.
    fn from(error: object_store::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let (whole, deepest) =
            (error.to_string(), causes.last().map(ToString::to_string).unwrap_or_default());
        Self::Store(if whole.contains(&deepest) { whole } else { format!("{deepest} ({whole})") })
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
