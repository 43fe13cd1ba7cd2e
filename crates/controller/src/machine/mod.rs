//! The controller's state machine: what is logged, and how a replica applies it.

mod apply;
mod command;
#[cfg(test)]
mod copies_tests;
mod decision;
#[cfg(test)]
mod golden;
mod replay;
#[cfg(test)]
mod restore_tests;
#[cfg(test)]
mod tests;

pub(crate) use apply::{Applied, ControllerMachine, mark_restored};
pub(crate) use command::{Command, Request};
pub(crate) use decision::{Decided, Expected, Verdict, decide, position, refusal_for_room};
