//! What a store node counts, for its metrics and for INFO.

use prometheus_client::{metrics::counter::Counter, registry::Registry};
use shardwright_redis::data::Tally;

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        #[derive(Default, Clone)]
        pub(crate) struct Counters {
            $(#[doc = $help] pub $name: Counter,)*
        }

        impl Counters {
            pub fn register(&self, registry: &mut Registry) {
                $(registry.register(stringify!($name), $help, self.$name.clone());)*
            }
        }
    };
}

counters! {
    commands: "Redis commands received",
    unknown_outcomes: "Writes that were answered UNKNOWN",
    forwarded_commands: "Commands that were passed on to a leader",
    slow_commands: "Writes and scripts that were too long for the executor, and ran beside it",
    script_conflicts: "Slow writes and scripts that were run again because their keys changed meanwhile",
    stopped_commands: "Writes and scripts that passed a limit, or were killed",
    panicked_commands: "Writes and scripts that met a bug in the server, and wrote nothing",
    failed_entries: "Log entries of the executor that were skipped or not known to commit",
    stopped_scripts: "Scripts that passed a limit, or were killed",
    dropped_messages: "Published messages that could not be passed to another node",
    keyspace_hits: "Keys that reads found",
    keyspace_misses: "Keys that reads did not find",
    expired_keys: "Keys that were deleted because they had expired",
    expired_fields: "The same for the fields of hashes",
    error_replies: "Commands that were answered with an error",
    denied_commands: "Commands that their user was not allowed to send",
    memory_waits: "Large requests and replies that waited for their turn in memory",
    slow_subscribers: "Subscribers that were disconnected for falling behind",
}

impl Counters {
    pub fn add(&self, tally: Tally) {
        let counters = [&self.keyspace_hits, &self.keyspace_misses, &self.expired_keys, &self.expired_fields];
        let counts = [tally.hits, tally.misses, tally.expired_keys, tally.expired_fields];
        counters
            .into_iter()
            .zip(counts)
            .filter(|it| it.1 > 0)
            .for_each(|(counter, count)| _ = counter.inc_by(count));
    }
}
