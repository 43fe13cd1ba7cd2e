//! What the controller logs, and the feature level that each command needs.
//!
//! The patterns below name every field of every logged message, with no `..`. So a new field or a new operation does
//! not compile until it is given a level here. If a command has a new field set, its level is the one that added the
//! field: an older replica would ignore the field, and its rows would silently differ from the others'.

use bytes::Bytes;
use prost::Message;
use shardwright_proto::{
    stored::{self, lease_events::LeaseEvent, operation::Kind},
    v1::{change::Kind as ChangeKind, *},
};
use shardwright_replica::Level;

/// An operation, and who asked for it.
pub(crate) struct Command {
    pub operation: Kind,
    pub request: Option<RequestId>,
    pub actor: String,
    /// The leader's randomness, for ids and incarnations.
    pub nonce: u64,
    pub load_moves: Option<stored::LoadMoves>,
}

impl shardwright_replica::Command for Command {
    fn level(&self) -> Level {
        level_of(&self.operation).max(two_if(self.load_moves.is_some()))
    }

    fn encode(self) -> Bytes {
        let Self { operation, request, actor, nonce, load_moves } = self;
        let operation = stored::Operation { kind: Some(operation) }.encode_to_vec().into();
        stored::Command { request, actor, nonce, operation, load_moves }.encode_to_vec().into()
    }
}

fn highest<T>(items: impl IntoIterator<Item = T>, level: impl Fn(T) -> Level) -> Level {
    items.into_iter().map(level).max().unwrap_or_default()
}

fn two_if(is_new: bool) -> Level {
    if is_new { Level::TWO } else { Level::ONE }
}

pub(crate) fn level_of(operation: &Kind) -> Level {
    match operation {
        Kind::Batch(BatchRequest { map: _, request: _, options, changes }) => {
            let of_options = |ChangeOptions {
                                  dry_run: _,
                                  if_version: _,
                                  if_generation: _,
                                  reason: _,
                                  strict: _,
                                  accept_data_loss,
                              }: &_| { two_if(*accept_data_loss) };
            highest(options, of_options).max(highest(changes, level_of_change))
        }
        Kind::CreateMap(CreateMapRequest {
            map: _,
            request: _,
            shards: _,
            mode: _,
            settings,
            from,
            named,
        }) => highest(settings, level_of_settings).max(highest(from, level_of_config)).max(two_if(*named)),
        Kind::UpdateMap(UpdateMapRequest { map: _, request: _, settings }) => {
            highest(settings, level_of_settings)
        }
        Kind::Attach(AttachRequest {
            map: _,
            group: _,
            request: _,
            servers: _,
            weight: _,
            resume: _,
            identity: _,
            map_id: _,
            holdings,
            zone,
            features,
        }) => highest(holdings, |Holding { shard: _, epoch: _, name }| two_if(!name.is_empty()))
            .max(two_if(!zone.is_empty() || !features.is_empty())),
        Kind::Ack(AckRequest { map: _, group: _, incarnation: _, request: _, acks }) => {
            highest(acks, |Ack { shard: _, epoch: _, step, error: _ }| two_if(*step == Step::Follow as i32))
        }
        Kind::LeaseEvents(stored::LeaseEvents { map: _, term: _, events }) => {
            highest(events, |LeaseEvent { group: _, session: _, liveness: _ }| Level::ONE)
        }
        Kind::DeleteMap(DeleteMapRequest { map: _, request: _ })
        | Kind::Compact(CompactRequest { map: _, request: _, before: _ })
        | Kind::Detach(DetachRequest { map: _, group: _, incarnation: _, restart: _ })
        | Kind::Abandon(AbandonRequest { map: _, group: _, request: _, accept_data_loss: _, reason: _ })
        | Kind::Tick(stored::Tick {}) => Level::ONE,
        Kind::Remedies(_) | Kind::Retry(_) | Kind::Permit(_) => Level::TWO,
    }
}

fn level_of_change(Change { kind }: &Change) -> Level {
    highest(kind, |kind| match kind {
        ChangeKind::Join(change::Join { groups }) => highest(groups.values(), level_of_group),
        ChangeKind::Leave(change::Leave { groups: _ })
        | ChangeKind::Rebalance(change::Rebalance {})
        | ChangeKind::Revert(_)
        | ChangeKind::Unpin(_) => Level::ONE,
        ChangeKind::Move(change::Move { shard: _, group: _, pin: _, name }) => two_if(!name.is_empty()),
        ChangeKind::Update(change::Update {
            group: _,
            weight: _,
            servers: None | Some(Servers { servers: _ }),
            zone,
        }) => two_if(zone.is_some()),
        ChangeKind::UnpinName(_) | ChangeKind::Shards(_) | ChangeKind::Standbys(_) => Level::TWO,
    })
}

fn level_of_group(Group { servers: _, weight: _, zone, away }: &Group) -> Level {
    two_if(!zone.is_empty() || *away)
}

fn level_of_config(config: &Config) -> Level {
    let Config { version: _, generation: _, pins: _, shards, groups, standbys, standby_count, names } =
        config;
    highest(shards, |Assignment { groups: _, shards: _ }| Level::ONE)
        .max(highest(groups.values(), level_of_group))
        .max(two_if(standbys.is_some() || *standby_count > 0 || names.is_some()))
}

fn level_of_settings(settings: &MapSettings) -> Level {
    let MapSettings {
        lease_ms: _,
        grace_ms: _,
        release_timeout_ms: _,
        min_groups: _,
        max_handoffs: _,
        paused: _,
        keep_serving,
        standbys,
        balance,
        min_load,
        load_window_ms,
    } = settings;
    two_if(
        keep_serving.is_some()
            || standbys.is_some()
            || balance.is_some()
            || min_load.or(*load_window_ms).is_some(),
    )
}
