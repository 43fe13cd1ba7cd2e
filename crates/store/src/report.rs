//! A group's report on itself, as it travels through the controller.

use crate::pb::{Node, Report};

impl Report {
    /// Gives `None` for what some other kind of worker published.
    pub fn from_json(json: &serde_json::Value) -> Option<Self> {
        serde::Deserialize::deserialize(json).ok().filter(|report: &Self| !report.store_group.is_empty())
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report is valid as JSON")
    }

    pub(crate) fn node(&self, id: u64) -> Option<&Node> {
        self.nodes.iter().find(|node| node.id == id)
    }

    /// Only what redirecting needs, which changes rarely.
    pub(crate) fn addresses(&self) -> Self {
        Self {
            keys: 0,
            bytes: 0,
            copies: Vec::new(),
            level: 0,
            full_nodes: Vec::new(),
            rolled_back: String::new(),
            repaired_at_ms: Default::default(),
            archive: None,
            ..self.clone()
        }
    }
}
