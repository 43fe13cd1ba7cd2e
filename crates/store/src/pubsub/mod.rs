//! Publish and subscribe. Messages are not logged: a node gives each to its own subscribers, and passes it to the other
//! nodes, which do the same. So a message arrives at most once, and one publisher's messages arrive in order.

mod census;
mod hub;
mod links;
mod subscriber;

pub(crate) use hub::Hub;
pub(crate) use subscriber::Subscriber;
