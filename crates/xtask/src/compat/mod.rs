//! The store against Valkey, and under stock clients, libraries and tools.

mod agreement;
mod clients;
mod copy;
mod copy_hazards;
mod dialogues;
mod differential;
mod follow;
mod generator;
mod libraries;
mod scripts;
mod shapes;

pub use clients::clients;
pub use copy::{copy, cut_over};
pub use differential::differential;
pub use libraries::{libraries, script};
