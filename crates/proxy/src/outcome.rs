//! What became of each request.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use http_body_util::{BodyExt, Full};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::replay::Body;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Served,
    Forwarded,
    Invalid,
    Forbidden,
    NotFound,
    Misdirected,
    /// These two did not run.
    Unavailable,
    Overloaded,
    /// It may have run.
    Unknown,
}

/// In the order of [`Outcome`]: its name, and the status that the proxy itself answers with.
const OUTCOMES: [(&str, StatusCode); 9] = [
    ("served", StatusCode::OK),
    ("forwarded", StatusCode::OK),
    ("invalid", StatusCode::BAD_REQUEST),
    ("forbidden", StatusCode::FORBIDDEN),
    ("not_found", StatusCode::NOT_FOUND),
    ("misdirected", StatusCode::MISDIRECTED_REQUEST),
    ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
    ("overloaded", StatusCode::SERVICE_UNAVAILABLE),
    ("unknown", StatusCode::BAD_GATEWAY),
];

/// Why the proxy answers a request itself.
pub(crate) struct Refusal(pub Outcome, pub String);

impl Refusal {
    pub fn unknown(cause: impl std::fmt::Display) -> Self {
        Self(Outcome::Unknown, format!("{cause}; the request may have run"))
    }

    pub fn into_response(self) -> Response<Body> {
        let (code, status) = OUTCOMES[self.0 as usize];
        let json = serde_json::json!({ "error": { "code": code, "message": self.1 } });
        let mut response =
            Response::new(Full::new(Bytes::from(format!("{json}\n"))).map_err(Into::into).boxed_unsync());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        response
    }
}

/// Clones share their counts.
#[derive(Clone)]
pub struct Metrics {
    family: Family<[(&'static str, &'static str); 1], Counter>,
    outcomes: Arc<[Counter; OUTCOMES.len()]>,
    pub(crate) held: Gauge,
    pub(crate) resent: Counter,
    pub(crate) cut: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let family = Family::<_, Counter>::default();
        let outcomes = Arc::new(OUTCOMES.map(|(name, _)| family.get_or_create(&[("outcome", name)]).clone()));
        Self { family, outcomes, held: Gauge::default(), resent: Counter::default(), cut: Counter::default() }
    }
}

impl Metrics {
    pub(crate) fn count(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("proxy");
        registry.register("requests", "Requests by what became of them", self.family.clone());
        registry.register("held_requests", "Requests that wait for their shard's holder", self.held.clone());
        registry.register(
            "resent_requests",
            "Times that a request which had not run was tried again",
            self.resent.clone(),
        );
        registry.register(
            "cut_requests",
            "Requests that were cut off, because their shard left",
            self.cut.clone(),
        );
    }
}
