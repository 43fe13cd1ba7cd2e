//! A setting that can be replaced while the process runs.

use std::sync::Arc;

use tokio::sync::watch;

/// Clones share one value.
#[derive(Debug, Default)]
pub struct Reloadable<T>(watch::Sender<Arc<T>>);

impl<T> Reloadable<T> {
    pub fn new(value: T) -> Self {
        Self(watch::Sender::new(Arc::new(value)))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    pub fn set(&self, value: T) {
        self.0.send_replace(Arc::new(value));
    }

    /// The value, with a signal of each later change.
    pub fn subscribe(&self) -> watch::Receiver<Arc<T>> {
        self.0.subscribe()
    }
}

impl<T> Clone for Reloadable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
