//! Keeps web pages on other origins from changing or reading the controller.

use std::{net::IpAddr, str::FromStr};

use http::{HeaderValue, Request, Uri, header, uri::Authority};
use shardwright_placement::excerpt;
use shardwright_proto::{Code, Error};

/// Which pages and host names a controller answers to, beyond its own pages.
#[derive(Debug, Clone, Default)]
pub struct Origins {
    /// If given, requests must be addressed to an IP address or to one of these names. That keeps a web page from
    /// reaching a loopback controller by DNS rebinding.
    pub names: Option<Vec<String>>,
    /// Where browsers find the dashboard, through a proxy.
    pub public: Vec<WebOrigin>,
}

/// A URL's scheme, host and port, as a browser sends them in `Origin`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WebOrigin {
    scheme: String,
    host: String,
    port: u16,
}

impl FromStr for WebOrigin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let url: Uri = text.trim().to_ascii_lowercase().parse().ok()?;
            let scheme = url.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?.to_owned();
            let port = url.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
            Some(Self { scheme, host: url.host()?.to_owned(), port })
        };
        parse().ok_or_else(|| {
            "write the URL as the browser shows it, such as https://shards.example.com".to_owned()
        })
    }
}

impl Origins {
    pub(crate) fn check<B>(&self, request: &Request<B>) -> Result<(), Error> {
        let text = |name| request.headers().get(name).and_then(|value: &HeaderValue| value.to_str().ok());
        let host = request.uri().authority().map(Authority::as_str).or(text(header::HOST));
        if let Some(origin) = text(header::ORIGIN)
            && Some(origin.split_once("://").map_or(origin, |(_, rest)| rest)) != host
            && !origin.parse().is_ok_and(|origin| self.public.contains(&origin))
        {
            let problem = format!(
                "requests from a web page on another origin are refused; if {} is this controller behind a proxy, name \
                 it with --public-origin",
                excerpt(origin)
            );
            return Err(Error::new(Code::Forbidden, problem));
        }
        let (Some(names), Some(host)) = (&self.names, host) else { return Ok(()) };
        let mut names = names.iter().chain(self.public.iter().map(|origin| &origin.host));
        let known = host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            name.parse::<IpAddr>().is_ok() || names.any(|known| known.eq_ignore_ascii_case(name))
        });
        if known {
            return Ok(());
        }
        Err(Error::new(Code::Forbidden, "a controller with no token answers only to its own names")
            .with_help("use its IP address or its --advertise name, add a name with --public-origin, or give it a token"))
    }
}
