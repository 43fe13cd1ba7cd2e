//! The API's replies as plain Rust types. Their serde form is the HTTP API's JSON.

mod cluster;
mod configs;
mod handoff;
mod overview;

pub use cluster::{Archive, Audit, Cluster, Member, NodeRelease, NodeState, ReplicaHash, Span, Upgrade};
pub use configs::{
    Balance, Config, ConfigInput, Difference, Event, GroupInput, HistoryPage, HolderChange, LoadChange,
    MapInfo, MapList, Mode, Outcome, RuleInput,
};
pub use handoff::{
    Abandoned, Acked, Attachment, BusyShard, Contact, Failing, GroupStatus, Handoff, Health, Holding,
    LoadsTaken, Location, Order, Orders, Permit, Place, Problem, Reports, Retried, RouteChange, RouteChanges,
    Routes, Standing, Status, Step,
};
pub use overview::*;
