//! Pauses between retries.

use std::time::Duration;

use tokio::time::sleep;

use crate::platform::Host;

/// Pauses that double up to a limit, with jitter.
pub struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    pub fn new(first: Duration, limit: Duration) -> Self {
        Self { next: first, limit }
    }

    pub async fn pause(&mut self, host: &Host) {
        sleep(host.jitter(self.next)).await;
        self.next = self.limit.min(self.next * 2);
    }
}
