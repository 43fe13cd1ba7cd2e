//! Rewrites a message's head for its next hop, as RFC 9110 section 7.6 says. hyper does the framing.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Uri, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, EXPECT, HOST, PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE, VIA,
    },
    request::Parts,
};

pub(crate) static SHARD: HeaderName = HeaderName::from_static("shardwright-shard");
pub(crate) static EPOCH: HeaderName = HeaderName::from_static("shardwright-epoch");
/// On a request that another proxy has routed. It is never forwarded again.
pub(crate) static FORWARDED: HeaderName = HeaderName::from_static("shardwright-forwarded");
/// On a 421 that an upstream gave, which therefore has seen the request.
pub(crate) static RAN: HeaderName = HeaderName::from_static("shardwright-ran");
static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

pub(crate) const YES: HeaderValue = HeaderValue::from_static("1");

/// The far end of a connection that this proxy has accepted.
#[derive(Clone)]
pub(crate) struct Client {
    pub address: HeaderValue,
    pub has_tls: bool,
}

/// What a request's head said about its own hop.
#[derive(Clone, Copy)]
pub(crate) struct Hop {
    pub is_forwarded: bool,
    pub is_websocket: bool,
    pub is_grpc: bool,
    pub expects_continue: bool,
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|it| it.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|it| it.eq_ignore_ascii_case(token.as_bytes()))
}

/// Removes the headers that are about one connection, and ours.
pub(crate) fn strip(headers: &mut HeaderMap) {
    let is_local = |name: &HeaderName| {
        [&CONNECTION, &TE, &TRANSFER_ENCODING, &UPGRADE, &PROXY_AUTHENTICATE, &PROXY_AUTHORIZATION]
            .contains(&name)
            || matches!(
                name.as_str(),
                "keep-alive" | "proxy-connection" | "shardwright-ran" | "shardwright-forwarded"
            )
            || matches!(name.as_str(), "shardwright_shard" | "shardwright_epoch")
            || (name != HOST && has_token(headers, &CONNECTION, name.as_str()))
    };
    for name in headers.keys().filter(|name| is_local(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

pub(crate) fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

fn join(headers: &mut HeaderMap, name: &HeaderName, separator: &str, last: Option<&HeaderValue>) {
    let all: Vec<_> = headers.get_all(name).iter().chain(last).map(HeaderValue::as_bytes).collect();
    HeaderValue::from_bytes(&all.join(separator.as_bytes())).map(|joined| headers.insert(name, joined)).ok();
}

/// Puts a request into the form of HTTP/1.1, with nothing left of the hop that it came by. The error says why it cannot be passed on.
pub(crate) fn accept(request: &mut Parts, client: &Client) -> Result<Hop, &'static str> {
    let headers = &mut request.headers;
    if request.method == Method::CONNECT {
        return Err("CONNECT is not supported");
    }
    if tokens(headers, &TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked")) {
        return Err("the only transfer coding that is supported is chunked");
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    if let Some(authority) = request.uri.authority() {
        let host = authority.as_str().rsplit('@').next().and_then(|it| it.parse().ok());
        headers.insert(HOST, host.ok_or("the target's host is not valid")?);
        request.uri = request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    match headers.get_all(HOST).iter().count() {
        1 => {}
        0 if request.version != Version::HTTP_11 => {
            drop(headers.insert(HOST, HeaderValue::from_static("localhost")))
        }
        _ => return Err("a request needs one Host header"),
    }
    let is_grpc = headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
    let hop = Hop {
        is_forwarded: headers.contains_key(&FORWARDED),
        // Any other protocol, such as h2c, would carry further requests past this proxy's checks.
        is_websocket: request.version == Version::HTTP_11
            && has_token(headers, &UPGRADE, "websocket")
            && has_token(headers, &CONNECTION, "upgrade"),
        is_grpc: is_grpc && request.version == Version::HTTP_2,
        expects_continue: headers.remove(EXPECT).is_some(),
    };
    let takes_trailers = has_token(headers, &TE, "trailers");
    strip(headers);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.insert(CONNECTION, HeaderValue::from_static("te"));
    }
    if hop.is_websocket {
        ask_for_websocket(headers);
    }
    if request.version == Version::HTTP_2 && headers.contains_key(COOKIE) {
        join(headers, &COOKIE, "; ", None);
    }
    match headers.contains_key(&FORWARDED_FOR) {
        true => join(headers, &FORWARDED_FOR, ", ", Some(&client.address)),
        false => drop(headers.insert(&FORWARDED_FOR, client.address.clone())),
    }
    headers.entry(&FORWARDED_PROTO).or_insert(HeaderValue::from_static(if client.has_tls {
        "https"
    } else {
        "http"
    }));
    headers.append(
        VIA,
        HeaderValue::from_static(if request.version == Version::HTTP_2 {
            "2 shardwright"
        } else {
            "1.1 shardwright"
        }),
    );
    request.version = Version::HTTP_11;
    Ok(hop)
}

/// This replaces whatever the caller sent in these headers.
pub(crate) fn set_shard(headers: &mut HeaderMap, shard: u32, epoch: u64) {
    headers.insert(&SHARD, shard.into());
    headers.insert(&EPOCH, epoch.into());
}
