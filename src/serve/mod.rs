//! The server roles: sockets, signals and data directories around a controller or a store node.

mod credentials;
mod dev;
mod node;
mod ports;
mod reload;
mod roles;
mod tokens;
mod users;

pub use dev::dev;
pub use node::founders;
pub use ports::{bind, is_wildcard};
pub use reload::Certificates;
pub use roles::{controller, store};
