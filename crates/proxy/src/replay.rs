//! Keeps the start of a request's body, so that the request can be sent again after a 421.
//!
//! A worker reads nothing of a request that it turns away, beyond a short body. Over HTTP/1.1 a longer one is therefore
//! not sent until the worker says `100 Continue`. Over HTTP/2 it stops at the stream's window, which fits in what is kept.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderValue, Request, header::EXPECT, request::Parts};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming};
use parking_lot::Mutex;
use shardwright_client::BoxError;
use tokio::{sync::Notify, time::timeout};

pub(crate) type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, shardwright_client::BoxError>;

/// A body of a known length up to this is sent without asking first.
pub(crate) const SHORT_BYTES: usize = 64 << 10;
pub(crate) const STREAM_WINDOW_BYTES: u32 = 256 << 10;
const KEPT_BYTES: usize = 512 << 10;
/// The least that a frame counts for.
const FRAME_BYTES: usize = 64;
/// A server that knows nothing of `100 Continue` gets the body after this long.
const CONTINUE_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Payload(State);

enum State {
    Empty,
    Unread(Incoming),
    Lent(Arc<Mutex<Tape>>),
}

struct Tape {
    source: Incoming,
    has_ended: bool,
    kept: Vec<Frame<Bytes>>,
    /// How much has been read. Beyond `KEPT_BYTES`, or after an error, no more is kept.
    bytes: usize,
    /// Only the latest reader may read.
    readers: u32,
}

struct Reader {
    tape: Arc<Mutex<Tape>>,
    number: u32,
    next: usize,
    go_ahead: Option<BoxFuture<'static, ()>>,
}

impl Payload {
    pub fn new(body: Incoming) -> Self {
        Self(if body.is_end_stream() { State::Empty } else { State::Unread(body) })
    }

    /// How much of it is in memory. `None` if too much has been sent for it to be sent again.
    pub fn kept_bytes(&self) -> Option<usize> {
        let State::Lent(tape) = &self.0 else { return Some(0) };
        Some(tape.lock().bytes).filter(|&bytes| bytes <= KEPT_BYTES)
    }

    /// The body, for the last time.
    pub fn into_body(self) -> Body {
        match self.0 {
            State::Empty => Body::default(),
            State::Unread(body) => body.map_err(Into::into).boxed_unsync(),
            State::Lent(tape) => Reader::of(&tape, None).boxed_unsync(),
        }
    }

    /// A request that may be turned away. Any earlier one can send no more of the body.
    pub fn lend(&mut self, head: Parts, is_http2: bool) -> Request<Body> {
        let mut request = Request::from_parts(head, Body::default());
        let tape = match std::mem::replace(&mut self.0, State::Empty) {
            State::Empty => return request,
            State::Unread(source) => Arc::new(Mutex::new(Tape {
                source,
                has_ended: false,
                kept: Vec::new(),
                bytes: 0,
                readers: 0,
            })),
            State::Lent(tape) => tape,
        };
        let is_short =
            tape.lock().source.size_hint().exact().is_some_and(|bytes| bytes <= SHORT_BYTES as u64);
        let go_ahead = (!is_short && !is_http2).then(|| {
            let told = Arc::new(Notify::new());
            let heard = told.clone();
            request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
            hyper::ext::on_informational(&mut request, move |_| told.notify_one());
            Box::pin(async move { timeout(CONTINUE_WAIT, heard.notified()).await.unwrap_or(()) }) as _
        });
        *request.body_mut() = Reader::of(&tape, go_ahead).boxed_unsync();
        self.0 = State::Lent(tape);
        request
    }
}

impl Reader {
    fn of(tape: &Arc<Mutex<Tape>>, go_ahead: Option<BoxFuture<'static, ()>>) -> Self {
        let mut locked = tape.lock();
        locked.readers += 1;
        Self { tape: tape.clone(), number: locked.readers, next: 0, go_ahead }
    }
}

fn copy(frame: &Frame<Bytes>) -> Frame<Bytes> {
    frame
        .data_ref()
        .cloned()
        .map_or_else(|| Frame::trailers(frame.trailers_ref().cloned().unwrap_or_default()), Frame::data)
}

impl hyper::body::Body for Reader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        if let Some(go_ahead) = &mut this.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            this.go_ahead = None;
        }
        let mut tape = this.tape.lock();
        if tape.readers != this.number {
            return Poll::Ready(Some(Err("the request has gone elsewhere".into())));
        }
        if let Some(frame) = tape.kept.get(this.next) {
            this.next += 1;
            return Poll::Ready(Some(Ok(copy(frame))));
        }
        let frame = if tape.has_ended { None } else { ready!(Pin::new(&mut tape.source).poll_frame(cx)) };
        match &frame {
            Some(Ok(frame)) => {
                tape.bytes =
                    tape.bytes.saturating_add(frame.data_ref().map_or(0, Bytes::len).max(FRAME_BYTES))
            }
            Some(Err(_)) => tape.bytes = usize::MAX,
            None => tape.has_ended = true,
        }
        if let Some(Ok(frame)) = frame.as_ref().filter(|_| tape.bytes <= KEPT_BYTES) {
            tape.kept.push(copy(frame));
            this.next += 1;
        } else if frame.is_some() {
            tape.kept = Vec::new();
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }
}
