//! `HOST:PORT`, as users write it.

use std::{fmt, net::Ipv6Addr, str::FromStr};

/// A host name, an IPv4 address or a bracketed IPv6 address, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// In lower case, and without brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{text:?} is not an address: {problem}. Write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")]
pub struct InvalidAddress {
    text: String,
    problem: &'static str,
}

impl FromStr for Address {
    type Err = InvalidAddress;

    /// Also takes an address that was copied from a browser: with spaces, a scheme or a trailing slash.
    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let invalid = |problem| InvalidAddress { text: text.chars().take(80).collect(), problem };
        let lower = text.trim().to_ascii_lowercase();
        let bare = lower.trim_start_matches("http://").trim_start_matches("https://").trim_end_matches('/');
        let (host, port) = bare.rsplit_once(':').ok_or_else(|| invalid("it has no port"))?;
        let port = port.parse().map_err(|_| invalid("its port is not a number from 0 to 65535"))?;
        let is_name = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) if inner.parse::<Ipv6Addr>().is_ok() => inner,
            None if (1..=253).contains(&host.len()) && is_name(host) => host,
            _ => return Err(invalid("its host is not a name or an IP address")),
        };
        Ok(Self { host: host.to_owned(), port })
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
}
