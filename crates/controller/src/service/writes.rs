//! The requests that go through the log.

use std::collections::BTreeMap;

use shardwright_placement::Name;
use shardwright_proto::{
    Code, Error, FEATURE_GROW, FEATURE_RESTORED, Rpc,
    access::{Caller, Need},
    stored::operation::Kind,
    v1::*,
};

use shardwright_replica::Level;

use super::{
    admission::Cost,
    dispatch::{Handle, Service, needs},
};
use crate::{failure::Result, policy::needs_level_three};

const MAX_CLIENT_ID_BYTES: usize = 256;
const MAX_REASON_BYTES: usize = 1024;

fn check_length(what: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() <= limit {
        return Ok(());
    }
    Err(Error::new(Code::TooLarge, format!("{what} may be up to {limit} bytes; nothing was changed")).into())
}

/// Below level 3 the log holds the operation, so it must have nothing that is newer.
async fn fit_to_level(service: &Service, operation: &mut Kind) -> Result<()> {
    if needs_level_three(operation) {
        Box::pin(service.node().require_level(Level::THREE)).await?;
    }
    match operation {
        _ if service.node().level() >= Level::THREE => {}
        Kind::Attach(attach) => {
            attach.features.retain(|it| it != FEATURE_GROW && it != FEATURE_RESTORED);
            attach.shards = 0;
        }
        Kind::Ack(request) => request.acks.iter_mut().for_each(|ack| ack.shards = None),
        _ => {}
    }
    Ok(())
}

/// Carries out a request. Its request id goes beside the operation, so that a retry has the same bytes.
/// It also gives the groups' loads, if the request rebalanced by them.
async fn write<R: Rpc>(
    service: &Service,
    caller: &Caller,
    request: &R,
    kind: fn(R) -> Kind,
) -> Result<(R::Reply, BTreeMap<String, LoadChange>)> {
    let mut request = request.clone();
    let id = request.request_id().and_then(Option::take).filter(|id| !id.client.is_empty());
    if let Some(id) = &id {
        check_length("a client id or Idempotency-Key", &id.client, MAX_CLIENT_ID_BYTES)?;
    }
    let mut operation = kind(request);
    fit_to_level(service, &mut operation).await?;
    let (moves, loads) = service.state.plan_by_load(&operation).map(|it| (it.moves, it.loads)).unzip();
    Ok((service.writer.write(&caller.actor, id, operation, moves).await?, loads.unwrap_or_default()))
}

macro_rules! logged {
    ($($request:ty => $kind:ident, $need:ident, $cost:expr;)*) => {$(
        impl Handle for $request {
            fn need(&self) -> Need<'_> {
                Need::$need(&self.map)
            }

            fn cost(&self) -> Cost {
                let cost: fn(&Self) -> Cost = $cost;
                cost(self)
            }

            async fn answer(&self, service: &Service, caller: &Caller) -> Result<Self::Reply> {
                Ok(write(service, caller, self, Kind::$kind).await?.0)
            }
        }
    )*};
}

logged! {
    CreateMapRequest => CreateMap, Work, |request| Cost::Shards(request.shards);
    UpdateMapRequest => UpdateMap, Operate, |request| match request.settings.and_then(|it| it.standbys) {
        Some(_) => Cost::WholeMap,
        None => Cost::Constant,
    };
    DeleteMapRequest => DeleteMap, Operate, |_| Cost::Constant;
    CompactRequest => Compact, Operate, |_| Cost::WholeMap;
    RetryRequest => Retry, Operate, |_| Cost::Constant;
    AckRequest => Ack, Work, |_| Cost::Constant;
    DetachRequest => Detach, Work, |_| Cost::Constant;
}

impl Handle for BatchRequest {
    fn need(&self) -> Need<'_> {
        if self.options.as_ref().is_some_and(|options| options.dry_run) {
            Need::Read(&self.map)
        } else {
            Need::Operate(&self.map)
        }
    }

    fn cost(&self) -> Cost {
        match &self.changes[..] {
            [Change { kind: Some(change::Kind::Move(_)) }] => Cost::Constant,
            [Change { kind: Some(change::Kind::Shards(it)) }] => {
                Cost::Shards((it.add.len() + it.remove.len()) as u32)
            }
            [Change { kind: Some(change::Kind::Grow(shards)) }] => Cost::Shards(*shards),
            _ => Cost::WholeMap,
        }
    }

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<Outcome> {
        let (reason, dry_run) = self.options.as_ref().map_or(("", false), |it| (&it.reason, it.dry_run));
        check_length("a reason", reason, MAX_REASON_BYTES)?;
        let (outcome, loads) = if dry_run {
            let mut operation = Kind::Batch(self.clone());
            fit_to_level(service, &mut operation).await?;
            service.state.read().await?;
            let (moves, loads) =
                service.state.plan_by_load(&operation).map(|it| (it.moves, it.loads)).unzip();
            (service.state.dry_run(operation, moves).await?, loads.unwrap_or_default())
        } else {
            write(service, caller, self, Kind::Batch).await?
        };
        Ok(Outcome { loads, ..outcome })
    }
}

impl Handle for AttachRequest {
    needs!(Work(map));

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<Attachment> {
        let attachment = write(service, caller, self, Kind::Attach).await?.0;
        if let Ok(map) = service.state.local().state.map(&self.map)
            && map.attached(&self.group, attachment.incarnation).is_ok()
        {
            service.state.leases.note_attach(map, &Name::new(&self.group)?);
        }
        Ok(attachment)
    }
}

impl Handle for PermitRequest {
    needs!(Work(map));

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<Permit> {
        // Those who wait ask again and again, and a refusal changes nothing, so it is not logged.
        let tried: Permit = service.state.dry_run(Kind::Permit(self.clone()), None).await?;
        if tried.granted || self.cancel {
            Ok(write(service, caller, self, Kind::Permit).await?.0)
        } else {
            Ok(tried)
        }
    }
}

impl Handle for AbandonRequest {
    needs!(Operate(map));

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<Abandoned> {
        check_length("a reason", &self.reason, MAX_REASON_BYTES)?;
        Ok(write(service, caller, self, Kind::Abandon).await?.0)
    }
}
