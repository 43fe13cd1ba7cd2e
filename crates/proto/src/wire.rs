//! From generated messages, where any field may hold anything, to types that cannot be wrong.

use std::collections::BTreeMap;

use shardwright_placement::{Group, Labels, Name, Rule};

use crate::{error::Error, v1};

/// A checked conversion from a field of type `W`.
pub trait FromWire<W>: Sized {
    fn from_wire(wire: W) -> Result<Self, Error>;
}

macro_rules! unchanged {
    ($($kind:ty),*) => {$(
        impl FromWire<$kind> for $kind {
            fn from_wire(wire: $kind) -> Result<Self, Error> {
                Ok(wire)
            }
        }
    )*};
}

unchanged!(bool, u32, u64, String, Option<bool>, Option<u32>, Option<u64>, Option<i64>, Option<String>, BTreeMap<u64, u32>);

impl FromWire<String> for Name {
    fn from_wire(wire: String) -> Result<Self, Error> {
        Ok(Self::new(&wire)?)
    }
}

impl FromWire<String> for Option<Name> {
    fn from_wire(wire: String) -> Result<Self, Error> {
        (!wire.is_empty()).then(|| Name::from_wire(wire)).transpose()
    }
}

impl FromWire<String> for serde_json::Value {
    fn from_wire(wire: String) -> Result<Self, Error> {
        Ok(serde_json::from_str(&wire).unwrap_or_default())
    }
}

impl<W, T: FromWire<W>> FromWire<Vec<W>> for Vec<T> {
    fn from_wire(wire: Vec<W>) -> Result<Self, Error> {
        wire.into_iter().map(T::from_wire).collect()
    }
}

impl<W, T: FromWire<W>> FromWire<BTreeMap<String, W>> for BTreeMap<Name, T> {
    fn from_wire(wire: BTreeMap<String, W>) -> Result<Self, Error> {
        wire.into_iter().map(|(name, value)| Ok((Name::from_wire(name)?, T::from_wire(value)?))).collect()
    }
}

impl FromWire<BTreeMap<u32, String>> for BTreeMap<u32, Name> {
    fn from_wire(wire: BTreeMap<u32, String>) -> Result<Self, Error> {
        wire.into_iter().map(|(shard, name)| Ok((shard, Name::from_wire(name)?))).collect()
    }
}

impl FromWire<v1::Servers> for Vec<String> {
    fn from_wire(wire: v1::Servers) -> Result<Self, Error> {
        Ok(wire.servers)
    }
}

impl FromWire<v1::Group> for Group {
    fn from_wire(wire: v1::Group) -> Result<Self, Error> {
        let mut group = Self::new(wire.servers).with_weight(wire.weight.unwrap_or(1));
        (group.zone, group.away) = (FromWire::from_wire(wire.zone)?, wire.away);
        group.labels = FromWire::from_wire(wire.labels)?;
        Ok(group)
    }
}

impl From<&Group> for v1::Group {
    fn from(group: &Group) -> Self {
        let zone = group.zone.as_deref().unwrap_or_default().to_owned();
        let labels = pack_labels(&group.labels);
        Self { servers: group.servers.clone(), weight: Some(group.weight), zone, away: group.away, labels }
    }
}

pub fn pack_labels(labels: &Labels) -> BTreeMap<String, String> {
    labels.iter().map(|(label, value)| (label.to_string(), value.to_string())).collect()
}

impl FromWire<v1::Rule> for Rule {
    fn from_wire(wire: v1::Rule) -> Result<Self, Error> {
        let mut rule = Self::on(wire.shards);
        rule.require = FromWire::from_wire(wire.require)?;
        (rule.apart, rule.prefer, rule.siblings) = (wire.apart, wire.prefer, wire.siblings);
        Ok(rule)
    }
}

impl From<&Rule> for v1::Rule {
    fn from(rule: &Rule) -> Self {
        let Rule { apart, prefer, siblings, .. } = *rule;
        Self { shards: rule.shards.clone(), require: pack_labels(&rule.require), apart, prefer, siblings }
    }
}

/// Whether JSON leaves a field out. The manual lists those that are left out while they are empty.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Declares a public struct that has a generated message's fields, or some of them, in better types.
macro_rules! mirror {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident from $wire:ty {
            $($(#[$field_meta:meta])* $field:ident: $kind:ty,)*
        }
    )*) => {$(
        #[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, utoipa::ToSchema)]
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $kind,)*
        }

        #[doc(hidden)]
        impl $crate::wire::FromWire<$wire> for $name {
            fn from_wire(wire: $wire) -> Result<Self, $crate::error::Error> {
                Ok(Self { $($field: $crate::wire::FromWire::from_wire(wire.$field)?,)* })
            }
        }
    )*};
}

/// Declares a public enum for a generated one, spelt in lower case in JSON and on the command line.
///
/// These enums are exhaustive, so adding to one breaks programs. A value from a later release reads as the
/// variant after `unknown as`, which is the one that promises least.
macro_rules! mirror_enum {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident $(, unknown as $fallback:ident)? { $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::error::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(Self::Err::invalid(format!("it must be one of {}", [$($text),*].join(", ")))),
                }
            }
        }

        #[doc(hidden)]
        impl From<$name> for i32 {
            fn from(value: $name) -> i32 {
                match value { $($name::$variant => $crate::v1::$name::$variant as i32,)* }
            }
        }

        #[doc(hidden)]
        impl $crate::wire::FromWire<i32> for $name {
            fn from_wire(wire: i32) -> Result<Self, $crate::error::Error> {
                let known = [$(Self::$variant),*].into_iter().find(|&value| i32::from(value) == wire);
                known$(.or(Some(Self::$fallback)))?.ok_or_else(|| $crate::error::Error::invalid(format!("{wire} is not a {}", stringify!($name))))
            }
        }
    )*};
}

pub(crate) use mirror;
pub(crate) use mirror_enum;
