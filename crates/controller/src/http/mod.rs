//! The HTTP API, which passes each request to `service`. The attribute on a handler declares its route and also
//! documents it in OpenAPI.

mod bodies;
mod configs;
mod dashboard;
mod events;
mod extract;
mod json_size;
mod maps;
mod router;
mod workers;

pub(crate) use extract::Refused;
pub(crate) use router::{api, open};
