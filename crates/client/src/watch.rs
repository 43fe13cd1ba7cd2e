//! A watch that resumes by itself.

use std::time::Duration;

use shardwright_proto::{Error, FromWire, model::Event, v1};

use crate::{client::Client, transport::Subscription};

const PATH: &str = "/shardwright.v1.Controller/Watch";
const REOPEN_PAUSE: Duration = Duration::from_millis(50);

/// A map's versions in order, with no gap and no repeat, across elections and lost connections.
pub struct Watch {
    client: Client,
    /// Its `after` is the last version that was delivered.
    request: v1::WatchRequest,
    subscription: Option<Subscription<v1::Event>>,
}

impl Watch {
    pub(crate) async fn open(
        client: Client,
        map: String,
        after: u64,
        generation: u64,
    ) -> Result<Self, Error> {
        let request = v1::WatchRequest { map, after: Some(after), generation: Some(generation) };
        let subscription = Some(client.transport().open(PATH, request.clone()).await?);
        Ok(Self { client, request, subscription })
    }

    /// Waits for the next version, for as long as it takes. Dropping the future loses nothing.
    ///
    /// It fails only if the watch cannot go on: the next version was compacted, or the map was deleted, recreated
    /// or restored. Query the map then, and start another watch from that version.
    pub async fn next(&mut self) -> Result<Event, Error> {
        let transport = self.client.transport();
        loop {
            if let Some(subscription) = &mut self.subscription {
                let received = transport.receive(subscription).await;
                if let Ok(Some(event)) = received {
                    self.request.after = Some(event.version);
                    return Event::from_wire(event);
                }
                self.subscription = None;
                received?;
            }
            tokio::time::sleep(transport.host.jitter(REOPEN_PAUSE)).await;
            match transport.open(PATH, self.request.clone()).await {
                Ok(subscription) => self.subscription = Some(subscription),
                Err(error) if error.is_transient() => {
                    tracing::warn!(%error, "a watch is waiting for the controller")
                }
                Err(error) => return Err(error),
            }
        }
    }
}
