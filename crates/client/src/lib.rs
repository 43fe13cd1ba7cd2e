//! The Rust client for the Shardwright shard controller.
//!
//! - [`Client`] and [`Map`] change and read configs.
//! - [`Router`] finds a key's holder from a cached view that follows the controller.
//! - [`Worker`] holds shards for your service, and tells it on each request whether it may serve.
//!
//! ```no_run
//! use shardwright_client::{Client, Group};
//!
//! # async fn run() -> Result<(), shardwright_client::Error> {
//! let map = Client::new(["127.0.0.1:7400"])?.map("default");
//! let outcome = map.join([("100", Group::new(["s1:80"]))]).await?;
//! println!("version {} moved {} shards", outcome.version, outcome.delta.moves.len());
//!
//! let router = map.router().await?;
//! println!("user:42 is served by {:?}", router.route("user:42").servers);
//! # Ok(())
//! # }
//! ```
//!
//! Every call finds the leader and retries until its timeout, and a write runs at most once however often it is
//! retried. After an [`Error`], the write has not taken effect unless [`Error::is_outcome_unknown`] says so.
//!
//! All of it needs a tokio runtime.

#![warn(missing_docs)]

mod batch;
mod client;
mod credentials;
mod map;
mod nodes;
mod router;
mod settings;
#[cfg(feature = "testing")]
pub mod testing;
mod transport;
mod watch;
mod worker;

pub use batch::Batch;
pub use client::{Client, ClientBuilder};
pub use map::Map;
pub use router::{Route, Router, Standby};
pub use settings::{MapSettings, NewMap};
pub use shardwright_placement::{
    Delta, Group, Growth, InvalidName, Labels, Move, Name, Rule, StandbyChange, keys::shard_of_key,
};
pub use shardwright_proto::{
    Code, Error,
    model::{
        Archive, Balance, BusyShard, Cluster, Config, Contact, Difference, Event, Failing, GroupStatus,
        Handoff, Health, HistoryPage, HolderChange, LoadChange, Location, MapInfo, MapSummary, Member, Mode,
        NodeRelease, Order, Outcome, Overview, Permit, Place, Problem, Reports, Retried, Span, Status, Step,
        StoreGroup, StoreNode, Upgrade,
    },
};
pub use watch::Watch;
pub use worker::{BoxError, Follow, Guard, NotServing, Shards, Worker, WorkerBuilder};
