//! Runs scripts so that no replica has to.
//!
//! The leader *rehearses* a script on a snapshot, away from Raft's thread. It logs the commands that wrote, with the
//! version of each key that the script looked at. Every replica applies those commands if the versions still hold, and
//! otherwise the leader rehearses again. A rehearsal changes nothing, so it can be given up at any point.
//!
//! | Module | Job |
//! |---|---|
//! | `rehearsal` | runs one request's scripts on a snapshot, and records their effects |
//! | `scheduler` | lets scripts share log entries, keeps slow ones out of the way, and settles conflicts |
//! | `library` | the scripts that EVALSHA can call, and the SCRIPT command |

mod library;
mod rehearsal;
mod scheduler;

pub(crate) use library::{change_here, copy_from, missing_from};
pub(crate) use scheduler::Scripts;
