//! Server-sent events, whose text all the watchers of a map share.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use serde::Serialize;
use shardwright_proto::Error;
use tokio::time::timeout;

use super::extract::ErrorBody;
use crate::service::{FREE_BYTES, Service, SharedEvent};

/// A comment is sent after this much silence, so that proxies keep the connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// One event: `value` as JSON, and then `fields`, each of which ends in a line break.
pub(super) fn event(value: &impl Serialize, fields: &str) -> Bytes {
    let mut text = b"data: ".to_vec();
    serde_json::to_writer(&mut text, value).expect("the API's types are all valid as JSON");
    text.extend(format!("\n{fields}\n").bytes());
    text.into()
}

/// A failure is the last event, of type `error`.
pub(super) fn events<T: Clone + Send + Sync + 'static>(
    service: Arc<Service>,
    shared: impl Stream<Item = Result<Arc<SharedEvent<T>>, Error>> + Send + 'static,
    encode: fn(T) -> Result<Bytes, Error>,
) -> Response {
    let texts = shared.and_then(move |event| {
        let service = service.clone();
        async move { event.text(&service.admission, encode).await }
    });
    let texts = stream::unfold(Some(texts.boxed()), async |texts| {
        let mut texts = texts?;
        Some(match timeout(KEEP_ALIVE, texts.next()).await {
            Err(_) => (Bytes::from_static(b":\n\n"), Some(texts)),
            Ok(next) => match next? {
                Ok(text) => (text, Some(texts)),
                Err(error) => (event(&ErrorBody { error }, "event: error\n"), None),
            },
        })
    });
    // Pieces this small do not count against the budget for replies, where the shared text already does.
    let pieces = |text: Bytes| {
        let starts = (0..text.len()).step_by(FREE_BYTES);
        stream::iter(
            starts
                .map(move |start| Ok::<_, Infallible>(text.slice(start..text.len().min(start + FREE_BYTES)))),
        )
    };
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(texts.flat_map(pieces))).into_response()
}
