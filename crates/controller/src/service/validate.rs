//! Finds what is wrong with a write whatever the state is, so that it never enters the log.
//!
//! The state machine makes most of the same checks, in the same words. It has to, because an older leader makes none of these.

use shardwright_placement::{
    Group, Name, Refusal, excerpt,
    limits::{MAX_GROUPS, MAX_SHARDS, MAX_SHARDS_CHANGED},
};
use shardwright_proto::{
    Code, Error, FromWire, map_name,
    model::{Mode, Step},
    stored::operation::Kind,
    v1::{self, change},
};

pub(super) fn check(operation: &Kind) -> Result<(), Error> {
    check_operation(operation).map_err(|mut error| {
        error.message += "; nothing was changed";
        error
    })
}

fn check_operation(operation: &Kind) -> Result<(), Error> {
    match operation {
        Kind::Batch(batch) => {
            let map = name_of(&batch.map)?;
            batch.changes.iter().try_for_each(|change| check_change(&map, change))
        }
        Kind::CreateMap(create) => {
            let map = name_of(&create.map)?;
            Mode::from_wire(create.mode)?;
            let is_named = create.named || create.from.as_ref().is_some_and(|from| from.names.is_some());
            if !is_named && !(1..=MAX_SHARDS).contains(&create.shards) {
                return Err(Error::invalid(format!(
                    "shards must be from 1 to {MAX_SHARDS}, not {}",
                    create.shards
                )));
            }
            create
                .from
                .iter()
                .try_for_each(|config| check_groups(&map, config.groups.iter()).and(check_listed(config)))
        }
        Kind::Attach(attach) => check_servers(&name_of(&attach.map)?, &attach.group, &attach.servers),
        Kind::Ack(ack) => {
            name_of(&ack.map)?;
            ack.acks.iter().try_for_each(|ack| Step::from_wire(ack.step).map(drop))
        }
        Kind::Detach(v1::DetachRequest { map, group, .. })
        | Kind::Permit(v1::PermitRequest { map, group, .. })
        | Kind::Abandon(v1::AbandonRequest { map, group, .. }) => check_servers(&name_of(map)?, group, &[]),
        Kind::UpdateMap(v1::UpdateMapRequest { map, .. })
        | Kind::DeleteMap(v1::DeleteMapRequest { map, .. })
        | Kind::Retry(v1::RetryRequest { map, .. })
        | Kind::Compact(v1::CompactRequest { map, .. }) => name_of(map).map(drop),
        Kind::LeaseEvents(_) | Kind::Remedies(_) | Kind::Tick(_) => Ok(()),
    }
}

fn name_of(map: &str) -> Result<Name, Error> {
    Ok(Name::new(map_name(map))?)
}

/// An assignment may leave its groups out. If it lists any, then one that is not among them is probably misspelt.
fn check_listed(config: &v1::Config) -> Result<(), Error> {
    let primaries = config.shards.iter().flat_map(|it| &it.groups);
    let mut named = primaries.chain(config.standbys.iter().flat_map(|it| &it.groups));
    match named.find(|name| !config.groups.is_empty() && !config.groups.contains_key(*name)) {
        Some(name) => Err(Error::invalid(format!(
            "the assignment gives a shard to {}, which is not in its groups",
            excerpt(name)
        ))
        .with_help("correct its name, or add it to \"groups\"")),
        None => Ok(()),
    }
}

fn check_change(map: &Name, change: &v1::Change) -> Result<(), Error> {
    match &change.kind {
        None => Err(Error::invalid("a change is empty, or of a kind that this release lacks")),
        Some(change::Kind::Join(join)) => check_groups(map, join.groups.iter()),
        Some(change::Kind::Leave(leave)) => {
            leave.groups.iter().try_for_each(|group| check_servers(map, group, &[]))
        }
        Some(change::Kind::Move(step)) => check_servers(map, &step.group, &[]),
        Some(change::Kind::Update(update)) => {
            check_servers(map, &update.group, update.servers.as_ref().map_or(&[], |list| &list.servers))
        }
        Some(change::Kind::Shards(shards)) if shards.add.len() + shards.remove.len() > MAX_SHARDS_CHANGED => {
            Err(Error::new(Code::TooLarge, format!("map {map} {}", Refusal::TooManyNames))
                .with_help("send them in parts"))
        }
        Some(change::Kind::Shards(shards)) => {
            Ok(shards.add.iter().chain(&shards.remove).try_for_each(|name| Name::new(name).map(drop))?)
        }
        Some(_) => Ok(()),
    }
}

fn check_groups<'a>(
    map: &Name,
    mut groups: impl ExactSizeIterator<Item = (&'a String, &'a v1::Group)>,
) -> Result<(), Error> {
    if groups.len() > MAX_GROUPS {
        return Err(Error::new(Code::TooLarge, format!("map {map} {}", Refusal::TooManyGroups)));
    }
    groups.try_for_each(|(name, group)| check_servers(map, name, &group.servers))
}

/// Checks a group's name, and its servers.
fn check_servers(map: &Name, group: &str, servers: &[String]) -> Result<(), Error> {
    let group = Name::new(group)?;
    Group::check_servers(servers).map_err(|problem| {
        Error::invalid(format!("map {map} {}", Refusal::InvalidServers { group, problem }))
    })
}
