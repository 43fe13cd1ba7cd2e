//! The seam itself: what a platform provides, and the handle that the rest of the code holds.

use std::{
    future::poll_fn,
    io,
    ops::Deref,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::task::{AbortHandle, JoinHandle};

use crate::channel::Channel;

/// A task that ends when its handle is dropped.
pub type Task<T = ()> = tokio_util::task::AbortOnDropHandle<T>;

/// The operating system, or a simulation of it.
#[async_trait]
pub trait Platform: Send + Sync + 'static {
    /// The wall clock. It may step either way.
    fn unix_millis(&self) -> u64;

    /// A monotonic clock that keeps counting while the machine is suspended. Leases are measured on it.
    fn uptime(&self) -> Duration;

    fn random(&self) -> u64;

    /// A lazy gRPC connection to `address`.
    fn channel(&self, address: &str) -> Channel;

    /// Sends one node-to-node request and waits for its reply. The caller sets the timeout.
    ///
    /// The request is `head` and then `tail`, so that those to several nodes can share a large part.
    async fn call_peer(&self, address: &str, head: Bytes, tail: Bytes) -> io::Result<Bytes>;

    /// Pending while the process is stopped. Every task asks before each step.
    fn poll_running(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Told of every task, so that a simulated crash can end them all.
    fn track(&self, _: AbortHandle) {}
}

/// The receiving end of [`Platform::call_peer`]. A request's first byte names the protocol that it is in.
#[async_trait]
pub trait PeerService: Send + Sync + 'static {
    async fn answer(&self, request: Bytes) -> io::Result<Bytes>;
}

/// One process's handle on its [`Platform`].
#[derive(Clone)]
pub struct Host(Arc<dyn Platform>, Arc<AtomicBool>);

/// Sets its flag if a panic drops it.
struct PanicFlag(Arc<AtomicBool>);

impl Drop for PanicFlag {
    fn drop(&mut self) {
        self.0.fetch_or(std::thread::panicking(), Relaxed);
    }
}

tokio::task_local! {
    static CURRENT: Host;
}

impl Host {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self(platform, Arc::default())
    }

    /// The host whose task is running. This is for libraries that cannot be handed one.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// Runs `future` as part of this process.
    pub fn enter<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let platform = self.0.clone();
        // Boxed, or each layer here would hold its own copy of a large future.
        let future = Box::pin(future);
        CURRENT.scope(self.clone(), async move {
            let mut future = pin!(future);
            poll_fn(|cx| {
                ready!(platform.poll_running(cx));
                future.as_mut().poll(cx)
            })
            .await
        })
    }

    /// Starts a task that runs to its end.
    pub fn spawn<F: Future<Output: Send> + Send + 'static>(&self, future: F) -> JoinHandle<F::Output> {
        let handle = tokio::spawn(self.enter(future));
        self.0.track(handle.abort_handle());
        handle
    }

    /// Starts a task that belongs to whoever holds the handle.
    pub fn task<F: Future<Output: Send> + Send + 'static>(&self, future: F) -> Task<F::Output> {
        let (flag, future) = (self.1.clone(), Box::pin(future));
        Task::new(self.spawn(async move {
            let _flag = PanicFlag(flag);
            future.await
        }))
    }

    /// Whether one of those tasks has panicked. Its owner may wait for it for ever, so a server stops.
    pub fn has_lost_task(&self) -> bool {
        self.1.load(Relaxed)
    }

    /// A random duration between half of `limit` and all of it.
    pub fn jitter(&self, limit: Duration) -> Duration {
        limit / 2 + limit / 2 * (self.random() % 1024) as u32 / 1024
    }
}

impl Deref for Host {
    type Target = dyn Platform;

    fn deref(&self) -> &dyn Platform {
        &*self.0
    }
}
