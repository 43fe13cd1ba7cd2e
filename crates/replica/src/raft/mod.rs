//! The adapters between openraft and our own storage, machine and formats.

pub(crate) mod codec;
pub(crate) mod log;
mod runtime;
pub(crate) mod state;
#[cfg(test)]
mod tests;
pub(crate) mod types;

pub(crate) type Raft = openraft::Raft<types::Types, state::StateMachine>;
