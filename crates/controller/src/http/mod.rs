//! The HTTP face of the service. Each route is declared once, with the attribute that also documents it.

mod bodies;
mod configs;
mod dashboard;
mod extract;
mod maps;
mod router;
mod workers;

pub(crate) use extract::Refused;
pub(crate) use router::{api, open};
