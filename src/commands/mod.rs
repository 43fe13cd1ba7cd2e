//! The commands that talk to a controller.

mod backup;
mod backup_files;
mod change;
mod check;
mod context;
mod dispatch;
mod handoffs;
mod history;
mod lone_store;
mod maps;
mod members;
mod permit;
mod rules;
mod shards;
mod upgrade;
mod wait;
mod wanted;

pub use dispatch::run;
