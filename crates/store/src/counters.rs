//! What a store node counts, for its metrics and for INFO.

use prometheus_client::{metrics::counter::Counter, registry::Registry};

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        #[derive(Default)]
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
    script_conflicts: "Scripts that were run again because a write changed their keys meanwhile",
    stopped_scripts: "Scripts that passed a limit, or were killed",
    dropped_messages: "Published messages that could not be passed to another node",
    slow_subscribers: "Subscribers that were disconnected for falling behind",
}
