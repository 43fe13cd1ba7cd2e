//! The requests that go through the log.

use shardwright_proto::{
    Code, Error, Rpc,
    access::{Caller, Need},
    stored::operation::Kind,
    v1::*,
};

use super::dispatch::{Handle, Service};
use crate::failure::Result;

const MAX_CLIENT_ID_BYTES: usize = 256;
const MAX_REASON_BYTES: usize = 1024;

fn check_length(what: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() <= limit {
        return Ok(());
    }
    Err(Error::new(Code::TooLarge, format!("{what} may be up to {limit} bytes; nothing was changed")).into())
}

/// Proposes a request. Its request id is logged beside the operation, where the state machine checks for a retry.
async fn write<R: Rpc>(
    service: &Service,
    caller: &Caller,
    request: &R,
    kind: fn(R) -> Kind,
) -> Result<R::Reply> {
    let mut request = request.clone();
    let id = request.request_id().and_then(Option::take).filter(|id| !id.client.is_empty());
    if let Some(id) = &id {
        check_length("a client id or Idempotency-Key", &id.client, MAX_CLIENT_ID_BYTES)?;
    }
    service.state.propose(&caller.actor, id, kind(request)).await
}

macro_rules! logged {
    ($($request:ty => $kind:ident, |$this:ident| $need:expr;)*) => {$(
        impl Handle for $request {
            fn need(&self) -> Need<'_> {
                let $this = self;
                $need
            }

            async fn answer(&self, service: &Service, caller: &Caller) -> Result<Self::Reply> {
                write(service, caller, self, Kind::$kind).await
            }
        }
    )*};
}

logged! {
    CreateMapRequest => CreateMap, |request| Need::Work(&request.map);
    UpdateMapRequest => UpdateMap, |_request| Need::Admin;
    DeleteMapRequest => DeleteMap, |_request| Need::Admin;
    CompactRequest => Compact, |_request| Need::Admin;
    AttachRequest => Attach, |request| Need::Work(&request.map);
    AckRequest => Ack, |request| Need::Work(&request.map);
    DetachRequest => Detach, |request| Need::Work(&request.map);
}

impl Handle for BatchRequest {
    fn need(&self) -> Need<'_> {
        if self.options.as_ref().is_some_and(|options| options.dry_run) {
            Need::Read(&self.map)
        } else {
            Need::Admin
        }
    }

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<Outcome> {
        let (reason, dry_run) = self.options.as_ref().map_or(("", false), |it| (&it.reason, it.dry_run));
        check_length("a reason", reason, MAX_REASON_BYTES)?;
        if !dry_run {
            return write(service, caller, self, Kind::Batch).await;
        }
        service.state.dry_run(Kind::Batch(self.clone())).await
    }
}

impl Handle for AbandonRequest {
    fn need(&self) -> Need<'_> {
        Need::Admin
    }

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<Abandoned> {
        check_length("a reason", &self.reason, MAX_REASON_BYTES)?;
        write(service, caller, self, Kind::Abandon).await
    }
}
