//! What a node counts as it goes.

use prometheus_client::metrics::{counter::Counter, family::Family};
use shardwright_proto::Error;

#[derive(Default)]
pub(super) struct Counters {
    pub requests: Family<[(&'static str, &'static str); 2], Counter>,
    pub lease_expiries: Counter,
}

impl Counters {
    pub fn count(&self, path: &'static str, error: Option<&Error>) {
        let method = path.rsplit('/').next().unwrap_or(path);
        self.requests
            .get_or_create(&[("method", method), ("code", error.map_or("ok", |it| it.code.as_str()))])
            .inc();
    }
}
