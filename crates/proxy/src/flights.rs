//! The requests that are at this worker's upstream. Each has a guard until its response ends.
//!
//! A hand-off waits for those guards. So a request that goes on for too long after its shard was recalled, or past the
//! lease, is *cut off*: its guard is taken away, and no more of it passes in either direction. That must not depend on
//! the request's own task, which does not run while its caller reads nothing.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::task::AtomicWaker;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use shardwright_client::{BoxError, Guard};
use tokio::time::{Instant, sleep};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) const CUT_OFF: &str = "this worker had to give the shard up before the upstream was done";

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Request,
    Response,
}

pub(crate) struct Flight {
    /// `None` once it has been cut off.
    guard: Mutex<Option<Guard>>,
    wakers: [AtomicWaker; 2],
}

impl Flight {
    /// Whether this worker is still certain to be the shard's only holder.
    pub fn may_go_on(&self) -> bool {
        self.guard.lock().as_ref().is_some_and(Guard::is_valid)
    }

    fn poll<T>(&self, direction: Direction, cx: &Context<'_>, polled: Poll<T>) -> Poll<Option<T>> {
        if polled.is_pending() {
            self.wakers[direction as usize].register(cx.waker());
        }
        if self.may_go_on() { polled.map(Some) } else { Poll::Ready(None) }
    }

    /// Gives the result of `work` only if the request may still go on then.
    pub async fn unless_cut<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|cx| {
            let polled = if self.may_go_on() { work.as_mut().poll(cx) } else { Poll::Pending };
            self.poll(Direction::Response, cx, polled)
        })
        .await
    }
}

/// Each with the time at which its shard was found to be recalled.
#[derive(Default)]
pub(crate) struct Flights(Mutex<Vec<(Weak<Flight>, Option<Instant>)>>);

impl Flights {
    pub fn start(&self, guard: Guard) -> Arc<Flight> {
        let flight = Arc::new(Flight { guard: Mutex::new(Some(guard)), wakers: Default::default() });
        self.0.lock().push((Arc::downgrade(&flight), None));
        flight
    }

    /// It never returns.
    pub async fn cut_off_stragglers(&self, stop_timeout: Duration, count: &Counter) {
        loop {
            sleep(CHECK_INTERVAL).await;
            let now = Instant::now();
            self.0.lock().retain_mut(|(flight, recalled)| {
                let Some(flight) = flight.upgrade() else { return false };
                let is_over = |guard: &mut Guard| {
                    !guard.is_valid()
                        || (guard.is_recalled() && *recalled.get_or_insert(now) + stop_timeout <= now)
                };
                let is_cut = flight.guard.lock().take_if(is_over).is_some();
                if is_cut {
                    count.inc();
                    flight.wakers.iter().for_each(AtomicWaker::wake);
                }
                !is_cut
            });
        }
    }
}

/// A body that fails once its flight, if it has one, is cut off. `held` lasts as long as it does.
pub(crate) struct Guarded<B, T> {
    pub body: B,
    pub flight: Option<Arc<Flight>>,
    pub direction: Direction,
    pub _held: T,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin, T: Unpin> Body for Guarded<B, T> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx).map_err(Into::into);
        match &self.flight {
            Some(flight) => flight
                .poll(self.direction, cx, polled)
                .map(|it| it.unwrap_or_else(|| Some(Err(CUT_OFF.into())))),
            None => polled,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
