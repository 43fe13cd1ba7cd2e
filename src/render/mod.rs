//! Results, for people. Whatever came from a user or a server goes through [`text::plain`] on its way out.

pub mod changes;
pub mod namer;
mod output;
pub mod overview;
pub mod status;
pub mod tables;
pub mod text;

pub use output::{Inconclusive, failure, print, progress, show, warn};
