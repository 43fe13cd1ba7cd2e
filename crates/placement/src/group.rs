//! A group's entry in a config.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    limits::{MAX_SERVER_BYTES, MAX_SERVERS},
    name::{Name, excerpt},
};

/// Facts about a group, such as `size` = `big`.
pub type Labels = BTreeMap<Name, Name>;

/// An owner of shards: where it can be reached, and how large a share it should get.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Group {
    /// Addresses for routers. The controller stores them and never connects to them.
    pub servers: Vec<String>,
    /// The group's share is `shards × weight / total weight`. Weight 0 drains it.
    pub weight: u32,
    /// A shard's copies are spread over zones. A group with none is a zone of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<Name>,
    /// Its worker has gone, and its copies wait for it until the grace period ends. Only the controller sets this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub away: bool,
    /// What rules can require of it.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    #[schema(value_type = std::collections::BTreeMap<Name, Name>)]
    pub labels: Labels,
}

impl Default for Group {
    fn default() -> Self {
        Self { servers: Vec::new(), weight: 1, zone: None, away: false, labels: Labels::new() }
    }
}

impl Group {
    /// A group of weight 1.
    pub fn new(servers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { servers: servers.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// The same group with another weight.
    #[must_use]
    pub fn with_weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// The same group in a zone.
    #[must_use]
    pub fn in_zone(self, zone: Name) -> Self {
        Self { zone: Some(zone), ..self }
    }

    /// The same group with a label.
    #[must_use]
    pub fn with_label(mut self, label: Name, value: Name) -> Self {
        self.labels.insert(label, value);
        self
    }

    /// What is wrong with a list of servers, if anything.
    #[doc(hidden)]
    pub fn check_servers(servers: &[String]) -> Result<(), String> {
        if servers.len() > MAX_SERVERS {
            return Err(format!("it has {} servers, and the limit is {MAX_SERVERS}", servers.len()));
        }
        servers.iter().try_for_each(|server| {
            let problem = if server.trim().is_empty() {
                "is empty".to_owned()
            } else if server.len() > MAX_SERVER_BYTES {
                format!("is longer than {MAX_SERVER_BYTES} bytes")
            } else if server.chars().any(char::is_control) {
                "contains a control character".to_owned()
            } else {
                return Ok(());
            };
            Err(format!("its server address {} {problem}", excerpt(server)))
        })
    }

    /// Equal, but for the order of the servers.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let within = |a: &Self, b: &Self| a.servers.iter().all(|server| b.servers.contains(server));
        (self.weight, &self.labels) == (other.weight, &other.labels)
            && within(self, other)
            && within(other, self)
    }
}
