//! What a connection is sent without having asked: messages, invalidations, and the lines of MONITOR.

use parking_lot::Mutex;
use shardwright_redis::resp::Reply;
use tokio::sync::Notify;

/// A client that has this much unread is disconnected.
const MAX_UNREAD_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Mailbox {
    /// With their size. Once that is past the limit, it stays there.
    messages: Mutex<(Vec<Reply>, usize)>,
    signal: Notify,
}

impl Mailbox {
    pub fn put(&self, message: &Reply) {
        let (messages, bytes) = &mut *self.messages.lock();
        *bytes += message.size();
        if *bytes > MAX_UNREAD_BYTES {
            *messages = Vec::new()
        } else {
            messages.push(message.clone())
        }
        self.signal.notify_one();
    }

    /// Returns when there may be messages to take.
    pub async fn wait(&self) {
        self.signal.notified().await;
    }

    /// Gives `None` if these and the `unsent_bytes` that the connection already has are past the limit.
    pub fn take(&self, unsent_bytes: usize) -> Option<Vec<Reply>> {
        let (messages, bytes) = &mut *self.messages.lock();
        (*bytes == 0 || *bytes + unsent_bytes <= MAX_UNREAD_BYTES).then(|| {
            *bytes = 0;
            std::mem::take(messages)
        })
    }
}
