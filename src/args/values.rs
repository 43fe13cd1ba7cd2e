//! Values as users type them: with stray spaces, and with a comma after the last item.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use anyhow::{Context, Result, ensure};
use shardwright_host::net::Address;
use shardwright_placement::{Labels, Name};

/// Items separated by commas.
#[derive(Debug, Clone)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr<Err: Display>> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        items
            .map(|item| item.parse().map_err(|error: T::Err| error.to_string()))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

/// `ID=HOST:PORT`.
#[derive(Debug, Clone)]
pub struct Placed {
    pub id: u64,
    pub address: Address,
}

impl FromStr for Placed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, address) = text.split_once('=').ok_or("write ID=HOST:PORT, such as 1=127.0.0.1:7400")?;
        let id = id.trim().parse().map_err(|_| format!("the node id {id:?} is not a number"))?;
        Ok(Self { id, address: address.parse::<Address>().map_err(|error| error.to_string())? })
    }
}

/// `NAME` or `NAME=SERVER,SERVER`.
#[derive(Debug, Clone)]
pub struct NamedServers {
    pub name: Name,
    pub servers: Vec<String>,
}

impl FromStr for NamedServers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (group, servers) = text.split_once('=').unwrap_or((text, ""));
        let servers: Vec<String> = servers.parse::<List<_>>()?.0;
        if let Some(other) =
            servers.iter().find(|it| it.split_once('=').is_some_and(|(name, _)| Name::new(name).is_ok()))
        {
            return Err(format!(
                "{other:?} looks like another group; put a space between groups, not a comma"
            ));
        }
        Ok(Self { name: name(group)?, servers })
    }
}

/// `LABEL=VALUE`, or `LABEL=` for none.
#[derive(Debug, Clone)]
pub struct Label(Name, Option<Name>);

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (label, value) = text.split_once('=').ok_or("write LABEL=VALUE, such as size=big")?;
        Ok(Self(name(label)?, (!value.trim().is_empty()).then(|| name(value)).transpose()?))
    }
}

pub fn label_changes(lists: &[List<Label>]) -> Result<BTreeMap<Name, Option<Name>>> {
    let mut changes = BTreeMap::new();
    for Label(label, value) in lists.iter().flat_map(|list| &list.0) {
        let earlier = changes.insert(label.clone(), value.clone());
        ensure!(
            earlier.is_none_or(|it| it == *value),
            "label {label} was given two values; a group has only one"
        );
    }
    Ok(changes)
}

pub fn labels(lists: &[List<Label>]) -> Result<Labels> {
    let with_value = |(label, value): (Name, Option<Name>)| {
        let value = value.with_context(|| format!("label {label} needs a value, as in {label}=yes"))?;
        Ok((label, value))
    };
    label_changes(lists)?.into_iter().map(with_value).collect()
}

pub fn name(text: &str) -> Result<Name, String> {
    Name::new(text.trim()).map_err(|error| error.to_string())
}

/// A number, or the name of a StatefulSet's pod. Those end in a number that counts from 0, and ids count from 1.
pub fn node_id(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let of_pod = || {
        let (set, ordinal) = text.split('.').next()?.rsplit_once('-')?;
        ordinal.parse::<u64>().ok().filter(|_| !set.is_empty())?.checked_add(1)
    };
    text.parse()
        .ok()
        .or_else(of_pod)
        .ok_or_else(|| "write a number, or a pod's name such as controller-0".to_owned())
}
