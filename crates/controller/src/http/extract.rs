//! Turns HTTP requests into the service's requests, and its results into responses. Every failure is sent as the API's
//! JSON error.

use std::{marker::PhantomData, sync::Arc};

use axum::{
    Json,
    extract::{FromRequest, FromRequestParts, RawPathParams, Request},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{StatusCode, header, request::Parts};
use serde::{Serialize, de::DeserializeOwned};
use shardwright_host::offload_if_large;
use shardwright_proto::{
    Code, Error, FromWire,
    access::{Caller, Need},
    v1::RequestId,
};
use utoipa::ToSchema;

use super::json_size;
use crate::service::{Handle, Service};

/// Error messages are cut to this length, because they may quote a request that is megabytes long.
const MAX_MESSAGE_CHARS: usize = 400;

/// A failure, as a response.
pub(crate) struct Refused(pub Error);

/// What every failure's body is.
#[derive(Serialize, ToSchema)]
pub(super) struct ErrorBody {
    pub error: Error,
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let status =
            StatusCode::from_u16(self.0.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let challenge =
            (self.0.code == Code::Unauthenticated).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(ErrorBody { error: self.0 })).into_response()
    }
}

/// A `T` as JSON.
pub(super) struct Encoded<T>(Response, PhantomData<T>);

impl<T> IntoResponse for Encoded<T> {
    fn into_response(self) -> Response {
        self.0
    }
}

pub(super) type Reply<T> = Result<Encoded<T>, Refused>;

fn invalid(what: &str, cause: impl ToString) -> Refused {
    let cause: String = cause.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
    Refused(
        Error::invalid(format!("{what} is not valid: {cause}"))
            .with_help("GET /openapi.json describes each route"),
    )
}

/// What a handler needs to call the service: the authenticated caller, and the values of the request's headers.
pub(super) struct Api {
    pub service: Arc<Service>,
    pub caller: Caller,
    pub last_event_id: Option<u64>,
    request: Option<RequestId>,
}

impl FromRequestParts<Arc<Service>> for Api {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Service>) -> Result<Self, Refused> {
        let caller: Caller = parts
            .extensions
            .remove()
            .ok_or_else(|| Error::new(Code::Unauthenticated, "the caller is not known"))?;
        // Before the body is parsed, so that another team's map is refused whatever is sent.
        for (_, map) in RawPathParams::from_request_parts(parts, service)
            .await
            .iter()
            .flatten()
            .filter(|it| it.0 == "map")
        {
            caller.authorize(Need::Read(map))?;
        }
        let text =
            |name| parts.headers.get(name).map(|value| value.to_str().map_err(|cause| invalid(name, cause)));
        let request =
            text("idempotency-key").transpose()?.map(|key| RequestId { client: key.to_owned(), number: 1 });
        let last_event_id = text("last-event-id").transpose()?.and_then(|id| id.parse().ok());
        Ok(Self { service: service.clone(), caller, last_event_id, request })
    }
}

impl Api {
    pub async fn call<R: Handle, T: FromWire<R::Reply> + Serialize>(self, mut request: R) -> Reply<T> {
        if let Some(id) = request.request_id() {
            *id = self.request;
        }
        let encode = |reply| Ok(Encoded(Json(T::from_wire(reply)?).into_response(), PhantomData));
        Ok(self.service.call_and_encode(&self.caller, request, encode).await?)
    }
}

/// A JSON body, whatever its content type says. An empty one counts as `{}`.
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Refused;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refused> {
        let bytes = Bytes::from_request(request, state).await.map_err(|cause| invalid("the body", cause))?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        offload_if_large(json.len(), || json_size::check(json))?;
        let parsed = offload_if_large(json.len(), || {
            Json::from_bytes(if json.trim_ascii().is_empty() { b"{}" } else { json })
        });
        let cause = |rejection: axum::extract::rejection::JsonRejection| {
            let text = rejection.body_text();
            text.split_once(": ").map_or(text.clone(), |(_, cause)| cause.to_owned())
        };
        parsed.map(|Json(body)| Self(body)).map_err(|rejection| invalid("the JSON body", cause(rejection)))
    }
}

macro_rules! from_parts {
    ($($name:ident: $what:literal,)*) => {$(
        pub(super) struct $name<T>(pub T);

        impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for $name<T> {
            type Rejection = Refused;

            async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refused> {
                let extracted = axum::extract::$name::from_request_parts(parts, state).await;
                extracted.map(|value| Self(value.0)).map_err(|rejection| invalid($what, rejection.body_text()))
            }
        }
    )*};
}

from_parts! {
    Path: "the path",
    Query: "the query",
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

/// Refuses a query on a route that takes none. An ignored `?dry_run=true` would be a real change.
pub(super) type NoParams = Query<Nothing>;

/// Refuses a body with any field, for the same reason.
pub(super) type NoBody = Body<Nothing>;
