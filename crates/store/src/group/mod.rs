//! What a group's leader does besides serving clients. All of it starts afresh with each term, from the replicated
//! state and from the controller's orders, so any crash is recovered from in the same way.

mod binding;
mod copy;
mod leader;
mod leaderless;
mod leftovers;
mod orders;
mod rollback;
mod sweeper;
mod topology;

pub(crate) use leader::lead;
