//! What a rule says. `rules` applies it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::Range,
};

use serde::{Deserialize, Serialize};

use crate::{
    group::{Group, Labels},
    keys::Shard,
    limits::MAX_SHARDS,
    name::{Name, excerpt},
};

/// Where some shards may go.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Rule {
    /// Numbers and ranges such as `3-7`; in a named map, names and prefixes such as `eu-*`. `*` is every shard.
    pub shards: Vec<String>,
    /// Only a group with all these labels may have a copy of one of them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<Name, Name>)]
    pub require: Labels,
    /// No group may have copies of two of them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub apart: bool,
    /// The rule gives way where a shard would otherwise lack a copy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub prefer: bool,
    /// Growth sets this in a rule with `apart`. Each run of so many shards was one, and may share a group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub siblings: Option<u32>,
}

impl Rule {
    /// A rule about these shards, which asks nothing of them yet.
    pub fn on(shards: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { shards: shards.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// The same rule, which also requires a label.
    #[must_use]
    pub fn require(mut self, label: Name, value: Name) -> Self {
        self.require.insert(label, value);
        self
    }

    /// The same rule, which also keeps its shards apart.
    #[must_use]
    pub fn apart(self) -> Self {
        Self { apart: true, ..self }
    }

    /// The same rule, which may give way.
    #[must_use]
    pub fn preferred(self) -> Self {
        Self { prefer: true, ..self }
    }

    pub(crate) fn suits(&self, group: &Group) -> bool {
        self.require.iter().all(|(label, value)| group.labels.get(label) == Some(value))
    }

    /// Shards with the same family need not be apart.
    pub(crate) fn family(&self, shard: Shard) -> Shard {
        shard / self.siblings.unwrap_or(1).max(1)
    }
}

/// What it asks, such as "needs size=big and keeps its shards apart".
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels: Vec<_> = self.require.iter().map(|(label, value)| format!("{label}={value}")).collect();
        let (needs, keeps) = if self.prefer { ("prefers", "prefers") } else { ("needs", "keeps") };
        let require = (!labels.is_empty()).then(|| format!("{needs} {}", labels.join(",")));
        let apart = self.apart.then(|| format!("{keeps} its shards apart"));
        f.write_str(&require.into_iter().chain(apart).collect::<Vec<_>>().join(" and "))
    }
}

pub(crate) fn range(item: &str) -> Option<Range<Shard>> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    let (first, last): (Shard, Shard) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last && last < MAX_SHARDS).then(|| first..last + 1)
}

/// A rule, with its shards in a form that is quick to look up.
#[derive(Clone)]
pub(crate) struct Bound {
    pub rule: Rule,
    pub is_all: bool,
    /// Ascending, and with no overlap.
    pub ranges: Vec<Range<Shard>>,
    pub names: BTreeSet<Name>,
    pub prefixes: Vec<String>,
}

impl Bound {
    pub fn new(rule: Rule, is_named: bool) -> Result<Self, String> {
        let (mut is_all, mut ranges, mut names, mut prefixes) =
            (false, Vec::new(), BTreeSet::new(), Vec::new());
        for item in rule.shards.iter().map(|item| item.trim()) {
            match item.strip_suffix('*') {
                Some("") => is_all = true,
                _ if !is_named => ranges.push(range(item).ok_or_else(|| {
                    format!(
                        "its shards have numbers, and {} is no number or range such as 3-7",
                        excerpt(item)
                    )
                })?),
                Some(prefix) => prefixes.push(Name::new(prefix).map_err(|it| it.to_string())?.to_string()),
                None => drop(names.insert(Name::new(item).map_err(|it| it.to_string())?)),
            }
        }
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start <= kept.end;
            kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
            overlaps
        });
        prefixes.sort();
        prefixes.dedup_by(|next, kept| next.starts_with(&**kept));
        Ok(Self { rule, is_all, ranges, names, prefixes })
    }

    pub fn has_prefix_of(&self, name: &str) -> bool {
        let before = self.prefixes.partition_point(|prefix| **prefix <= *name);
        self.prefixes[..before].last().is_some_and(|prefix| name.starts_with(prefix))
    }
}
