//! `HOST:PORT`, as users write it.

use std::{fmt, net::Ipv6Addr, str::FromStr};

/// A host name, an IPv4 address or a bracketed IPv6 address, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// In lower case, and without brackets.
    pub host: String,
    pub port: u16,
}

/// An address that a client is given, which may be a URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub address: Address,
    scheme: Option<Scheme>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scheme {
    Http,
    Https,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{text:?} is not an address: {problem}. Write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")]
pub struct InvalidAddress {
    text: String,
    problem: &'static str,
}

impl InvalidAddress {
    fn new(text: &str, problem: &'static str) -> Self {
        Self { text: text.chars().take(80).collect(), problem }
    }
}

impl FromStr for Address {
    type Err = InvalidAddress;

    /// Also takes an address that was copied from a browser: with spaces, `http://` or a trailing slash.
    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        match text.parse()? {
            Endpoint { address, scheme: None | Some(Scheme::Http) } => Ok(address),
            _ => Err(InvalidAddress::new(
                text,
                "nodes use TLS when they have certificates, and not by a scheme",
            )),
        }
    }
}

impl FromStr for Endpoint {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let invalid = |problem| InvalidAddress::new(text, problem);
        let lower = text.trim().to_ascii_lowercase();
        let (scheme, bare) = match lower.split_once("://") {
            None => (None, &lower[..]),
            Some(("http", bare)) => (Some(Scheme::Http), bare),
            Some(("https", bare)) => (Some(Scheme::Https), bare),
            Some(_) => return Err(invalid("its scheme is neither http nor https")),
        };
        let bare = bare.trim_end_matches('/');
        let (host, port) = (bare.rsplit_once(':').filter(|_| !bare.ends_with(']')))
            .or((scheme == Some(Scheme::Https)).then_some((bare, "443")))
            .ok_or_else(|| invalid("it has no port"))?;
        let port = port.parse().map_err(|_| invalid("its port is not a number from 0 to 65535"))?;
        let is_name = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) if inner.parse::<Ipv6Addr>().is_ok() => inner,
            None if (1..=253).contains(&host.len()) && is_name(host) => host,
            _ => return Err(invalid("its host is not a name or an IP address")),
        };
        Ok(Self { address: Address { host: host.to_owned(), port }, scheme })
    }
}

impl Endpoint {
    /// Whether `endpoints` ask for TLS. If one does, it holds for all, so that no token goes out in plain text.
    pub fn want_tls(endpoints: &[Self]) -> Result<bool, InvalidAddress> {
        let with = |scheme| endpoints.iter().find(|it| it.scheme == Some(scheme));
        match (with(Scheme::Https), with(Scheme::Http)) {
            (Some(_), Some(plain)) => {
                Err(InvalidAddress::new(&plain.to_string(), "it is http, and another endpoint is https"))
            }
            (secure, _) => Ok(secure.is_some()),
        }
    }
}

impl From<Address> for Endpoint {
    fn from(address: Address) -> Self {
        Self { address, scheme: None }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = self.scheme.map_or("", |it| if it == Scheme::Https { "https://" } else { "http://" });
        write!(f, "{scheme}{}", self.address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_forms_mean_the_clean_one() {
        for (typed, clean) in [(" HTTP://Db-1:80/ ", "db-1:80"), ("[::1]:7400", "[::1]:7400")] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), clean);
        }
        for (typed, cause) in [("db", "no port"), ("db:99999", "port"), ("::1:80", "host"), (":80", "host")] {
            assert!(typed.parse::<Address>().unwrap_err().problem.contains(cause), "{typed}");
        }
    }

    #[test]
    fn a_scheme_is_never_dropped() {
        let endpoints = |all: &[&str]| all.iter().map(|it| it.parse().unwrap()).collect::<Vec<Endpoint>>();
        assert_eq!(endpoints(&["HTTPS://[::1]/"])[0].to_string(), "https://[::1]:443");
        assert!(Endpoint::want_tls(&endpoints(&["a:1", "https://b:1"])).unwrap());
        assert!(!Endpoint::want_tls(&endpoints(&["a:1", "http://b:1"])).unwrap());
        assert!(Endpoint::want_tls(&endpoints(&["http://a:1", "https://b:1"])).is_err());
        assert!("grpcs://a:1".parse::<Endpoint>().is_err() && "https://a:1".parse::<Address>().is_err());
    }
}
